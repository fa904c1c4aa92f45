import concurrent.futures
import contextlib
import signal
import subprocess
import sys
import threading

import pytest

import fedbeam
from fedbeam.errors import NotReadyError, UsageError
from fedbeam.pipelines.watch import Watcher
from fedbeam.runs.run import Run
from fedbeam.storage.bucket import BucketFolder
from tests.support import cloud
from tests.support.cloud_runs import savepoint, start, upload
from tests.support.commands import FEDBEAM


@contextlib.contextmanager
def watching(folder, **arguments):
    """Yields the future of a watch on a thread."""
    stop = threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        try:
            yield pool.submit(fedbeam.watch, folder, stop=stop, **arguments)
        finally:
            stop.set()


def test_a_round_is_due_at_its_goal(tmp_path):
    watcher = Watcher(Run.open(folder := start(tmp_path, count=3)), goal=4)
    folder.write_all({f"uploads/000001/{name}": b"" for name in ("_SUCCESS", "c000000.ckpt.gz")})
    assert not watcher.due()

    upload(folder, count=1, first=3)

    assert watcher.due()
    assert (watcher.finish_round().accepted, watcher.round, watcher.due()) == (4, 2, False)


def test_the_deadline_needs_min_clients_and_starts_anew_each_round(tmp_path):
    now, folder = 0, start(tmp_path, count=1)
    watcher = Watcher(Run.open(folder), goal=10, deadline=60, clock=lambda: now)
    now = 61
    assert not watcher.due()
    upload(folder, count=2)
    assert watcher.due()
    watcher.finish_round()

    upload(folder, round=2, count=2)
    now = 120
    assert not watcher.due()
    now = 121
    assert watcher.due()


def test_uploads_that_fell_short_wait_for_a_change(store, name):
    folder = start(store.folder(name), count=2)
    good = folder.read(path := "uploads/000001/c000001.ckpt")
    folder.write(path, bytes(len(good)))
    watcher = Watcher(Run.open(folder), goal=2)
    assert watcher.due()
    with pytest.raises(NotReadyError):
        watcher.finish_round()
    assert not watcher.due()

    folder.write(path, good)

    assert watcher.due()
    assert watcher.finish_round().accepted == 2


def test_a_goal_below_min_clients_is_refused(tmp_path):
    with pytest.raises(UsageError, match="Give 2 or more"):
        Watcher(Run.open(start(tmp_path)), goal=1)


def test_uploads_from_another_process_are_seen(store, name, expected):
    folder = start(store.folder(name), count=11)
    watcher = Watcher(Run.open(folder), goal=12)
    assert not watcher.due()

    device = f"cloud_runs.upload(cloud.{store!r}.folder({name!r}), count=1, first=11)"
    script = f"from tests.support import cloud, cloud_runs; {device}"
    subprocess.run([sys.executable, "-c", script], check=True)

    assert watcher.due()
    watcher.finish_round()
    assert savepoint(folder) == expected


@pytest.mark.parametrize("failing", ["prefix=", "/download/"])
def test_watch_survives_an_outage(gcs, name, expected, monkeypatch, failing):
    monkeypatch.setattr(BucketFolder, "attempts", 2)
    folder, warnings = start(gcs.folder(name), count=0), []
    with cloud.proxy(gcs, only="uploads") as proxy:
        behind = proxy.store.folder(name)
        with watching(behind, goal=12, rounds=1, on_warning=warnings.append) as watch:
            cloud.wait_until(lambda: proxy.configure(only="uploads"))
            proxy.configure(refused_share=1, only=failing)
            upload(folder)
            cloud.wait_until(lambda: warnings)
            proxy.configure()

            assert watch.result(120) == 1
    assert warnings[0].startswith("Storage failed")
    assert savepoint(folder) == expected


def test_watch_logs_a_round_that_falls_short(tmp_path, caplog):
    folder = start(tmp_path, count=1)
    folder.write("uploads/000001/bad.ckpt", b"junk")

    with watching(folder, goal=2, rounds=1) as watch:
        cloud.wait_until(lambda: "Round 1" in caplog.text)
        upload(folder, count=2)

        assert watch.result(120) == 1


def test_two_watchers_commit_each_round_once(gcs, name):
    folder, results = start(gcs.folder(name), count=0), []
    watchers = [Watcher(Run.open(folder), goal=4) for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for round in (1, 2):
            upload(folder, round, count=4)
            assert all(watcher.due() for watcher in watchers)
            results += pool.map(Watcher.finish_round, watchers)

    assert [result.round for result in results if not result.already_done] == [1, 2]
    assert [watcher.round for watcher in watchers] == [3, 3]
    assert fedbeam.replay(folder).ok


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_the_command_stops_cleanly_on_a_signal(gcs, name, expected, number):
    folder = start(gcs.folder(name))
    command = [FEDBEAM, "watch", str(folder), "--goal=12", *gcs.flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as watch:
        try:
            cloud.wait_until(lambda: folder.list("private/attempts/000001"))
            watch.send_signal(number)
            out, err = watch.communicate(timeout=120)
        finally:
            watch.kill()

    assert (watch.returncode, err) == (0, "")
    assert "Round 1 committed" in out
    assert savepoint(folder) == expected
