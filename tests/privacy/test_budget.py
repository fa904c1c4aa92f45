"""The total that commits keep, and the budget that stops a run."""

import concurrent.futures
import contextlib
import itertools
import shutil
import threading
import time
import types

import apache_beam as beam
import pytest

import fedbeam
from fedbeam.errors import FedbeamError
from fedbeam.pipelines import evaluation_loop
from fedbeam.runs.run import Run
from fedbeam.storage import open_folder
from fedbeam.transforms.round import RunRound
from tests.support.faults import Fault, FaultyFileSystem
from tests.support.model_runs import ModelRun, floats
from tests.support.privacy import NoisyRun, exact_epsilon, total


def budget_for(rounds):
    return exact_epsilon(2, rounds + 0.5)


def rounds_worth(rounds):
    return pytest.approx(exact_epsilon(2, rounds), rel=1e-4)


def test_a_round_that_would_pass_the_budget_does_not_run(tmp_path, cli):
    run = NoisyRun(tmp_path, noise_multiplier=None, max_epsilon=3, planned_rounds=2)
    lefts = [total(run).rounds_left]
    for _ in range(2):
        run.idle_round()
        lefts.append(total(run).rounds_left)
    fedbeam.expire(run.folder, 0, 1, yes=True)

    assert lefts == [2, 1, 0]
    assert 2.99 < total(run).epsilon <= 3
    with pytest.raises(fedbeam.BudgetError, match="budget of 3"):
        run.idle_round()
    assert cli("round", run).status == cli("watch", run, "--goal", 9).status == 4
    assert cli("serve", run, "--goal", 9, "--port", 0).status == 4
    assert cli("round", run, "--round", 2).status == 0


def test_simulate_stops_before_it_trains_a_round_that_cannot_run(tmp_path):
    run = NoisyRun(tmp_path, max_epsilon=budget_for(2))

    with pytest.raises(fedbeam.BudgetError):
        fedbeam.simulate(run.folder, train=lambda w, _: (w, 1, {}), population=2, rounds=5)

    assert run.folder.children("uploads") == {"000001", "000002"}


def test_rival_drivers_spend_the_last_round_once(tmp_path):
    run = NoisyRun(tmp_path, max_epsilon=budget_for(1), max_participations=5)
    run.upload("a", run.weights)
    slow = fedbeam.begin_round(run.folder)

    def drive(_):
        try:
            return fedbeam.run_round(run.folder).commit.attempt
        except fedbeam.BudgetError:
            return None

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        winners = set(pool.map(drive, range(3))) - {None}
    with beam.Pipeline(runner="FnApiRunner") as pipeline:
        pipeline | RunRound(slow)

    assert winners == {Run.open(run.folder).head().attempt}
    assert total(run).epsilon == rounds_worth(1)


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_fault_at_any_storage_call_neither_spends_twice_nor_releases_unspent(
    when, tmp_path, monkeypatch
):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    for at in itertools.count():
        folder = open_folder(f"faulty://{tmp_path}/{at}")
        run = NoisyRun(folder, max_participations=1)
        run.upload("a", run.weights)

        monkeypatch.setattr(FaultyFileSystem, "fault", fault := Fault(at, when, lasting=True))
        with contextlib.suppress(FedbeamError):
            fedbeam.run_round(folder, 1)
        monkeypatch.setattr(FaultyFileSystem, "fault", Fault())

        if any(path.startswith(("rounds/000001", "clients/000002")) for path in folder.list()):
            assert total(run).epsilon == rounds_worth(1)
        spent = fedbeam.run_round(folder, 1).commit.spent
        assert [count for _, count in spent.ledger.events] == [1]
        assert folder.read(spent.participations.path)[-4:] == b"\1\0\0\0"
        folder.delete("")
        if not fault.struck:
            break
    assert at > 20


@pytest.mark.parametrize("lost", [False, True])
def test_a_fork_starts_from_all_that_its_parent_has_released(lost, tmp_path):
    run = NoisyRun(tmp_path / "run", max_epsilon=budget_for(4))
    for _ in range(3):
        run.idle_round()
    if lost:
        (tmp_path / "run/rounds/000003/commit.json").write_text("damaged")

    fedbeam.fork(run.folder, tmp_path / "fork", 2)
    shutil.rmtree(tmp_path / "run")
    fedbeam.fork(tmp_path / "fork", tmp_path / "grandchild", 2)

    for name in ("fork", "grandchild"):
        assert total(tmp_path / name).epsilon == rounds_worth(3)
        assert total(tmp_path / name).rounds_left == 1


def test_the_last_rounds_are_evaluated_when_the_budget_ends_a_watch(tmp_path, monkeypatch):
    run = ModelRun(tmp_path, {"w": floats(0)}, clip=1, max_epsilon=3, planned_rounds=3)
    is_ending, evaluated = threading.Event(), []

    class Pool(concurrent.futures.ThreadPoolExecutor):
        """Holds the evaluations back until the watch ends."""

        def __init__(self, workers, name):
            super().__init__(workers, name, initializer=is_ending.wait)

        def shutdown(self, cancel_futures=False):
            super().shutdown(wait=False, cancel_futures=cancel_futures)
            is_ending.set()
            super().shutdown()

    def upload(result=None):
        run.open_round = result.round + 1 if result else 1
        run.upload("a", {"w": floats(1)})

    held = types.SimpleNamespace(futures=types.SimpleNamespace(ThreadPoolExecutor=Pool))
    monkeypatch.setattr(evaluation_loop, "concurrent", held)
    upload()
    with pytest.raises(fedbeam.BudgetError):
        fedbeam.watch(
            run.folder,
            1,
            on_round=upload,
            evaluate=lambda weights: {"w": weights["w"][0]},
            on_evaluation=evaluated.append,
        )

    assert [each.round for each in evaluated] == [1, 2, 3]


def test_planned_rounds_that_cannot_be_had_get_a_remedy_that_works(tmp_path):
    plain = ModelRun(tmp_path / "plain", {"w": floats(0)})
    noisy = ModelRun(tmp_path / "noisy", {"w": floats(0)}, clip=1, noise_multiplier=1)
    for run, remedy in ((plain, "Start a new run"), (noisy, "Give a higher budget")):
        run.upload("a", {"w": floats(1)})
        run.round()
        with pytest.raises(FedbeamError, match=remedy):
            fedbeam.configure(run.folder, clip=1, max_epsilon=1, planned_rounds=3)

    higher = fedbeam.configure(noisy.folder, max_epsilon=9, planned_rounds=3)

    assert higher.privacy.rounds_left == 3
