"""Stored cohorts in a round, and under each verb."""

import json
import shutil

import numpy as np
import pytest

import fedbeam
from fedbeam import checkpoints
from fedbeam.errors import NotReadyError, RoundError, RunError, UsageError
from tests.secure.runs import SECURE, Counting, cohorts
from tests.support.plans import sum_run


@pytest.fixture
def run(tmp_path):
    return Counting(tmp_path / "run", min_clients=3)


@pytest.mark.parametrize("shard_size", [1, 2])
@pytest.mark.parametrize("path", ["fast", "graph"])
def test_a_cohort_counts_as_all_of_its_devices(tmp_path, path, shard_size):
    run = Counting(tmp_path, path=path, min_clients=3, shard_size=shard_size)
    run.store([1, 2, 3]), run.store([1023] * 4)
    assert fedbeam.status(run.folder).waiting == 7

    result = fedbeam.run_round(run.folder)

    assert (run.totals(result), result.accepted, result.commit.counts.listed) == ((4098, 7), 7, 7)
    assert (result.commit.config.task.path, fedbeam.replay(run.folder).ok) == (path, True)
    assert "secure-aggregation" in json.loads((tmp_path / "run.json").read_text())["features"]


def test_only_what_the_server_stored_for_this_round_counts(run, tmp_path):
    good, altered, keyless = run.store([1, 2, 3]), run.store([9, 9, 9]), run.store([9, 9, 9])
    uploads, other = run.folder / "uploads/000001", Counting(tmp_path / "other")
    foreign = other.store([9, 9, 9])
    shutil.copy(*cohorts(other.folder), uploads)
    shutil.copy(uploads / good, copy := uploads / good.replace("-of-3", "-of-30"))
    (uploads / altered).write_bytes((uploads / altered).read_bytes()[:-1] + b"?")
    keys = run.folder / "private/cohorts/000001" / keyless
    keys.write_bytes(keys.read_bytes().replace(b"4096", b"2048"))
    clear = checkpoints.encode({SECURE: np.int64([9, 9]), "update/model_weights": np.float32(1)})
    (uploads / "clear.ckpt").write_bytes(clear)

    result = fedbeam.run_round(run.folder)

    assert (run.totals(result), result.accepted) == ((6, 3), 3)
    expected = {"clear": "in the clear", copy.name: "name", keyless: "keys changed"}
    expected |= {foreign: "no keys", altered: "no keys"}
    assert result.rejected.keys() == expected.keys()
    assert all(words in result.rejected[name] for name, words in expected.items())


def test_a_plain_upload_cannot_pose_as_a_cohort(tmp_path):
    run = sum_run(tmp_path, "v2", min_clients=2).upload({f"cohort-{'0' * 32}-of-50": 1, "a": 1})

    with pytest.raises(NotReadyError, match="has 1 good"):
        run.round()


def test_a_total_that_no_honest_devices_could_send_is_rejected(run):
    run.store([1, 2, 3])
    liars = run.store([1023, 1023, 1024])

    result = fedbeam.run_round(run.folder)

    assert run.totals(result) == (6, 3)
    assert "broke the bound" in result.rejected[liars]


@pytest.mark.parametrize("wrap_integers", [False, True])
def test_a_total_past_its_dtype_stops_the_round_or_wraps(tmp_path, wrap_integers):
    run = Counting(tmp_path, bits=31, dtype="int32", wrap_integers=wrap_integers)
    run.store([2**31 - 1] * 3)

    if wrap_integers:
        assert run.totals(fedbeam.run_round(run.folder)) == (2**31 - 3, 3)
    else:
        with pytest.raises(RoundError, match=r"update/secure \(int32\) overflows"):
            fedbeam.run_round(run.folder)


