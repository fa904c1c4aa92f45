"""A killed process leaves no private data in TMPDIR."""

import contextlib
import os
import subprocess
import sys
import tempfile

import psutil
import pytest

from fedbeam.errors import StorageError
from fedbeam.temporary import private_folder
from tests.support.cloud import wait_until
from tests.support.plans import sum_run

HOLD = """
import sys
from fedbeam.temporary import private_folder
with private_folder() as folder:
    open(f"{folder}/partial", "w").close()
    print(flush=True)
    sys.stdin.read()
"""
REPLAY = """
import sys, fedbeam
def pause(done, total):
    if done == total:
        print(flush=True)
        sys.stdin.read()
fedbeam.replay(sys.argv[1], progress=pause)
"""
LARGE_SESSION = """
import sys
from fedbeam.engine.graphs.runtime import DiskFiles
files = DiskFiles()
files.path("partial", b"sums")
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def temp(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    return tmp_path / "temp"


def files(folder):
    return [name for _, _, names in os.walk(folder) for name in names]


@contextlib.contextmanager
def until_killed(code, *arguments):
    with subprocess.Popen([sys.executable, "-c", code, *arguments], stdin=-1, stdout=-1) as process:
        assert process.stdout.readline()
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


@pytest.mark.parametrize("code", [REPLAY, LARGE_SESSION], ids=["replay", "large model"])
def test_a_killed_process_leaves_nothing(code, tmp_path, temp):
    sum_run(tmp_path / "run").upload({"a": 1}).round()

    with until_killed(code, tmp_path / "run"):
        assert files(temp)

    assert wait_until(lambda: not list(temp.glob("fedbeam*")))


def test_the_next_process_clears_what_a_crashed_machine_left_and_nothing_else(temp):
    (temp / "fedbeam-other").mkdir()
    (temp / "fedbeam-other" / "kept").touch()
    (temp / "fedbeam-private-link").symlink_to(temp / "fedbeam-other")
    with until_killed(HOLD) as holder:
        (child,) = holder.children()
        child.kill()
        with private_folder():
            assert sorted(files(temp)) == ["kept", "partial"]

    with private_folder():
        assert files(temp) == ["kept"]
    assert sorted(os.listdir(temp)) == ["fedbeam-other", "fedbeam-private-link"]


def test_a_temporary_folder_that_cannot_be_made_is_explained(temp):
    temp.rmdir()

    with pytest.raises(StorageError, match="Set TMPDIR"), private_folder():
        pass


def test_a_process_that_can_start_no_child_still_gets_its_folder(temp, monkeypatch):
    monkeypatch.setattr("fedbeam.temporary._DELETE_AFTER_US", [os.devnull])

    with private_folder() as folder:
        assert os.path.isdir(folder)

    assert not os.listdir(temp)
