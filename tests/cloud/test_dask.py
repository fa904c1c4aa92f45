import concurrent.futures
import os
import signal
import sys

import distributed
import psutil
import pytest

import fedbeam
from tests.support import cloud
from tests.support.cloud_runs import savepoint, start
from tests.support.commands import fedbeam_command


@pytest.fixture(scope="module")
def cluster():
    with cloud.dask_cluster() as started:
        yield started


@pytest.fixture
def flags(cluster):
    return ["--runner=DaskRunner", f"--dask_client_address={cluster.scheduler_address}"]


@pytest.mark.slow
def test_a_cluster_gives_the_same_savepoint_and_replays_it(cluster, flags, s3, name, expected, cli):
    folder = start(s3.folder(name))  # The workers can reach it only with the storage options.

    assert cli("round", folder, *s3.flags, *flags).status == 0
    assert savepoint(folder) == expected
    assert "the same, bit for bit" in cli("replay", folder, *s3.flags, *flags).out
    with pytest.raises(ValueError, match="No clients found"):
        distributed.default_client()
    with distributed.Client(cluster) as client:
        used = client.run(lambda: "s3fs" in sys.modules)
    assert list(used.values()) == [True, True]


def test_a_cluster_on_loopback_may_use_a_local_folder(flags, tmp_path, expected):
    fedbeam.run_round(folder := start(tmp_path / "run"), options=flags)

    assert savepoint(folder) == expected


def test_a_workers_error_comes_back_as_ours(flags, tmp_path, cli):
    folder = start(tmp_path / "run", count=1)
    folder.write("uploads/000001/junk", b"junk")

    done = cli("round", folder, *flags)

    assert done.status == 75
    assert "has 1 good uploads" in done.err


@pytest.mark.slow
def test_a_killed_worker_changes_nothing(cluster, flags, gcs, name, expected):
    folder = start(gcs.folder(name))
    with distributed.Client(cluster, set_as_default=False) as client:
        pids = client.run(os.getpid)

    def busy_worker():
        assert not running.done()
        if any("/verdicts/" in path for path in folder.list("private")):
            workers = list(cluster.scheduler.workers.items())
            return next((address for address, state in workers if state.processing), None)
        return None

    with cloud.proxy(gcs, delay=0.2) as slow, concurrent.futures.ThreadPoolExecutor() as pool:
        running = pool.submit(fedbeam.run_round, slow.store.folder(name), options=flags)
        os.kill(pids[cloud.wait_until(busy_worker)], signal.SIGKILL)
        assert not folder.exists("rounds/000001/commit.json")
        assert running.result().accepted == 12
    assert savepoint(folder) == expected


@pytest.mark.slow
def test_a_cluster_of_the_commands_own_is_quiet_and_ends_with_it(tmp_path, expected):
    folder = start(tmp_path / "run")

    done = fedbeam_command("round", folder, "--runner=DaskRunner", cwd=tmp_path)

    assert (done.status, done.err) == (0, "")
    assert savepoint(folder) == expected
    cloud.wait_until(
        lambda: all(p.info["cwd"] != str(tmp_path) for p in psutil.process_iter(["cwd"])), 10
    )


def test_an_absent_scheduler_is_named(tmp_path, cli):
    address = f"tcp://127.0.0.1:{cloud.free_port()}"
    flags = ["--runner=DaskRunner", f"--dask_client_address={address}"]

    done = cli("round", start(tmp_path / "run"), *flags, "--dask_connection_timeout=1")

    assert done.status == 1
    assert f"No Dask scheduler answers at {address}" in done.err


@pytest.mark.parametrize(
    ("address", "local"),
    [("127.0.0.1:1", True), ("tcp://[::1]:1", True), ("tls://localhost:1", True), ("a.b:1", False)],
)
def test_only_loopback_counts_as_this_machine(address, local):
    from fedbeam.pipelines.runners.dask import is_on_this_machine
    from fedbeam.pipelines.runners.options import parse_options

    assert is_on_this_machine(parse_options([f"--dask_client_address={address}"])) == local


@pytest.mark.slow
def test_our_own_cluster_leaves_the_environment_as_it_was(tmp_path, monkeypatch):
    for name in ("MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS", "PYTHONHASHSEED"):
        monkeypatch.delenv(name, raising=False)
    folder, before = start(tmp_path), dict(os.environ)

    assert fedbeam.run_round(folder, options=["--runner=DaskRunner"]).accepted == 12
    assert dict(os.environ) == before
