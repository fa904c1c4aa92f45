"""Times `status`, `inspect` and `report` as whole commands, on a long run and on a wide one.

Run it from the root of a checkout: `python -m benchmarks.reporting`. Round 1 of each run is real.
The later ones are records alone, as these commands read nothing else.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import fedbeam
from fedbeam.storage import open_folder
from tests.reporting.histories import extend, falling_loss
from tests.support.commands import fedbeam_command
from tests.support.corpus import Case, snapshot
from tests.support.faults import FaultyFileSystem


def ten_metrics(round: int) -> dict[str, float]:
    (loss,) = falling_loss(round).values()
    return {f"server/metric_{n}": loss * (n + 1) for n in range(10)}


def build(folder: Path, rounds: int, uploads: int) -> Path:
    run = Case("fedavg_momentum-v2").train(folder, rounds=1)
    return extend(run, rounds, ten_metrics, [f"client-{n}" for n in range(uploads)])


def show_time(label: str, *command: object, repeats: int) -> None:
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        done = fedbeam_command(*command)
        seconds.append(time.perf_counter() - began)
        if done.status:
            raise SystemExit(done.err)
    print(f"{label}: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")


def count_requests(run: Path) -> int:
    open_folder(url := "faulty://benchmark").write_all(snapshot(run))
    before = FaultyFileSystem.fault.calls
    fedbeam.status(url)
    return FaultyFileSystem.fault.calls - before


def main(folder: Path, settings: argparse.Namespace) -> None:
    long, repeats = build(folder / "long", settings.rounds, uploads=10), settings.repeats
    size = f"{settings.rounds:,} rounds"
    show_time(f"status, {size}", "status", long, repeats=repeats)
    print(f"status, {size}: {count_requests(long)} requests to object storage")
    show_time(f"status --csv, {size}", "status", long, "--csv", repeats=repeats)
    show_time(f"report, {size}", "report", long, "--out", folder / "r.html", repeats=repeats)
    upload, plan = long / "uploads" / "000001" / "client-0.ckpt", long / "plan.pb"
    show_time("inspect --plan", "inspect", upload, "--plan", plan, repeats=repeats)
    wide = build(folder / "wide", rounds=4, uploads=settings.uploads)
    show_time(f"status, rounds of {settings.uploads:,} uploads", "status", wide, repeats=repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5000, help="of the long run")
    parser.add_argument("--uploads", type=int, default=100_000, help="in a round of the wide run")
    parser.add_argument("--repeats", type=int, default=3)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(prefix="fedbeam-") as scratch:
        main(Path(scratch), parser.parse_args())
