import json
import re
import shutil
import sys

import pytest

import fedbeam
from fedbeam.errors import RunError, StorageError
from fedbeam.pipelines.round import run_attempt
from fedbeam.pipelines.runners.launcher import Launcher
from fedbeam.storage.local import LocalFolder
from tests.reporting.histories import extend
from tests.support.corpus import Case, snapshot

CASE = Case("fedavg_momentum-v2")


@pytest.fixture
def run(tmp_path):
    run = CASE.init(tmp_path / "run")
    for round in range(1, 5):
        (CASE.upload(run, round) / f"broken-{round}").write_bytes(b"?")
        fedbeam.begin_round(run)  # Abandoned.
        fedbeam.run_round(run)
    return run


def test_without_yes_it_only_lists(run, cli):
    before = snapshot(run)

    done = cli("expire", run, "--keep-uploads", 1)

    assert "would delete" in done.out and "uploads/000001 to uploads/000003" in done.out
    assert not re.search(r"rounds/\d+ to private/", done.out)
    assert snapshot(run) == before


def test_expired_rounds_keep_no_trace_of_their_clients(run, cli):
    before = snapshot(run)

    fedbeam.expire(run, keep_uploads=1, keep_savepoints=2, yes=True)

    after = snapshot(run)
    assert not [p for p, data in after.items() for n in "123" if f"broken-{n}" in f"{p}{data}"]
    assert [path.split("/")[2] for path in after if path.endswith("seed")] == ["000004"]
    assert sorted(path[7:13] for path in after if path.endswith("savepoint.ckpt")) == [
        "000003",
        "000004",
    ]
    assert all(after[p] == before[p] for p in before if p.endswith(("commit.json", "metrics.json")))
    replayed = cli("replay", run)
    assert (replayed.status, replayed.out) == (
        0,
        "Rounds 1-3: expired\nRound 4: the same, bit for bit\n",
    )
    rounds = json.loads(cli("status", run, "--json").out)["rounds"]
    assert [entry["rejected"] and list(entry["rejected"]) for entry in rounds] == [None] * 3 + [
        ["broken-4"]
    ]
    with pytest.raises(RunError, match="expired"):
        fedbeam.fork(run, run.with_name("fork"), 3)


def test_expiring_everything_is_safe_beside_a_running_round(run):
    twin = shutil.copytree(run, run.with_name("twin"))
    for each in (run, twin):
        CASE.upload(each, 5)
    attempt = fedbeam.begin_round(run)

    fedbeam.expire(run, keep_uploads=0, keep_savepoints=1, yes=True)

    run_attempt(attempt, Launcher(), None)
    fedbeam.run_round(twin)
    assert snapshot(run / "clients" / "000006") == snapshot(twin / "clients" / "000006")
    assert fedbeam.replay(run, 5).rounds[0].status == "same"


def test_a_slow_rival_whose_files_expired_reports_the_winner(run):
    CASE.upload(run, 5)
    slow = fedbeam.begin_round(run)
    fedbeam.run_round(run)
    fedbeam.expire(run, keep_uploads=0, keep_savepoints=1, yes=True)

    assert run_attempt(slow, Launcher(), None).already_done


def test_an_interrupted_expiry_reads_as_expired_and_can_be_finished(run, monkeypatch):
    erase = LocalFolder.erase

    def fail_halfway(folder, path, names=None):
        if path == "uploads/000002":
            raise StorageError("gone")
        return erase(folder, path, names)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(LocalFolder, "erase", fail_halfway)
        fedbeam.expire(run, keep_uploads=1, yes=True)

    assert [each.status for each in fedbeam.replay(run).rounds] == ["expired"] * 3 + ["same"]
    fedbeam.expire(run, keep_uploads=3, yes=True)
    assert [path.name for path in (run / "uploads").iterdir()] == ["000004"]


def test_nothing_outside_the_run_is_deleted(tmp_path):
    run = CASE.init(tmp_path / "run")
    outside = [shutil.copytree(CASE.updates(n), tmp_path / "outside" / str(n)) for n in (1, 2, 3)]
    fedbeam.run_round(run, 1, outside[0])
    (run / "uploads" / "000003").mkdir(parents=True)
    (run / "uploads" / "000002").symlink_to(outside[1])
    (run / "uploads" / "000003" / "linked").symlink_to(outside[2])
    fedbeam.run_round(run)
    fedbeam.run_round(run)
    fedbeam.run_round(run, 4, shutil.copytree(CASE.updates(1), run / "inbox"))
    (run / "inbox" / ".notes").write_text("mine")
    (run / "inbox" / "late").write_text("theirs")
    before = snapshot(tmp_path / "outside")

    result = fedbeam.expire(run, keep_uploads=0, yes=True)

    assert snapshot(tmp_path / "outside") == before
    assert str(outside[0]) in result.outside
    assert list(snapshot(run / "inbox")) == [".notes"]


def test_uploads_behind_a_link_are_not_reported_as_deleted(tmp_path):
    run = CASE.init(tmp_path / "run")
    (disk := tmp_path / "disk").mkdir()
    (run / "uploads").symlink_to(disk)
    CASE.upload(run, 1)
    fedbeam.run_round(run)

    result = fedbeam.expire(run, keep_uploads=0, yes=True)

    assert result.outside == [str(disk / "000001")]
    assert "uploads" not in [each.kind for each in result.expired]
    assert len(snapshot(disk)) == 5


def test_folders_outside_the_run_are_named_after_a_kill_and_then_no_more(tmp_path, monkeypatch):
    run = CASE.init(tmp_path / "run")
    outside = [str(shutil.copytree(CASE.updates(n), tmp_path / str(n))) for n in (1, 2)]
    for round, folder in enumerate(outside, 1):
        fedbeam.run_round(run, round, folder)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("fedbeam.steps.expire._sizes", lambda *_: sys.exit())
        fedbeam.expire(run, keep_uploads=0, yes=True)

    named = [fedbeam.expire(run, keep_uploads=0, yes=yes).outside for yes in (False, True, True)]

    assert named == [outside, outside, []]


def test_an_idle_expiry_lists_no_more_in_a_long_run_than_in_a_short_one(run, monkeypatch):
    def idle_listing():
        fedbeam.expire(run, keep_uploads=1, keep_savepoints=1, yes=True)
        found, listing = [], LocalFolder.list
        with monkeypatch.context() as patch:
            patch.setattr(LocalFolder, "list", lambda *a: found.append(listing(*a)) or found[-1])
            assert not fedbeam.expire(run, keep_uploads=1, keep_savepoints=1, yes=True).expired
        return len(found) + sum(map(len, found))

    short = idle_listing()
    extend(run, 60)

    assert idle_listing() <= short
