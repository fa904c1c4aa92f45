"""Trains a model of handwritten digits on 50 simulated clients in two ways, and replays both.

The first way is the plain function in digits_numpy.py. The second is the plan in digits_plan/,
which is the Keras model in digits.py, compiled. `make digits-plan` rebuilds it.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import fedbeam

ROUNDS, CLIENTS_IN_A_ROUND = 30, 20
PLAN = Path(__file__).with_name("digits_plan")


def with_a_function(run: Path) -> bool:
    print("With a plain Python function:", flush=True)
    import digits_numpy as digits

    fedbeam.init_run(run, model=digits.initial_weights(), min_clients=10, momentum=0.8)
    return train(run, digits.evaluate, "loss", train=digits.train, population=digits.CLIENTS)


def with_a_plan(run: Path, data: Path) -> bool:
    print("With a TensorFlow Federated plan:\nLoading TensorFlow ...", flush=True)
    import digits

    training, held_out = digits.split()
    counts = digits.write_clients(data, training)
    print(f"{len(counts)} clients hold {min(counts)} to {max(counts)} digits each.")

    def evaluate(weights: list) -> dict:
        return {"accuracy": digits.accuracy(weights, held_out)}

    fedbeam.init_run(run, plan=PLAN / "plan.pb", checkpoint=PLAN / "initial.ckpt", min_clients=10)
    return train(run, evaluate, "server/client_work/train/loss", data=data)


def train(run: Path, evaluate: Callable, loss: str, /, **clients) -> bool:
    """Simulates the rounds, replays them, and returns whether they came out the same."""
    results, accuracies = [], []

    def show(evaluation) -> None:
        accuracies.append(evaluation.metrics["accuracy"])
        row = f"{evaluation.round:5}  {results[-1].accepted:7}  {results[-1].metrics[loss]:13.3f}"
        print(f"{row}  {accuracies[-1]:17.1%}", flush=True)

    print("\nround  clients  training loss  held-out accuracy")
    fedbeam.simulate(
        run,
        clients=CLIENTS_IN_A_ROUND,
        rounds=ROUNDS,
        evaluate=evaluate,
        evaluate_every=5,
        on_round=results.append,
        on_evaluation=show,
        on_setback=print,
        **clients,
    )
    print(f"\nHeld-out accuracy: {accuracies[-1]:.1%}")

    replay = fedbeam.replay(run)
    verdict = "each gave the same bytes again" if replay.ok else "SOME DIFFER"
    print(f"Replayed {len(replay.rounds)} rounds from their uploads: {verdict}.\n")
    return replay.ok


def main(folder: Path) -> int:
    began = time.monotonic()
    same = [with_a_function(folder / "model-run"), with_a_plan(folder / "run", folder / "data")]
    print(f"Done in {time.monotonic() - began:.0f} s. Next, try:")
    print(*(f"  .venv/bin/fedbeam status {folder / run}" for run in ("model-run", "run")), sep="\n")
    return 0 if all(same) else 3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="for the data and the runs (default: a new one)")
    chosen = parser.parse_args().folder or tempfile.mkdtemp(prefix="fedbeam-demo-")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # As the fedbeam command does.
    warnings.simplefilter("ignore")  # The libraries' warnings are for their own developers.
    logging.getLogger().addHandler(logging.NullHandler())
    try:
        sys.exit(main(Path(chosen)))
    except fedbeam.FedbeamError as error:
        sys.exit(f"demo: {error}")
