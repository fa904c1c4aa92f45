"""Sampling, data as people save it, failing clients, and interruptions."""

import gzip
import shutil

import pytest
import tensorflow as tf

import fedbeam
from fedbeam import checkpoints
from fedbeam.errors import RoundError, UsageError
from fedbeam.formats.tfrecord import read_records
from fedbeam.storage import open_folder, read_file
from tests.simulation.records import write_client, write_clients
from tests.support.corpus import Case

DASK = "--runner=apache_beam.runners.dask.dask_runner.DaskRunner"
# Powers of two, so that a sum names the clients in it.
CLIENTS = {f"c{index}": [{"count": [1 << index]}] for index in range(8)}


@pytest.fixture
def data(tmp_path):
    return write_clients(tmp_path / "data", CLIENTS)


@pytest.fixture
def new_run(tmp_path):
    def start(name="run", min_clients=2):
        return Case("count_sum-v2").init(tmp_path / name, min_clients=min_clients)

    return start


def states(results):
    return [int(tf.train.load_variable(result.savepoint, "server")) for result in results]


def test_the_seed_and_the_round_decide_the_sample(new_run, data):
    first, again, other = (
        states(fedbeam.simulate(new_run(name), data, 3, 3, seed=seed))
        for name, seed in [("a", 1), ("b", 1), ("c", 2)]
    )

    assert first == again != other
    sums = [new - old for old, new in zip([0, *first], first, strict=False)]
    assert [total.bit_count() for total in sums] == [3, 3, 3]
    assert len(set(sums)) > 1


def test_files_as_people_save_them_give_the_same_sum(new_run, tmp_path):
    folder, notes = tmp_path / "my data [1]", []
    files = {
        "a.tfrecord": "GZIP",
        "b.TFRecord.GZ": "GZIP",
        "c.tfrecord.gz": "",
        "north/c.tfrecords": "ZLIB",
        "żubr *[1].tfrecord": "",
        "a.ckpt.tfrecord": "",
    }
    for (name, compression), examples in zip(files.items(), CLIENTS.values(), strict=False):
        write_client(folder / name, examples, compression)
    for name in ["empty.tfrecord", ".DS_Store", "._a.tfrecord", "README.md"]:
        (folder / name).touch()

    results = fedbeam.simulate(new_run(), folder, 7, on_setback=notes.append)

    assert (states(results), results[0].accepted) == ([63], 7)
    assert len(notes) == 1
    assert "README.md" in notes[0]


def test_the_run_and_the_data_may_be_urls(data, tmp_path):
    url = f"memory://{tmp_path.name}"
    open_folder(url).write_all({f"data/{path.name}": path.read_bytes() for path in data.iterdir()})
    run = Case("count_sum-v2").init(f"{url}/run")

    [result] = fedbeam.simulate(run, f"{url}/data", 8)

    assert checkpoints.decode(read_file(result.savepoint))["server"] == 255


def test_a_record_whose_length_spells_gzips_magic_is_read(tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "file")) as writer:
        writer.write(b"x" * 0x8B1F)

    assert read_records((tmp_path / "file").read_bytes()) == [b"x" * 0x8B1F]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda whole: whole[:-3], "cut off"),
        (lambda whole: whole[:15] + b"?" + whole[16:], "checksum"),
        (lambda whole: gzip.compress(whole)[:-9], "gzip"),
        (lambda whole: b"count\n1\n2\n3\n4\n5\n", "not a TFRecord file"),
    ],
)
def test_a_damaged_file_is_reported_and_left_out(new_run, data, spoil, reason):
    path, notes = data / "c0.tfrecord", []
    path.write_bytes(spoil(path.read_bytes()))

    results = fedbeam.simulate(new_run(), data, 8, on_setback=notes.append)

    assert states(results) == [254]
    [note] = notes
    assert "client c0 failed" in note
    assert reason in note


def test_a_client_on_which_the_graph_fails_does_not_stop_the_run(new_run, data):
    write_client(data / "c1.tfrecord", [{"cuont": [2]}])
    run, notes = new_run(), []

    results = fedbeam.simulate(run, data, 8, 2, on_setback=notes.append)

    assert states(results) == [253, 506]
    assert ["c1" in note and "count" in note for note in notes] == [True, True]
    assert fedbeam.replay(run).ok


def test_too_many_failures_commit_nothing_until_they_are_mended(new_run, data):
    run = new_run(min_clients=8)
    (data / "c3.tfrecord").write_text("something else entirely")

    with pytest.raises(RoundError, match="c3: not a TFRecord file"):
        fedbeam.simulate(run, data, 8)
    write_clients(data, CLIENTS)

    assert states(fedbeam.simulate(run, data, 8)) == [255]


def test_the_same_call_finishes_an_interrupted_simulation(new_run, data):
    whole, run = fedbeam.simulate(new_run("whole"), data, 3, 4), new_run()

    def interrupt(result):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedbeam.simulate(run, data, 3, 4, on_round=interrupt)
    half_done = shutil.copytree(run.parent / "whole/uploads/000002", run / "uploads/000002")
    next(half_done.iterdir()).unlink()

    assert states(fedbeam.simulate(run, data, 3, 4)) == states(whole[1:])
    assert [result.round for result in fedbeam.simulate(run, data, 3, 2)] == [5, 6]


@pytest.mark.parametrize(
    "options",
    [
        ["--direct_runner_bundle_repeat=1"],
        pytest.param(
            ["--direct_running_mode=multi_processing", "--direct_num_workers=2"],
            marks=pytest.mark.slow,
        ),
        pytest.param([DASK], marks=pytest.mark.slow),
    ],
)
def test_the_runner_does_not_change_the_result(new_run, data, options, request):
    if DASK in options:
        pytest.importorskip("apache_beam.runners.dask.dask_runner")
        distributed = pytest.importorskip("distributed")
        cluster = distributed.LocalCluster(
            host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address=None
        )
        request.addfinalizer(cluster.close)
        options = [*options, f"--dask_client_address={cluster.scheduler_address}"]
    (data / "c0.tfrecord").write_text("something else entirely")
    notes = []

    results = fedbeam.simulate(new_run(), data, 8, 1, options, on_setback=notes.append)

    assert (states(results), len(notes)) == ([254], 1)


@pytest.mark.parametrize(
    ("folder", "clients", "message"),
    [
        ("data", 9, "Cannot sample 9 clients.* of 8"),
        ("data", 1, "below the run's --min-clients"),
        ("nowhere", 2, "no .tfrecord files"),
        ("data/c0.tfrecord", 2, "no .tfrecord files"),
    ],
)
def test_wrong_arguments_are_named(new_run, data, folder, clients, message):
    with pytest.raises(UsageError, match=message):
        fedbeam.simulate(new_run(), data.parent / folder, clients)


def test_two_files_of_one_client_are_refused(new_run, data):
    shutil.copy(data / "c0.tfrecord", data / "c0.tfrecord.gz")

    with pytest.raises(UsageError, match="both the client c0"):
        fedbeam.simulate(new_run(), data, 2)
