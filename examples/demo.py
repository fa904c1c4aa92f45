"""Trains Keras FedAvg on 50 simulated clients, and replays the history.

The plan in digits_plan/ is digits.py, compiled. `make digits-plan` rebuilds it.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import fedbeam

ROUNDS, CLIENTS_IN_A_ROUND = 30, 20
PLAN = Path(__file__).with_name("digits_plan")


def main(folder: Path) -> int:
    began = time.monotonic()
    print("Loading TensorFlow ...", flush=True)
    import digits

    run, data = folder / "run", folder / "data"
    training, held_out = digits.split()
    counts = digits.write_clients(data, training)
    print(f"{len(counts)} clients hold {min(counts)} to {max(counts)} digits each.")

    fedbeam.init_run(run, plan=PLAN / "plan.pb", checkpoint=PLAN / "initial.ckpt", min_clients=10)

    def held_out_accuracy(result) -> float:
        return digits.accuracy(fedbeam.load_weights(run, result.round), held_out)

    def show(result) -> None:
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
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # As the fedbeam command does.
    warnings.simplefilter("ignore")  # The libraries' warnings are for their own developers.
    logging.getLogger().addHandler(logging.NullHandler())
    try:
        sys.exit(main(Path(chosen)))
    except fedbeam.FedbeamError as error:
        sys.exit(f"demo: {error}")
