import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedbeam
from fedbeam.reporting.tensorboard import EventFiles, follow
from fedbeam.runs.run import Run
from fedbeam.storage import open_folder
from tests.reporting.histories import LOSS, committed_metrics, extend
from tests.support.corpus import Case, snapshot
from tests.support.faults import FaultyFileSystem


def points(reader, tag):
    return [(event.step, event.value) for event in reader.Reload().Scalars(tag)]


def test_watch_writes_the_past_and_each_new_round(run, tmp_path, cli):
    shutil.rmtree(run / "uploads" / "000004")
    Case("fedavg_momentum-v2").upload(run, 4)

    done = cli("watch", run, "--goal", 5, "--rounds", 1, "--tensorboard", tmp_path / "events")

    assert done.status == 0
    reader = EventAccumulator(str(tmp_path / "events"))
    for name in committed_metrics(run, 1):
        assert points(reader, name) == [(n, committed_metrics(run, n)[name]) for n in range(1, 5)]
    assert points(reader, "fedbeam/rejected") == [(1, 0), (2, 0), (3, 4), (4, 0)]


def test_an_open_reader_sees_each_round_once_through_restarts_and_rivals(
    run, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedbeam.reporting.tensorboard._ROUNDS_IN_A_FILE", 4)
    folder = tmp_path / "events"
    first, reader = EventFiles(run, folder), EventAccumulator(str(folder))

    for last in (3, 4, 5, 6, 14):
        extend(run, last)
        for writer in (EventFiles(run, folder), first):
            writer.update()
        assert [step for step, _ in points(reader, LOSS)] == list(range(1, last + 1))


def test_vectors_and_non_finite_numbers_are_written_and_text_is_not(run, tmp_path, cli):
    extend(run, 4, lambda round: {"v": [1, 2], "inf": "-Infinity", "big": 1e300, "text": "x"})

    assert cli("export", run, "--tensorboard", tmp_path / "events").status == 0

    reader = EventAccumulator(str(tmp_path / "events"))
    assert [points(reader, tag)[0][1] for tag in ("v/1", "inf", "big")] == [2, -np.inf, np.inf]
    assert "text" not in reader.Tags()["scalars"]


def test_two_runs_cannot_share_a_folder(run, tmp_path):
    EventFiles(run, tmp_path / "events").update()
    fedbeam.fork(run, tmp_path / "fork", 2)

    with pytest.raises(fedbeam.FedbeamError, match="another run"):
        EventFiles(tmp_path / "fork", tmp_path / "events")


def test_a_storage_failure_stops_no_training_and_loses_no_point(run, tmp_path, bucket):
    (events := tmp_path / "events").mkdir()
    url, seen, warnings = bucket(events), [], []
    (on_round,) = follow(Run.open(run), url, warnings.append, seen.append)

    for last, failing in ((4, 0), (5, None)):
        FaultyFileSystem.fault.at, FaultyFileSystem.fault.lasting = failing, True
        extend(run, last)
        on_round(last)

    assert seen == [4, 5]
    assert "will catch up" in warnings[0]
    EventFiles(run, events).update()
    remote = open_folder(url)
    assert {name: remote.read(name) for name in remote.list()} == snapshot(events)
