"""Evaluation while `simulate`, `watch` or `serve` trains."""

import json
import threading

import numpy as np
import pytest

import fedbeam
from fedbeam.errors import FedbeamError
from fedbeam.formats import safetensors
from fedbeam.runs.run import Run
from tests.simulation.records import write_clients
from tests.support.corpus import Case

EVALUATION = Case("fed_eval-v1").folder


@pytest.fixture
def run(tmp_path):
    """A run whose one weight will be each round's number, for five rounds."""
    fedbeam.init_run(run := tmp_path / "run", model={"w": np.zeros(1)}, min_clients=1)
    for round in range(1, 6):
        upload = safetensors.encode({"w": np.full(1, float(round))}, {"num_examples": "1"})
        Run.open(run).uploads(round).write("0.safetensors", upload)
    return run


def score(weights):
    if weights["w"][0] == 2:
        raise ValueError("unlucky")
    return {"w": weights["w"][0]}


def curve(run):
    return {each.round: each.metrics["w"] for each in fedbeam.status(run).evaluations}


@pytest.mark.parametrize("verb", ["watch", "serve", "simulate"])
def test_every_nth_round_is_evaluated_and_a_failure_stops_nothing(run, verb):
    notes, seen = [], []
    how = {"rounds": 5, "evaluate": score, "evaluate_every": 2, "on_evaluation": seen.append}

    if verb == "watch":
        fedbeam.watch(run, 1, on_warning=notes.append, **how)
    elif verb == "serve":
        fedbeam.serve(run, goal=1, port=0, on_warning=notes.append, **how)
    else:
        fedbeam.simulate(run, train=max, clients=1, on_setback=notes.append, **how)

    assert (fedbeam.status(run).round, curve(run)) == (5, {4: 4})
    assert [each.round for each in seen] == [4]
    (note,) = notes
    assert note.startswith("Round 2 has no evaluation") and "ValueError: unlucky" in note


def test_rounds_do_not_wait_for_a_slow_evaluation_and_a_stop_keeps_the_newest(run):
    stop, began = threading.Event(), threading.Event()

    def slow(weights):
        began.set()
        assert stop.wait(120)
        return {"w": weights["w"][0]}

    def on_round(result):
        assert result.round == 1 or began.wait(120)
        if result.round == 5:
            stop.set()

    assert fedbeam.watch(run, 1, evaluate=slow, on_round=on_round, stop=stop) == 5

    assert {1: 1, 5: 5}.items() <= curve(run).items() and not {2, 3} & curve(run).keys()


def test_an_error_of_the_callback_reaches_the_caller(run):
    with pytest.raises(ZeroDivisionError):
        fedbeam.watch(run, 1, rounds=1, evaluate=score, on_evaluation=lambda _: 1 / 0)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"evaluate_every": 2}, "give --evaluate with a function"),
        ({"evaluate_plan": "plan.pb"}, "with --evaluate-data"),
        ({"evaluate": "my.py:score"}, "Give a function"),
        ({"evaluate": score, "evaluate_every": 0}, "Give 1 or more"),
        ({"evaluate_plan": EVALUATION / "plan.pb", "evaluate_data": "."}, "does not fit"),
    ],
)
def test_a_mistake_shows_before_any_round(run, how, message):
    with pytest.raises(FedbeamError, match=message):
        fedbeam.watch(run, 1, rounds=1, **how)

    assert fedbeam.status(run).round == 0


def test_a_plan_gives_in_the_loop_what_it_gives_afterwards(tmp_path, cli):
    run = (case := Case("fedavg_momentum-v2")).init(tmp_path / "run")
    for round in (1, 2):
        case.upload(run, round)
    clients = json.loads((EVALUATION / "round-1" / "examples.json").read_text())
    plan, data = EVALUATION / "plan.pb", write_clients(tmp_path / "held-out", clients)
    watch = ("watch", run, "--goal", 3, "--rounds", 2, "--evaluate-plan", plan, "--evaluate-data")

    assert "has no .tfrecord files" in cli(*watch, tmp_path / "mistyped").err
    done = cli(*watch, data)

    assert (done.status, "Round 2 evaluated, as held-out" in done.out) == (0, True)
    during = [each.metrics for each in fedbeam.status(run).evaluations]
    assert during == [each.metrics for each in fedbeam.evaluate(run, plan, data, "1-2")]
