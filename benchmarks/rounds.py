"""Rounds beside the peers."""

import json
import pathlib
import shutil
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.chart import draw_chart
from benchmarks.graph_loop import graph_loop
from benchmarks.timing import (
    PEERS_PYTHON,
    REPEATS,
    Row,
    best,
    best_threads,
    command,
    peak_memory,
    seconds,
    speedup,
)
from benchmarks.workloads import Workload
from tests.support.commands import FEDBEAM

PEERS = {
    "FLARE": (PEERS_PYTHON, "flare"),
    "Flower": (PEERS_PYTHON, "flower"),
    "bare loop": (sys.executable, "bare"),
    "with CRC and norm": (sys.executable, "checked"),
}
# Each model with its label, two counts of updates, and how many times as fast we aim to be.
MODELS = {
    "small": ("10 K parameters, 6 tensors", (2000, 20_000), {"FLARE": 1, "Flower": 4}),
    "medium": ("1 M, 20 tensors", (250, 2500), {"FLARE": 2, "Flower": 5, "graph loop": 8}),
    "deep": ("1 M, 500 tensors", (170, 1200), {}),
    "lopsided": ("2.9 M, 6 tensors", (170, 1200), {}),
    "large": ("25 M, 20 tensors", (42, 640), {}),
}


def updates(scratch: pathlib.Path) -> Iterator[Row]:
    """The time for each added update: the slope between a smaller and a larger round."""
    table = {}
    for model, (label, counts, targets) in MODELS.items():
        workload, folder = Workload(model), scratch / model
        files = workload.repeat_uploads(folder / "uploads", counts[1])
        loop = graph_loop(workload.plan)
        # These two are slow, Flower holds every update in memory, and neither has shards to grow.
        fewer = [count // (20 if model == "large" else 5) for count in counts]
        each = {
            "fedbeam V1": _slope(counts, [workload.time_round(files[:n]) for n in counts]),
            "fedbeam V2": _slope(
                counts, [Workload(model, "v2").time_round(files[:n]) for n in counts]
            ),
            "graph loop": _slope(fewer, [best_threads(loop, files[:n])[0] for n in fewer]),
        }
        shutil.rmtree(folder / "uploads")
        np.savez(folder / "update.npz", **workload.weights)
        for name, (python, peer) in PEERS.items():
            own = fewer if name == "Flower" else counts
            times = command(python, "-m", "benchmarks.peers", peer, folder, *own)
            each[name] = _slope(own, json.loads(times))
        print(label, each, file=sys.stderr)
        table[label] = each
        ours = max(each["fedbeam V1"], each["fedbeam V2"])
        for peer in targets or ["FLARE"]:
            yield speedup(f"Each added update, {label}", ours, each[peer], peer, targets.get(peer))
    names = list(table[label])
    print(f"| Milliseconds for each update | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for label, each in table.items():
        print(f"| {label} | {' | '.join(f'{time * 1000:.3g}' for time in each.values())} |")
    print()
    draw_chart(table, pathlib.Path(__file__).parents[1] / "docs" / "speed.svg")


def whole(scratch: pathlib.Path) -> Iterator[Row]:
    """Whole rounds of 2,500 updates of 1 M parameters, warm and cold, and their memory."""
    baseline = Workload("medium")
    files = baseline.write_uploads(scratch / "uploads", 2500)
    loop, threads = best_threads(graph_loop(baseline.plan), files)
    (plan := scratch / "plan.pb").write_bytes(baseline.plan)
    script = [sys.executable, "-m", "benchmarks.graph_loop", plan, scratch / "uploads", threads]
    cold_loop = best(lambda: command(*script))
    for phase in ("v1", "v2"):
        workload, label = Workload("medium", phase), f"2,500 updates of 1 M, {phase.upper()}"
        yield speedup(
            f"Warm `run_round`, {label}", workload.time_round(files), loop, "graph loop", 5.5
        )
        run = workload.start(scratch / phase, files, REPEATS + 1)
        cold = min(seconds(lambda run=run: command(FEDBEAM, "round", run)) for _ in range(REPEATS))
        yield speedup(f"`fedbeam round`, {label}", cold, cold_loop, "graph loop script", 2)
        most, fewer = (
            peak_memory(run),
            peak_memory(workload.start(scratch / f"few-{phase}", files[:250])),
        )
        figure = f"{most / 1e6:.0f} MB; {fewer / 1e6:.0f} MB with 250 updates"
        yield Row(
            f"Peak memory, {label}", figure, "1,032 MB", most < 1.032e9 and most < 1.15 * fewer
        )


def paths(scratch: pathlib.Path) -> Iterator[Row]:
    """Gzipped uploads, and plans on the graph path."""
    for model, label, count in [("small", "10 K", 10_000), ("medium", "1 M", 400)]:
        for gzipped in (True, False):
            workload = Workload(model, graph_path=not gzipped)
            files = workload.write_uploads(folder := scratch / "uploads", count, gzipped)
            loop, _ = best_threads(graph_loop(workload.plan, gzipped), files)
            measure = f"{'Gzipped' if gzipped else 'Graph path'}, {count:,} updates of {label}"
            yield speedup(
                measure, workload.time_round(files), loop, "graph loop", 2 if gzipped else 1
            )
            shutil.rmtree(folder)


def _slope(counts: Sequence[int], times: Sequence[float]) -> float:
    return (times[1] - times[0]) / (counts[1] - counts[0])
