"""`fedbeam configure`."""

import concurrent.futures
import contextlib
import itertools
import json
import time

import numpy as np
import pytest

import fedbeam
from fedbeam.errors import CheckpointError, NotReadyError, StorageError, UsageError
from fedbeam.pipelines.round import run_attempt
from fedbeam.pipelines.runners.launcher import Launcher
from fedbeam.runs import changes
from fedbeam.runs.run import Run
from fedbeam.steps import round as steps
from tests.support.corpus import Case, read_tensors, savepoint_path, snapshot
from tests.support.faults import Fault, FaultyFileSystem
from tests.support.model_runs import ModelRun, floats
from tests.support.privacy import NoisyRun, exact_epsilon, total

MOMENTUM = Case("fedavg_momentum-v2")
SERVER_RATE, CLIENT_RATE = "server/finalizer/learning_rate", "server/client_work/learning_rate"


@pytest.fixture
def run(tmp_path):
    return ModelRun(tmp_path / "run", {"w": floats(0)}, client_config={"lr": 1, "epochs": 2})


def step(run):
    """Runs a round whose one delta is 1, and returns how far the weight moved."""
    before = run.weights["w"]
    run.upload("a", {"w": before + 1})
    run.round()
    return float((run.weights["w"] - before)[0])


def replays(run):
    return {each.status for each in fedbeam.replay(getattr(run, "folder", run)).rounds} == {"same"}


def test_a_change_applies_from_the_next_round_and_each_replays_under_its_own(run, cli, tmp_path):
    assert step(run) == 1
    run.upload("waiting", {"w": run.weights["w"] + 1})

    said = cli("configure", run, "--learning-rate", "0.5", "--min-clients", "2")

    assert "From round 2" in said.out
    assert step(run) == 0.5
    assert replays(run)
    cli("report", run, "--out", tmp_path / "report.html")
    for text in (cli("status", run).out, cli("configure", run).out):
        assert "--learning-rate 1 -> 0.5" in text
    assert "--learning-rate 1 -&gt; 0.5" in (tmp_path / "report.html").read_text()
    assert [c["round"] for c in json.loads(cli("status", run, "--json").out)["changes"]] == [2]


def test_another_optimizer_keeps_the_weights_and_has_its_own_defaults(run):
    step(run)
    fedbeam.configure(run.folder, optimizer="adam")
    assert step(run) == pytest.approx(0.01 * 0.1 / (0.1 + 0.001), rel=1e-4)
    fedbeam.configure(run.folder, optimizer="sgd", momentum=0.5)
    first = step(run)
    fedbeam.configure(run.folder, momentum=0.25)

    assert (first, step(run)) == pytest.approx((1, 1.25))
    assert replays(run)


def test_a_new_client_config_sets_uploads_aside_and_frees_their_names(run, tmp_path):
    step(run)
    run.upload("a", {"w": floats(100)})

    result = fedbeam.configure(run.folder, client_config={"lr": 0.1})

    assert result.set_aside == 1
    assert json.loads(run.folder.read("clients/config.json"))["config"] == {"lr": 0.1, "epochs": 2}
    with pytest.raises(NotReadyError):
        run.round()
    assert step(run) == 1
    assert replays(run)
    fedbeam.expire(run.folder, 0, yes=True)
    assert not run.folder.list("private/imports")


def test_a_round_that_had_begun_keeps_its_config_and_the_change_follows_it(run):
    run.upload("a", {"w": floats(1)})
    begun = fedbeam.begin_round(run.folder)
    partials = [steps.fold_shard(shard) for shard in begun.shards]
    fedbeam.configure(run.folder, momentum=0.5, learning_rate=2, client_config={"lr": 3})

    steps.commit(begun, partials)
    run.open_round += 1

    assert run.weights["w"] == 1
    assert (step(run), step(run)) == (2, 3)
    assert [each.round for each in fedbeam.configure(run.folder).changes] == [2]
    assert replays(run)


