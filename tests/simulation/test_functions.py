"""`simulate` and `evaluate` with a user's own functions."""

import functools
import linecache
import logging
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

import fedbeam
from fedbeam.errors import RoundError, UsageError
from fedbeam.formats import safetensors
from fedbeam.pipelines.runners.launcher import cores
from tests.support.cloud import wait_until

ALONE = ["--direct_num_workers=1"]


@pytest.fixture
def run(tmp_path):
    model = {"w": np.zeros(3, "f4"), "steps": np.array(7)}
    fedbeam.init_run(tmp_path / "run", model=model, min_clients=2, client_config={"step": 2})
    return tmp_path / "run"


def add_own_number(weights, config):
    weights["w"] += config["step"] * int(config["client"])
    return weights, 1, {"seed": config["seed"], "round": config["round"]}


def seeds(run, round):
    uploads = (run / "uploads" / f"{round:06d}").iterdir()
    return {path.stem: safetensors.decode(path.read_bytes()).metadata["seed"] for path in uploads}


@pytest.mark.slow
def test_the_seed_alone_decides_the_clients_and_their_seeds(tmp_path):
    def drawn(name, seed, workers=1):
        model, run = {"w": np.zeros(1)}, tmp_path / name
        fedbeam.init_run(run, model=model, min_clients=2, client_config={"step": 1})
        how = {"train": add_own_number, "population": 50, "seed": seed}
        fedbeam.simulate(run, None, 4, 2, [f"--direct_num_workers={workers}"], **how)
        return [seeds(run, 1), seeds(run, 2)]

    first = drawn("a", 5)

    assert drawn("b", 5, workers=2) == first != drawn("c", 6)
    assert len({seed for round in first for seed in round.values()}) == 8
    assert first[0].keys() != first[1].keys()


@pytest.mark.skipif(cores() < 2, reason="needs two cores")
def test_clients_train_at_the_same_time_in_processes_of_their_own(run, tmp_path, caplog):
    (met := tmp_path / "met").mkdir()

    def meet(weights, config):
        (met / str(os.getpid())).touch()
        wait_until(lambda: len(os.listdir(met)) > 1)
        return weights, 1, {}

    with caplog.at_level(logging.WARNING):
        (result,) = fedbeam.simulate(run, train=meet, clients=2)

    assert (result.accepted, caplog.messages) == (2, [])
    assert str(os.getpid()) not in os.listdir(met)


def test_a_client_that_fails_in_any_way_is_reported_and_left_out(run):
    def train(weights, config):
        wrong = {
            "raises": lambda: 1 / 0,
            "exits": sys.exit,
            "dies": lambda: os._exit(9),
            "forgets": lambda: weights,
            "reshapes": lambda: ({"w": np.ones(4)}, 1, {}),
        }
        return wrong.get(config["client"], lambda: ({"w": weights["w"] + 1}, 1, {}))()

    names, notes = ["dies", "é 1", "raises", "exits", "forgets", "reshapes", "b"], []

    results = fedbeam.simulate(
        run, train=train, population=names, rounds=2, on_setback=notes.append
    )

    assert [result.accepted for result in results] == [2, 2]
    assert fedbeam.load_weights(run)["w"].tolist() == [2, 2, 2]
    dies, exits, forgets, raises, reshapes = notes[:5]
    assert "status 9" in dies and "SystemExit" in exits and "shape (4,)" in reshapes
    assert "Return the weights, the number of examples" in forgets
    assert "Traceback" in raises and "1 / 0" in raises and "fedbeam/clients" not in raises


def test_a_mended_function_is_not_held_back_by_the_uploads_of_the_broken_one(run):
    def train(step, weights, config):
        return {"w": weights["w"] + step}, 1, {}

    with pytest.raises(RoundError, match=r"NaN.* Mend that or raise --clients, and simulate again"):
        fedbeam.simulate(run, train=functools.partial(train, np.nan), clients=3, options=ALONE)
    fedbeam.simulate(run, train=functools.partial(train, 1), clients=3, options=ALONE)

    assert fedbeam.load_weights(run)["w"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": "my.py:train", "clients": 2}, "Give a function"),
        ({"train": add_own_number}, "--population or --clients"),
        ({"train": add_own_number, "population": ["a", "a"]}, "'a' twice"),
        ({"train": add_own_number, "population": ["a", "../b"]}, "cannot be a client's name"),
        ({"train": add_own_number, "population": 2, "clients": 3}, "Lower --clients"),
        ({"train": functools.partial(max, threading.Lock()), "clients": 2}, "cannot be sent"),
    ],
)
def test_a_mistake_is_named_before_any_client_trains(run, arguments, message):
    with pytest.raises(UsageError, match=message):
        fedbeam.simulate(run, **arguments)

    assert not (run / "uploads" / "000001").exists()