def test_exclude_takes_whole_cohorts_only(run):
    run.store([1, 2, 3])
    unwanted = run.store([100] * 4)
    with pytest.raises(UsageError, match="whole cohort"):
        fedbeam.run_round(run.folder, exclude=[f"{unwanted}/0"])

    result = fedbeam.run_round(run.folder, exclude=[unwanted])

    assert (run.totals(result), result.commit.counts.excluded) == ((6, 3), 4)


def test_a_fork_drops_a_cohort_and_needs_nothing_of_its_parent(run, tmp_path):
    names = [run.store([1, 2, 3]), run.store([100] * 4)]
    fedbeam.run_round(run.folder)
    with pytest.raises(RunError, match="needs 3"):
        fedbeam.fork(run.folder, tmp_path / "empty", 1, exclude=names)

    forked = fedbeam.fork(run.folder, tmp_path / "fork", 1, exclude=names[1:])

    shutil.rmtree(run.folder)
    assert run.totals(forked.redone) == (6, 3)
    assert {path.name for path in (tmp_path / "fork").rglob("cohort-*")} == {names[0]}
    assert fedbeam.replay(tmp_path / "fork").ok


def test_a_raised_minimum_holds_for_cohorts_that_are_already_stored(run, tmp_path):
    small, _ = run.store([1, 2, 3]), run.store([100] * 4)
    fedbeam.run_round(run.folder)
    waiting, _ = run.store([1, 2, 3]), run.store([100] * 4)
    fedbeam.configure(run.folder, min_clients=4)

    with pytest.raises(RunError, match="expose the total of 3 devices"):
        fedbeam.fork(run.folder, tmp_path / "fork", 1, exclude=[small])
    assert "--min-clients" in fedbeam.run_round(run.folder).rejected[waiting]


def test_keys_expire_with_the_uploads(run):
    for _ in range(2):
        last = run.store([1, 2, 3])
        fedbeam.run_round(run.folder)

    fedbeam.expire(run.folder, keep_uploads=1, yes=True)

    assert [path.name for path in run.folder.rglob("cohort-*")] == [last] * 2
    assert [each.status for each in fedbeam.replay(run.folder).rounds] == ["expired", "same"]


def test_replay_names_a_cohort_whose_keys_are_gone(run):
    name = run.store([1, 2, 3])
    fedbeam.run_round(run.folder)
    (run.folder / "private/cohorts/000001" / name).unlink()

    (found,) = fedbeam.replay(run.folder).rounds

    assert found.status == "differs"
    assert name in found.causes[0]


def test_the_other_verbs_work_or_say_why_not(cli, run, tmp_path):
    name = run.store([1, 2, 3])
    assert cli("inspect", *cohorts(run.folder), "--run", run.folder).status == 0
    assert "is a cohort" in cli("inspect", *cohorts(run.folder)).err
    assert "3 accepted" in cli("round", run.folder).out

    assert name in cli("status", run.folder, "--round", 1).out
    assert cli("report", run.folder, "--out", tmp_path / "report.html").status == 0
    assert "secure aggregation" in cli("status", run.folder, "--round", 1, "--outliers").err
    assert "--clear-secure-sums" in cli("simulate", run.folder, "--data", tmp_path).err


def test_a_goal_and_the_late_count_are_in_devices(run, tmp_path):
    _, excluded, late = (run.store([value] * 3) for value in (1, 2, 3))
    (folder := run.folder / "uploads" / "000001").joinpath(late).rename(tmp_path / late)
    with pytest.raises(NotReadyError, match="from 3 of its clients"):
        fedbeam.run_round(run.folder, goal=6, exclude=[excluded])

    assert fedbeam.run_round(run.folder, goal=6).accepted == 6
    (tmp_path / late).rename(folder / late)
    assert fedbeam.status(run.folder).late == {1: 3}
    fedbeam.expire(run.folder, 0, yes=True)
    assert fedbeam.status(run.folder).late == {1: 3}


def test_no_change_may_ask_for_more_than_a_cohort_holds(run):
    with pytest.raises(UsageError, match="at most 100 devices"):
        fedbeam.configure(run.folder, min_clients=101)