def test_a_round_that_loses_its_uploads_to_a_change_commits_nothing(run):
    run.upload("a", {"w": floats(100)})
    begun = fedbeam.begin_round(run.folder)
    fedbeam.configure(run.folder, client_config={"lr": 3})

    with pytest.raises(NotReadyError, match="set the uploads of round 1 aside"):
        run_attempt(begun, Launcher(None), None)
    assert step(run) == 1


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_fault_at_any_storage_call_makes_a_change_whole_or_not_at_all(
    when, tmp_path, monkeypatch
):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    for at in itertools.count():
        run = ModelRun(f"faulty://{tmp_path}/{at}", {"w": floats(0)})
        run.upload("old", {"w": floats(1)})

        monkeypatch.setattr(FaultyFileSystem, "fault", fault := Fault(at, when, lasting=True))
        with contextlib.suppress(StorageError):
            fedbeam.configure(run.folder, momentum=0.5, learning_rate=2, client_config={"lr": 3})
        monkeypatch.setattr(FaultyFileSystem, "fault", Fault())

        config = steps.open_config(Run.open(run.folder), 1)
        assert (b'"lr":3' in run.folder.read("clients/config.json")) == bool(config.revision)
        run.upload("new", {"w": floats(3)})
        run.round()
        assert run.weights["w"] == (6 if config.revision else 2)
        run.folder.delete("")
        if not fault.struck:
            break
    assert at > 20


@pytest.mark.slow
def test_changes_that_race_with_a_simulation_leave_every_round_under_one_config(run):
    def train(weights, config):
        return weights, 1, {"lr": config["lr"]}

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        rounds = pool.submit(fedbeam.simulate, run.folder, train=train, population=2, rounds=25)
        for number in range(2, 14):
            while Run.open(run.folder).last_round() < number and not rounds.done():
                time.sleep(0.001)
            time.sleep(0.007 * number)  # So that changes strike at many points of a round.
            fedbeam.configure(run.folder, client_config={"lr": number}, momentum=number % 2 / 2)

    for result in rounds.result():
        assert result.metrics["lr"] == result.commit.config.settings.model.client_config["lr"]
    assert replays(run)


def test_a_change_that_was_cut_short_is_finished_by_the_next_round(run, monkeypatch):
    run.upload("a", {"w": floats(100)})

    def fail(*_):
        raise StorageError("Storage is down.")

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(changes, "renew", fail)
        fedbeam.configure(run.folder, client_config={"lr": 5})

    with pytest.raises(NotReadyError):
        run.round()
    assert b'"lr":5' in run.folder.read("clients/config.json")


@pytest.mark.parametrize("off", [False, 0, "off"])
def test_a_switch_is_turned_off_as_any_other_setting_is(off, run):
    fedbeam.configure(run.folder, unweighted=True, clip=1)

    settings = fedbeam.configure(run.folder, unweighted=off, clip=off).settings

    assert (settings["unweighted"], settings["clip"]) == (False, None)


def test_rival_changes_all_take_effect(run):
    wanted = {"learning_rate": 0.5, "min_clients": 3, "clip": 2.0, "shard_size": 7}
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: fedbeam.configure(run.folder, **{name: wanted[name]}), wanted))

    result = fedbeam.configure(run.folder)
    assert wanted.items() <= result.settings.items()
    assert len(result.changes) == 4


def test_a_running_watch_takes_up_a_change(tmp_path):
    run = ModelRun(tmp_path, {"w": floats(0)}, min_clients=2)
    run.upload("good", {"w": floats(1)})
    run.upload("bad", b"broken")

    def mend(_warning):
        fedbeam.configure(run.folder, min_clients=1, learning_rate=3)

    assert fedbeam.watch(run.folder, 2, rounds=1, on_warning=mend) == 1
    assert run.weights["w"] == 3


def test_a_fork_has_its_rounds_settings_and_changes_alone(run, tmp_path):
    step(run)
    fedbeam.configure(run.folder, optimizer="adam", client_config={"lr": 9})
    step(run)
    for round in (1, 2):
        fedbeam.fork(run.folder, tmp_path / f"fork-{round}", round)

    early = fedbeam.configure(tmp_path / "fork-1", min_clients=5).settings
    late = fedbeam.configure(tmp_path / "fork-2").settings

    assert (early["optimizer"], early["client_config"]["lr"], early["min_clients"]) == ("sgd", 1, 5)
    assert (late["optimizer"], late["min_clients"]) == ("adam", 1)
    assert Run.open(tmp_path / "fork-2").client_config().config["lr"] == 9


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"learning_rat": 1}, "nearest is learning_rate"),
        ({"learning_rate": -1}, "above 0"),
        ({"min_clients": False}, "at least 1"),
        ({"optimizer": False}, "no optimizer"),
        ({"tied": True}, "list of tensors"),
        ({"beta1": 0.5}, "optimizer sgd"),
        ({"set": {"w": 1}}, "trains a model"),
        ({"max_epsilon": 3}, "no noise"),
        ({"noise_multiplier": 1, "clip": 1, "aggregate": "median"}, "calibrated for a sum"),
    ],
)
def test_a_wrong_change_changes_nothing(given, words, run, tmp_path):
    before = snapshot(tmp_path)

    with pytest.raises(UsageError, match=words):
        fedbeam.configure(run.folder, **given)

    assert not fedbeam.configure(run.folder, learning_rate=1).changed
    assert snapshot(tmp_path) == before