def test_a_traceback_quotes_a_notebooks_cell(run, monkeypatch):
    cell, names = "def train(weights, config):\n    return config['missing']\n", {}
    monkeypatch.setitem(linecache.cache, "<cell 3>", (0, None, cell.splitlines(True), "<cell 3>"))
    exec(compile(cell, "<cell 3>", "exec"), names)
    notes = []

    with pytest.raises(RoundError, match="2 of its clients failed"):
        fedbeam.simulate(run, None, 2, 1, ALONE, train=names["train"], on_setback=notes.append)

    assert "\"<cell 3>\", line 2, in train\n    return config['missing']" in notes[0]
    assert notes[1] == "Round 1: client 1 failed: KeyError: 'missing'"


def test_a_notebooks_functions_run_with_no_tensorflow_and_leave_its_process_alone(run):
    cells = """
        import functools, logging, os, sys
        import fedbeam

        class Scale:
            factor = 3

        @functools.cache
        def times(count):
            return Scale.factor + times(count - 1) if count else 0

        def step(array):
            assert "tensorflow" not in sys.modules and "apache_beam" not in sys.modules
            return array + times(1)

        run, before = sys.argv[1], dict(os.environ)
        fedbeam.simulate(run, train=lambda w, c: ({"w": step(w["w"])}, 1, {}), clients=3, rounds=2)
        found = fedbeam.evaluate(run, function=lambda w: {"w": w["w"][0]}, rounds="0-")
        print([(each.name, each.metrics["w"]) for each in found], fedbeam.replay(run).ok)
        print("tensorflow" in sys.modules, logging.root.handlers, before == dict(os.environ))
    """

    done = subprocess.run(
        [sys.executable, "-", run], input=textwrap.dedent(cells), capture_output=True, text=True
    )

    curve = [("evaluate", 0.0), ("evaluate", 3.0), ("evaluate", 6.0)]
    assert (done.stderr, done.stdout) == ("", f"{curve} True\nFalse [] True\n")


def test_the_commands_take_functions_from_a_file_with_neighbours(run, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder := tmp_path / "my code").mkdir()
    (folder / "its_neighbour.py").write_text("STEP = 4")
    (file := folder / "my-task.py").write_text(
        "import its_neighbour\n"
        "def train(w, config): return {'w': w['w'] + its_neighbour.STEP}, 5, {'loss': 0.5}\n"
        "def score(w): return {'accuracy': w['w'].mean() / 10}\n"
        "def broken(w): return w['nothing']\n"
        "def bare(w): return 0.9\n"
    )

    assert cli("simulate", run, "--train", f"{file}:train", "--population", "a,b", "c").status == 0

    assert "0.4" in cli("evaluate", run, "--function", f"{file}:score").out
    assert "my-task.py, line 4: KeyError" in cli("evaluate", run, f"--function={file}:broken").err
    assert "Return a dict" in cli("evaluate", run, "--function", f"{file}:bare").err


def test_no_client_is_sampled_past_its_participations(tmp_path):
    private = {"clip": 1, "noise_multiplier": 1, "max_participations": 1}
    fedbeam.init_run(tmp_path, model={"w": np.zeros(1)}, min_clients=2, **private)
    how, results = {"train": lambda weights, _: (weights, 1), "population": 11, "clients": 4}, []

    with pytest.raises(RoundError, match=r"only 0 of the 11 .*--max-participations"):
        fedbeam.simulate(tmp_path, rounds=4, options=ALONE, on_round=results.append, **how)

    assert [(each.accepted, each.rejected) for each in results] == [(4, {}), (4, {}), (3, {})]
