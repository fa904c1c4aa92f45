"""Compiles Keras FedAvg, trains it on 50 simulated clients, and replays the history."""

import argparse
import logging
import sys
import tempfile
import time
import warnings
from pathlib import Path

import fedbeam
from fedbeam import checkpoints
from fedbeam.runs.history import RoundResult

ROUNDS, CLIENTS_IN_A_ROUND = 30, 20
WEIGHTS = "server/global_model_weights/trainable"


def main(folder: Path) -> int:
    began = time.monotonic()
    print("Loading TensorFlow Federated ...", flush=True)
    import digits

    run, data = folder / "run", folder / "data"
    training, held_out = digits.split()
    counts = digits.write_clients(data, training)
    print(f"{len(counts)} clients hold {min(counts)} to {max(counts)} digits each.")

    compiled = fedbeam.compile_plan(digits.process, preprocess=digits.preprocess, out=folder)
    print(f"Compiled Keras FedAvg into a plan of {compiled.plan.ByteSize() // 1000} kB.")
    fedbeam.init_run(
        run, plan=folder / "plan.pb", checkpoint=folder / "initial.ckpt", min_clients=10
    )

    def held_out_accuracy(result: RoundResult) -> float:
        state = checkpoints.decode(Path(result.savepoint).read_bytes())
        count = sum(name.startswith(WEIGHTS) for name in state)
        return digits.accuracy([state[f"{WEIGHTS}/{index}"] for index in range(count)], held_out)

    def show(result: RoundResult) -> None:
        if result.round == 1 or result.round % 5 == 0:
            loss = result.metrics["server/client_work/train/loss"]
            row = f"{result.round:5}  {result.accepted:7}  {loss:13.3f}"
            print(f"{row}  {held_out_accuracy(result):17.1%}", flush=True)

    print("\nround  clients  training loss  held-out accuracy")
    results = fedbeam.simulate(run, data, CLIENTS_IN_A_ROUND, ROUNDS, on_round=show)
    print(f"\nHeld-out accuracy: {held_out_accuracy(results[-1]):.1%}")

    replay = fedbeam.replay(run)
    verdict = "each gave the same bytes again" if replay.ok else "SOME DIFFER"
    print(f"Replayed {len(replay.rounds)} rounds from their uploads: {verdict}.")
    print(f"Done in {time.monotonic() - began:.0f} s. Next, try: .venv/bin/fedbeam status {run}")
    return 0 if replay.ok else 3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="for the data and the run (default: a new one)")
    chosen = parser.parse_args().folder or tempfile.mkdtemp(prefix="fedbeam-demo-")
    warnings.simplefilter("ignore")  # The libraries' warnings are for their own developers.
    logging.getLogger().addHandler(logging.NullHandler())
    try:
        sys.exit(main(Path(chosen)))
    except fedbeam.FedbeamError as error:
        sys.exit(f"demo: {error}")
