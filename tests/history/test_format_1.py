"""Runs that the last release of format 1 wrote still work. tests/data/README.md describes them.

Only the public functions and the commands are used, so that no change inside can hide a breach.
"""

import hashlib
import io
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import fedbeam
from tests.support.corpus import Case, savepoint_path, snapshot

ARCHIVE = pathlib.Path(__file__).parents[1] / "data" / "format-1-runs.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    EXPECTED = json.load(archive.extractfile("expected.json"))
NOISY = [name for name in EXPECTED if name.startswith("noisy")]

pytestmark = pytest.mark.both
each_run = pytest.mark.parametrize("name", EXPECTED)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("format-1"), filter="data")
    return folder


@pytest.fixture
def run(unpacked, name, tmp_path):
    return shutil.copytree(unpacked / name, tmp_path / "run")


@pytest.fixture
def expected(name):
    """What that release said of the run, and computed from it."""
    return EXPECTED[name]


def savepoint_sha256(run, round):
    return hashlib.sha256(savepoint_path(run, round).read_bytes()).hexdigest()


def replayed(run):
    return {str(each.round): each.status for each in fedbeam.replay(run).rounds}


@each_run
def test_it_opens_and_replays_bit_for_bit_with_no_write(run, expected, tmp_path, cli):
    before = snapshot(run)

    status = json.loads(cli("status", run, "--json").out)
    assert {str(r["round"]): r["accepted"] for r in status["rounds"]} == expected["accepted"]
    assert cli("status", run, "--all").status == 0
    assert cli("report", run, "--out", tmp_path / "report.html").status == 0
    assert "<html" in (tmp_path / "report.html").read_text()
    assert cli("export", run, "--out", tmp_path / "model.npz").status == 0
    with np.load(tmp_path / "model.npz") as model:
        np.testing.assert_equal([model[key] for key in sorted(model)], fedbeam.load_weights(run))
    assert replayed(run) == expected["replay"]

    assert snapshot(run) == before


@each_run
@pytest.mark.slow
def test_it_goes_on_and_then_expires(name, run, expected, cli):
    last = expected["last_round"]
    Case(expected["case"]).upload(run, last + 1)

    assert cli("round", run).status == 0

    if name not in NOISY:
        assert savepoint_sha256(run, last + 1) == expected["next_savepoint"]
    assert replayed(run) == expected["replay"] | {str(last + 1): "same"}

    assert cli("expire", run, "--keep-uploads=1", "--keep-savepoints=2", "--yes").status == 0

    assert not list(run.glob(f"uploads/{last:06d}/*"))
    assert not savepoint_path(run, last - 1).exists()
    assert replayed(run) == dict.fromkeys(expected["replay"], "expired") | {str(last + 1): "same"}


@each_run
def test_it_expires_and_then_goes_on(run, expected):
    last = expected["last_round"]

    fedbeam.expire(run, keep_uploads=0, keep_savepoints=1, yes=True)

    assert replayed(run) == dict.fromkeys(expected["replay"], "expired")
    Case(expected["case"]).upload(run, last + 1)
    assert fedbeam.run_round(run).round == last + 1


@each_run
@pytest.mark.slow
def test_a_fork_of_it_goes_on(run, expected, tmp_path, cli):
    last, fork, before = expected["last_round"], tmp_path / "fork", snapshot(run)

    assert cli("fork", run, fork, "--round", last).status == 0

    Case(expected["case"]).upload(fork, last)
    assert fedbeam.run_round(fork).round == last
    assert replayed(fork) == {str(last): "same"}
    assert snapshot(run) == before


@pytest.mark.parametrize("name", [name for name in EXPECTED if name not in NOISY])
def test_a_fork_without_a_client_gives_what_that_release_gave(run, name, expected, tmp_path):
    last, fork = expected["last_round"], tmp_path / "fork"

    redone = fedbeam.fork(run, fork, last, exclude=["client-1"]).redone

    if name.startswith("extreme"):  # The redone round is a new one, and so has today's checks.
        assert redone.rejected and redone.commit.moved < 10
    else:
        assert savepoint_sha256(fork, last) == expected["savepoint_without_client_1"]


@pytest.mark.parametrize("name", ["rejected-v1", "rejected-v2"])
def test_its_rejections_keep_their_reasons(run, cli):
    rejected = json.loads(cli("status", run, "--json").out)["rounds"][-1]["rejected"]

    assert rejected.keys() == {"empty", "nan", "large-1", "large-2"}
    assert "overflows" in rejected["large-1"] and "overflows" in rejected["large-2"]


@pytest.mark.parametrize("name", ["evaluated"])
def test_its_evaluations_are_kept(run):
    evaluations = fedbeam.status(run, all=True).evaluations

    assert [(each.name, each.round) for each in evaluations] == [("held-out", r) for r in range(3)]


@pytest.mark.tff
@pytest.mark.parametrize("name", ["v2"])
def test_that_release_never_adds_a_round_to_anything_of_format_2(run, expected, tmp_path):
    release = subprocess.run(["git", "archive", "fef1762"], cwd=ARCHIVE.parents[2], stdout=-1)
    if release.returncode:
        pytest.skip("this checkout lacks the history that holds that release")
    with tarfile.open(fileobj=io.BytesIO(release.stdout)) as archive:
        archive.extractall(old := tmp_path / "release", filter="data")
    case = Case(expected["case"])
    new = case.init(tmp_path / "new")
    last = fedbeam.status(run).round
    fedbeam.configure(changed := shutil.copytree(run, tmp_path / "changed"), min_clients=3)
    fedbeam.run_round(run, last + 1, case.updates(1))

    for folder, round in [(run, last + 2), (new, 1), (changed, last + 1)]:
        case.upload(folder, round)
        before = snapshot(folder)
        done = subprocess.run(
            [sys.executable, "-m", "fedbeam", "round", folder],
            cwd=old,
            env=os.environ | {"PYTHONPATH": str(old)},
            capture_output=True,
        )
        assert (done.returncode, done.stderr[:9]) == (1, b"fedbeam: ")
        assert snapshot(folder) == before


@pytest.mark.parametrize("name", ["v2", "noisy-v2"])
def test_a_change_leaves_the_settings_that_it_never_recorded_at_their_defaults(run):
    changed = fedbeam.configure(run, wrap_integers=True)

    assert changed.settings["outlier_factor"] == 100
    assert changed.changes[0].notes == ["--wrap-integers off -> on"]


@pytest.mark.parametrize("name", ["v2"])
def test_an_import_that_awaits_its_round_outlasts_a_change(run, expected):
    case, round = Case(expected["case"]), fedbeam.status(run).round + 1
    first = json.loads((run / "rounds" / "000001" / "commit.json").read_text())["inputs"]
    start = {"files": first, "imported": True, "stale": []}
    start["seal"] = hashlib.sha256(json.dumps(start, separators=(",", ":")).encode()).hexdigest()
    (folder := run / "private" / "imports" / f"{round:06d}").mkdir(parents=True)
    (folder / "start.json").write_text(json.dumps(start, indent=1) + "\n")

    fedbeam.configure(run, min_clients=3)
    fedbeam.run_round(run, round, case.updates(1))

    assert savepoint_sha256(run, round) == savepoint_sha256(run, 1)
