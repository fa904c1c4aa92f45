import json
import pathlib
import shutil

import pytest

import fedbeam
from fedbeam.errors import RunError
from fedbeam.runs import records
from tests.support.corpus import Case, read_tensors, savepoint_path, snapshot

CASE = Case("count_sum-v1")
COMMIT = "rounds/000001/commit.json"
FORMAT_1 = pathlib.Path(__file__).parents[1] / "data" / "format-1"


def test_a_committed_round_is_reported_and_not_run_again(tmp_path, cli):
    CASE.upload(CASE.train(tmp_path, 2), 3)
    before = snapshot(tmp_path)

    done = cli("round", tmp_path, "--round", 1, "--updates", CASE.updates(2))

    assert (done.status, "Round 1 was already committed: 5 accepted" in done.out) == (0, True)
    assert cli("round", tmp_path, "--round", 4).status == 75
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "again", ["in/a", "in/a/", "in/b/../a", "link", "in", "in/a/deep", "run/uploads/000002"]
)
def test_a_counted_folder_is_refused_however_it_is_named(again, tmp_path):
    run = CASE.init(tmp_path / "run")
    shutil.copytree(CASE.updates(1), tmp_path / "in" / "a" / "deep")
    shutil.copytree(CASE.updates(3), tmp_path / "in" / "b")
    (tmp_path / "link").symlink_to(tmp_path / "in" / "a")
    fedbeam.run_round(run, 1, tmp_path / "in" / "a")
    CASE.upload(run, 2)
    fedbeam.run_round(run)
    fedbeam.expire(run, keep_uploads=0, yes=True)

    with pytest.raises(RunError, match="already counted"):
        fedbeam.run_round(run, 3, f"{tmp_path}/{again}")
    assert fedbeam.run_round(run, 3, f"file://{tmp_path}/in/b").accepted == 4


@pytest.mark.parametrize("folder", [".", "uploads", "uploads/000002", "private", ".."])
def test_the_runs_other_folders_are_no_updates(folder, tmp_path):
    run = CASE.init(tmp_path / "run")

    with pytest.raises(RunError, match="other files of the run"):
        fedbeam.run_round(run, 1, run / folder)


@pytest.mark.parametrize(
    "command",
    [
        ["round"],
        ["replay"],
        ["status"],
        ["expire", "--keep-uploads=0", "--yes"],
        ["watch", "--goal=2"],
    ],
)
@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("run.json", lambda info: info.update(format_version=3), "format version 3"),
        ("run.json", lambda info: info["settings"].update(epsilon_budget=0), "epsilon_budget"),
        ("run.json", lambda info: info["features"].append("telepathy"), "telepathy"),
        (COMMIT, lambda commit: commit["config"]["settings"].update(budget=0), "budget"),
        (COMMIT, lambda commit: commit["features"].append("telepathy"), "telepathy"),
    ],
)
def test_what_is_newer_is_refused_before_any_write(command, file, change, named, tmp_path, cli):
    CASE.upload(CASE.train(tmp_path, 1), 2)
    fields = json.loads((tmp_path / file).read_text())
    del fields["seal"]
    change(fields)
    (tmp_path / file).write_bytes(records.dump_with_hash(fields))
    before = snapshot(tmp_path)

    done = cli(command[0], tmp_path, *command[1:])

    assert (done.status, named in done.err, "Upgrade fedbeam" in done.err) == (1, True, True)
    assert snapshot(tmp_path) == before


def test_a_run_of_format_1_opens_whole(tmp_path, cli):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")

    rounds = json.loads(cli("status", run, "--json").out)["rounds"]

    assert [(r["round"], r["accepted"], r["rejected"]) for r in rounds] == [
        (1, 5, None),
        (2, 6, {"broken": "empty file"}),
    ]
    assert [each.status for each in fedbeam.replay(run).rounds] == ["expired", "same"]
    assert fedbeam.run_round(run).accepted == 4
    assert fedbeam.fork(run, tmp_path / "fork", 2, ["client-1"]).redone.accepted == 5
    assert (
        read_tensors(savepoint_path(run, 3))["server"]
        > read_tensors(savepoint_path(run, 2))["server"]
    )


def test_the_advice_for_a_damaged_run_json_works(tmp_path, cli):
    run = Case("fedavg_momentum-v2").train(tmp_path / "run", rounds=1)
    weights = fedbeam.load_weights(run)
    (run / "run.json").write_text("{")

    advice = cli("status", run).err

    assert "fork" not in advice.replace(str(run), "")
    command = advice.split("`")[1].replace("/N/", "/000001/").split()[1:]
    words = (w.replace("RUN", str(run)).replace("NEW", str(tmp_path / "new")) for w in command)
    assert cli(*words, "--min-clients", 1).status == 0
    assert str(fedbeam.load_weights(tmp_path / "new")) == str(weights)