def test_a_change_of_noise_or_budget_never_lowers_what_was_spent(tmp_path):
    run = NoisyRun(tmp_path, max_epsilon=2.5)
    run.idle_round()
    spent = total(run).epsilon
    assert total(run).rounds_left == 0

    raised = fedbeam.configure(run.folder, max_epsilon=4, planned_rounds=2, max_participations=9)
    assert (raised.privacy.epsilon, raised.privacy.rounds_left) == (spent, 2)
    run.idle_round()

    together = (2**-2 + raised.settings["noise_multiplier"] ** -2) ** -0.5
    assert total(run).epsilon == pytest.approx(exact_epsilon(together, 1), rel=1e-4)
    fedbeam.configure(run.folder, max_epsilon=1)
    with pytest.raises(fedbeam.BudgetError):
        run.idle_round()


def test_turning_noise_off_needs_a_yes_and_ends_the_guarantee_for_good(tmp_path, cli):
    run = NoisyRun(tmp_path, max_epsilon=9)

    refused = cli("configure", run, "--noise-multiplier", "off")
    assert (refused.status, "--yes" in refused.err) == (2, True)
    assert cli("configure", run, "--noise-multiplier", "0", "--yes").status == 0
    run.idle_round()

    assert total(run) is None
    assert fedbeam.configure(run.folder, noise_multiplier=5).privacy.epsilon is None
    with pytest.raises(UsageError, match="rounds with no noise"):
        fedbeam.configure(run.folder, max_epsilon=9)


def test_uploads_count_after_a_value_that_only_the_server_sees_and_not_after_another(tmp_path, cli):
    run = MOMENTUM.train(tmp_path, 1)
    MOMENTUM.upload(run, 2)
    assert cli("configure", run, "--set", f"{SERVER_RATE}=0").status == 0
    assert fedbeam.run_round(run).commit.moved == 0

    MOMENTUM.upload(run, 3)
    result = fedbeam.configure(run, set={CLIENT_RATE: np.float32(0.625)})

    assert result.set_aside == len(list(MOMENTUM.updates(3).iterdir()))
    sent = read_tensors(run / "clients/000003/client_init.ckpt")
    assert any(value.shape == () and value == 0.625 for value in sent.values())
    with pytest.raises(NotReadyError):
        fedbeam.run_round(run)
    assert replays(run)
    with pytest.raises(UsageError, match=f"nearest are .*{SERVER_RATE}"):
        fedbeam.configure(run, set={"learning-rate": 1})
    for value in ("fast", [1, 2], float("nan")):
        with pytest.raises(UsageError, match="it is float32"):
            fedbeam.configure(run, set={SERVER_RATE: value})


def test_a_plan_is_replaced_if_the_state_fits_it(tmp_path):
    run, other = MOMENTUM.train(tmp_path, 1), Case("fedavg_momentum-v1")
    MOMENTUM.upload(run, 2)
    with pytest.raises(CheckpointError, match=r"does not fit .* is missing; .* is missing"):
        fedbeam.configure(run, plan=Case("fedavg_adam-v1").folder / "plan.pb")

    assert fedbeam.configure(run, plan=other.folder / "plan.pb").set_aside
    for path in other.updates(2).iterdir():
        (run / "uploads/000002" / path.name).write_bytes(path.read_bytes())
    fedbeam.run_round(run)

    other.train(tmp_path / "other", 2)
    other.assert_close(*(read_tensors(savepoint_path(r, 2)) for r in (run, tmp_path / "other")))
    assert (run / "clients/plan.pb").read_bytes() == (run / "other/clients/plan.pb").read_bytes()
    assert replays(run)
