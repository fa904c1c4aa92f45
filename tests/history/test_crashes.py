import concurrent.futures
import contextlib
import hashlib
import itertools
import json
import pathlib
import re
import subprocess
import sys
import threading
import time

import pytest

import fedbeam
from fedbeam.errors import FedbeamError, RunError, StorageError
from fedbeam.storage import open_folder
from fedbeam.storage.local import LocalFolder
from tests.support.corpus import Case, read_tensors, savepoint_path, snapshot
from tests.support.faults import Fault, FaultyFileSystem

MOMENTUM = Case("fedavg_momentum-v2")


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


@contextlib.contextmanager
def failing(fault):
    FaultyFileSystem.fault = fault
    try:
        yield fault
    finally:
        FaultyFileSystem.fault = Fault()


def published(folder):
    """The files that must not depend on how a run got there."""
    names = [name for name in folder.list() if name.startswith(("rounds/", "clients/"))]
    return {name: folder.read(name) for name in names if not name.endswith("commit.json")}


def upload(folder, round):
    for path in sorted(MOMENTUM.updates(round).iterdir())[:3]:
        folder.write(f"uploads/{round:06d}/{path.name}", path.read_bytes())


@pytest.mark.parametrize(
    ("when", "lasting"),
    [
        pytest.param("before", False, marks=pytest.mark.slow),
        pytest.param("after", False, marks=pytest.mark.slow),
        ("after", True),
    ],
)
def test_a_fault_at_any_storage_call_changes_no_byte(when, lasting, tmp_path):
    broken, whole = open_folder(f"faulty://{tmp_path}"), open_folder(tmp_path)
    for folder in (broken, whole):
        MOMENTUM.init(folder, shard_size=2)
    for round in itertools.count(1):
        upload(broken, round)
        upload(whole, round)
        fedbeam.run_round(whole)

        # Searching for the last commit takes more calls in later rounds, so none is skipped.
        with failing(Fault(round - 1, when, lasting)) as fault:
            try:
                fedbeam.run_round(broken, round)
            except FedbeamError:
                assert lasting, "a single fault is retried"
        for name in broken.list(f"rounds/{round:06d}"):
            assert broken.exists(f"rounds/{round:06d}/commit.json"), (
                f"{name} came before its commit"
            )

        assert fedbeam.run_round(broken, round).rejected == {}
        if not fault.struck:
            break

    assert round > 11
    assert published(broken) == published(whole)
    assert fedbeam.replay(broken).ok


@pytest.mark.slow
def test_a_crash_at_any_point_of_init_leaves_a_run_or_room_for_one(tmp_path):
    MOMENTUM.init(whole := open_folder(tmp_path))
    upload(whole, 1)
    fedbeam.run_round(whole)
    for call in itertools.count():
        broken = open_folder(f"faulty://{tmp_path}/{call}")
        with failing(Fault(call, "after", True)) as fault, contextlib.suppress(StorageError):
            MOMENTUM.init(broken)
        with contextlib.suppress(RunError):
            MOMENTUM.init(broken)
        assert broken.exists("clients/000001/client_init.ckpt")
        upload(broken, 1)

        fedbeam.run_round(broken)

        assert published(broken) == published(whole)
        if not fault.struck:
            break


def two_rounds(folder):
    MOMENTUM.init(folder)
    for round in (1, 2):
        upload(folder, round)
        fedbeam.run_round(folder)


def contents(folder):
    """The files, less the names and bytes that differ between any two tries."""
    names = {re.sub("[0-9a-f]{16}", "", name) for name in folder.list()}
    return {name for name in names if "/attempts/" not in name}, published(folder)


WRITING_COMMANDS = {
    "fork": lambda run, new: fedbeam.fork(run, new, 2),
    "redo": lambda run, new: fedbeam.fork(run, new, 2, ["client-0"]),
    "expire": lambda run, new: fedbeam.expire(new, 0, 1, yes=True),
    "export": lambda run, new: fedbeam.export(run, new / "model.npz"),
}


