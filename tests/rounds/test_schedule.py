"""`round` under a scheduler: its goal and its deadline."""

import datetime

import pytest

from fedbeam.runs import records
from tests.support.model_runs import ModelRun, floats


def run_with(count, folder):
    run = ModelRun(folder, {"w": floats(0)}, min_clients=2)
    run.upload_all([{"w": floats(1)}] * count)
    return run


def test_a_round_waits_for_its_goal_and_a_retry_reports_it(tmp_path, cli):
    run = run_with(3, tmp_path)
    command = ("round", run, "--round", 1, "--goal", 4, "--deadline", "1h")

    early = cli(*command)
    assert (early.status, "3 of its clients" in early.err, "goal of 4" in early.err) == (75, 1, 1)
    assert not run.folder.list("private/attempts")
    run.upload("late", {"w": floats(1)})
    assert cli(*command, "--exclude", "late").status == 75

    assert "4 accepted" in cli(*command).out
    assert "already committed" in cli(*command).out


@pytest.mark.parametrize("goal", [(), ("--goal", 9)])
def test_the_deadline_counts_from_the_last_commit(tmp_path, cli, monkeypatch, goal):
    earlier = datetime.datetime.now(datetime.UTC) - datetime.timedelta(hours=2)
    with monkeypatch.context() as patch:
        patch.setattr(records, "now", earlier.isoformat)
        run = run_with(1, tmp_path)

    def status(deadline):
        return cli("round", run, *goal, "--deadline", deadline).status

    assert status("1h") == 75  # One upload is below --min-clients.
    run.upload("second", {"w": floats(1)})
    assert (status("3h"), status("1h")) == (75, 0)
    run.open_round = 2
    run.upload_all([{"w": floats(2)}] * 2)
    assert (status("1h"), status("0s")) == (75, 0)


def test_a_goal_below_the_least_is_a_mistake(tmp_path, cli):
    assert cli("round", run_with(3, tmp_path), "--goal", 1).status == 2
