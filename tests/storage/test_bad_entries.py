"""A file or folder that cannot be read costs only itself."""

import json
import os
import shutil
import subprocess

import pytest

import fedbeam
from fedbeam.errors import MissingFileError
from fedbeam.storage import open_folder
from tests.support.commands import FEDBEAM
from tests.support.plans import sum_run


@pytest.fixture
def run(tmp_path):
    yield sum_run(tmp_path / "run").upload({"a": 1, "b": 10})
    subprocess.run(["chmod", "-R", "u+rwx", tmp_path], check=False)
    subprocess.run(["rm", "-rf", tmp_path / "run"], check=True)  # Too deep for pytest's own.


def as_a_user(*arguments):
    """Runs a command that file modes apply to, also where the tests run as root."""
    prefix = []
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("root reads every file, and there is no setpriv to give that up")
        prefix = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    return subprocess.run([*prefix, FEDBEAM, *arguments], capture_output=True, text=True)


def nest(folder, name, depth, files):
    """Makes folders within each other, and writes the files into the innermost."""
    handle = os.open(folder, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir(name, dir_fd=handle)
        outer, handle = handle, os.open(name, os.O_RDONLY, dir_fd=handle)
        os.close(outer)
    for file, content in files.items():
        with open(os.open(file, os.O_WRONLY | os.O_CREAT, dir_fd=handle), "wb") as opened:
            opened.write(content)
    os.close(handle)


@pytest.mark.parametrize("named", [False, True])
def test_deep_folders_stop_no_command(run, named):
    uploads = run.uploads
    nest(uploads, "d", 1100, {"readable": run.encode(100)})
    nest(uploads, "e" * 20, 1100, {"unlisted": run.encode(1000)})
    nest(uploads, "f" * 99, (4000 - len(str(uploads))) // 100, {"g" * 250: run.encode(1000)})
    assert fedbeam.status(run.folder).waiting == 4

    result = run.round(**{"round": 1, "updates": uploads} if named else {})

    assert result.metrics == {"server/sum": 111}
    assert list(result.rejected.values()) == ["unreadable: file name too long"]
    assert fedbeam.replay(run.folder).ok
    assert not fedbeam.expire(run.folder, keep_uploads=0, yes=True).kept
    assert not uploads.exists()


def test_an_unreadable_file_or_subfolder_is_left_out_alone(run):
    run.upload({"closed": 100, "shut/c": 100, "unsearchable/d": 100})
    for name, mode in {"closed": 0, "shut": 0, "unsearchable": 0o400}.items():
        (run.uploads / name).chmod(mode)

    done = as_a_user("round", run.folder, "--json")

    result = json.loads(done.stdout)
    assert result["metrics"] == {"server/sum": 11}
    assert result["rejected"] == dict.fromkeys(
        ["closed", "unsearchable/d"], "unreadable: permission denied"
    )
    expired = as_a_user("expire", run.folder, "--keep-uploads=0", "--yes")
    assert f"{run.uploads}, until someone with more rights deletes it" in expired.stdout
    assert sorted(os.listdir(run.uploads)) == ["shut", "unsearchable"]
    assert not list(run.folder.glob("private/attempts/*/*"))


@pytest.mark.parametrize("mode", [0, 0o400])
def test_our_own_lack_of_rights_counts_against_no_client(run, mode):
    run.uploads.chmod(mode)

    done = as_a_user("round", run.folder)

    assert (done.returncode, "Storage failed" in done.stderr) == (1, True)
    assert not (run.folder / "rounds" / "000001").exists()


def test_a_file_that_vanished_is_missing_and_not_unreadable(tmp_path):
    with pytest.raises(MissingFileError):
        list(open_folder(tmp_path).read_each({"gone": None}, 100))