@pytest.mark.parametrize(
    "name", ["fork", "expire", "export", pytest.param("redo", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_a_command_killed_at_any_storage_call_is_finished_by_itself(name, tmp_path):
    command, parent = WRITING_COMMANDS[name], open_folder(tmp_path)
    two_rounds(parent)

    def target(label):
        folder = open_folder(f"faulty://{tmp_path}/{label}")
        folder.write_all(snapshot(tmp_path) if name == "expire" else {})
        return folder

    command(parent, whole := target("whole"))
    for call in itertools.count():
        broken = target(call)
        with failing(Fault(call, "after", True)) as fault, contextlib.suppress(FedbeamError):
            command(parent, broken)
        command(parent, broken)
        assert contents(broken) == contents(whole), call
        if not fault.struck:
            break


def test_a_finished_fork_is_not_taken_for_another(tmp_path):
    two_rounds(open_folder(run := tmp_path / "run"))
    fedbeam.fork(run, tmp_path / "new", 2, ["client-0"])
    before = snapshot(tmp_path / "new")

    for round, exclude in [(2, ["client-1"]), (2, []), (1, ["client-0"])]:
        with pytest.raises(RunError, match="already holds a run"):
            fedbeam.fork(run, tmp_path / "new", round, exclude)

    assert snapshot(tmp_path / "new") == before


def test_failed_and_killed_attempts_do_not_pile_up(tmp_path, monkeypatch):
    MOMENTUM.upload(MOMENTUM.init(tmp_path), 1)
    attempts = tmp_path / "private" / "attempts" / "000001"
    for _ in range(3):
        with monkeypatch.context() as patch, pytest.raises(StorageError):
            patch.setattr("os.preadv", lambda *_: (_ for _ in ()).throw(OSError("bad sector")))
            fedbeam.run_round(tmp_path)
    assert not list(attempts.iterdir())

    fedbeam.begin_round(tmp_path)  # As a killed driver leaves it.
    winner = fedbeam.run_round(tmp_path).commit.attempt

    assert [path.name for path in attempts.iterdir()] == [winner]


def test_a_storage_error_never_counts_against_a_client(tmp_path, monkeypatch):
    MOMENTUM.upload(MOMENTUM.init(tmp_path), 1)
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="client-0"):
        patch.setattr("os.preadv", lambda *_: (_ for _ in ()).throw(OSError("bad sector")))
        fedbeam.run_round(tmp_path)

    assert fedbeam.run_round(tmp_path).accepted == 5


KILLER = """if True:
    import os, random, signal, sys, time
    import fedbeam.engine.graphs.runtime, fedbeam.pipelines.round

    random.seed(0)
    for kills in range(10_000):
        if (child := os.fork()) == 0:
            first = fedbeam.status(sys.argv[1]).round
            for round in range(max(first, 1), 12):
                fedbeam.run_round(sys.argv[1], round)
            os._exit(0)
        # Waiting longer each time gets through on a machine of any speed.
        time.sleep(random.uniform(0, 0.1 + kills / 100))
        os.kill(child, signal.SIGKILL)
        if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
            print(kills)
            sys.exit(bool(status))
"""


@pytest.mark.slow
def test_kills_at_random_moments_change_no_byte(tmp_path):
    case = Case("fedavg_momentum-v1")
    whole, broken = case.train(tmp_path / "whole", 11), case.init(tmp_path / "broken")
    for round in range(1, 12):
        case.upload(broken, round)

    kills = subprocess.check_output([sys.executable, "-c", KILLER, broken])

    assert int(kills) > 3
    assert published(open_folder(broken)) == published(open_folder(whole))
    assert fedbeam.replay(broken).ok


@pytest.mark.parametrize(
    ("options", "races"),
    [
        ([], 4),
        (["--direct_runner_bundle_repeat=1"], 4),
        pytest.param([], 20, marks=pytest.mark.slow),
        pytest.param(["--direct_runner_bundle_repeat=1"], 20, marks=pytest.mark.slow),
    ],
)
def test_racing_drivers_publish_one_commit(options, races, tmp_path, monkeypatch):
    case = Case("dp_noise-v2")
    case.init(tmp_path, shard_size=3)
    ready, create = threading.Barrier(4), LocalFolder.create

    def create_together(folder, path, *arguments, **keywords):
        if not folder.exists(path):  # A repeated bundle comes alone.
            ready.wait(120)
        return create(folder, path, *arguments, **keywords)

    monkeypatch.setattr(LocalFolder, "create", create_together)
    for round in range(1, races + 1):
        case.upload(tmp_path, round)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            drivers = [
                pool.submit(fedbeam.run_round, tmp_path, round, None, options) for _ in "abcd"
            ]
            results = [driver.result() for driver in drivers]

        assert sorted(result.already_done for result in results) == [False, True, True, True]
        assert len({json.dumps(result.metrics) for result in results}) == 1
        commit = json.loads(savepoint_path(tmp_path, round).with_name("commit.json").read_text())
        for file in commit["outputs"].values():
            assert (
                hashlib.sha256((tmp_path / file["path"]).read_bytes()).hexdigest() == file["sha256"]
            )
        weights = read_tensors(savepoint_path(tmp_path, round))[
            "server/global_model_weights/trainable/0"
        ]
        sent = read_tensors(pathlib.Path(results[0].client_init))["client/0/trainable/0"]
        assert (weights == sent).all()
        attempts = snapshot(tmp_path / "private" / "attempts" / f"{round:06d}")
        assert {path.split("/")[0] for path in attempts} == {commit["attempt"]}
        assert not [path for path in attempts if "/partials/" in path]
    assert fedbeam.replay(tmp_path).ok
