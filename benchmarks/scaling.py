"""Fixed costs, and how time and memory grow."""

import contextlib
import pathlib
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np
import psutil

import fedbeam
from benchmarks.timing import REPEATS, Row, best, command, duration, peak_memory, seconds, speedup
from benchmarks.workloads import Workload
from tests.support.commands import FEDBEAM


def growth(scratch: pathlib.Path) -> Iterator[Row]:
    """Ten times the clients, and ten times the tensors."""
    small = Workload("small", "v2")
    files = small.write_uploads(scratch / "many", 100_000)
    times = {count: small.time_round(files[:count], 2) for count in (10, 1000, 10_000, 100_000)}
    yield Row(
        "A warm round of 10 K parameters",
        "; ".join(f"{n:,} clients {duration(t)}" for n, t in times.items()),
    )
    yield _tenfold("clients (10,000 to 100,000)", times[10_000], times[100_000])
    yield _memory("100,000 updates of 10 K", small, scratch / "many-run", files)
    shutil.rmtree(scratch / "many")
    for phase in ("v1", "v2"):
        pair = [Workload(model, phase) for model in ("shallow", "deep")]
        times = [w.time_round(w.write_uploads(scratch / f"{w.model}-{phase}", 200)) for w in pair]
        yield _tenfold(f"tensors (50 to 500), {phase.upper()}", *times)
    files = Workload("large").write_uploads(scratch / "large", 50)
    for phase in ("v1", "v2"):
        label = f"50 updates of 25 M, {phase.upper()}"
        yield _memory(label, Workload("large", phase), scratch / f"large-{phase}", files)


def history(scratch: pathlib.Path) -> Iterator[Row]:
    """A long run under `watch`, its replay, and the quick commands."""
    small = Workload("small", "v2")
    files = small.write_uploads(scratch / "uploads", 10)
    run, ends = small.start(scratch / "run", files, 1000), []
    fedbeam.watch(run, 10, rounds=1000, on_round=lambda _: ends.append(time.perf_counter()))
    early, late = (statistics.median(np.diff(part)) for part in (ends[50:100], ends[950:]))
    yield Row("A round of 10 small updates under `watch`", duration(early), "0.3 s", early < 0.3)
    figure = f"{late / early:.2f} times round 100's"
    yield Row("Round 1,000 of that run", figure, "no slower", late < 1.1 * early)
    replayed = best(lambda: fedbeam.replay(run, "2-101"))
    yield speedup("Replay of 100 small rounds", replayed, ends[100] - ends[0], "one by one", 5)
    yield _tenfold("rounds replayed (100 to 1,000)", replayed, seconds(lambda: fedbeam.replay(run)))
    (upload,) = Workload("medium").write_uploads(scratch / "one", 1)
    for words in (["--help"], ["status", run], ["inspect", upload]):
        taken = best(lambda words=words: command(FEDBEAM, *words))
        yield Row(f"`fedbeam {words[0]}`", duration(taken), "0.5 s", taken < 0.5)


def huge(scratch: pathlib.Path) -> Iterator[Row]:
    """FedAvg on a model of 2.2 GB, in 44 tensors."""
    for phase in ("v1", "v2"):
        workload = Workload("huge", phase)
        files = workload.write_uploads(scratch / "uploads", 2)
        model = sum(tensor.nbytes for tensor in workload.update.values())
        run = workload.start(scratch / phase, files, rounds=2)
        del workload
        script = "import sys, fedbeam; fedbeam.run_round(sys.argv[1])"
        ways = {
            "`fedbeam round`": [FEDBEAM, "round"],
            "`run_round`": [sys.executable, "-c", script],
        }
        for way, words in ways.items():
            peak = _peak_with_children(*words, run)
            figure = f"{peak / 1e6:,.0f} MB, {peak / model:.1f} times the model"
            label = f"Peak memory of {way}, 2 updates of 550 M (2.2 GB), {phase.upper()}"
            yield Row(label, figure, "4 times", peak <= 4 * model)
        shutil.rmtree(run)
        shutil.rmtree(scratch / "uploads")


def _peak_with_children(*words: object) -> int:
    """Returns the most memory that a command and its children hold together, by sampling."""
    peak, process = 0, psutil.Popen(list(map(str, words)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            # Until it starts its own program, a child shares its parent's memory.
            children = [c for c in process.children() if c.cmdline() != process.cmdline()]
            peak = max(peak, sum(each.memory_info().rss for each in [process, *children]))
        time.sleep(0.01)
    assert process.returncode == 0
    return peak


def many_tensors(scratch: pathlib.Path) -> Iterator[Row]:
    """A cold round of a V1 plan with 2,000 tensors. Compiling it takes minutes, the first time."""
    sys.setrecursionlimit(100_000)  # TFF recurses once for each tensor.
    workload = Workload("deepest", "v1")
    run = workload.start(scratch / "run", workload.write_uploads(scratch / "uploads", 10), REPEATS)
    taken = best(lambda: command(FEDBEAM, "round", run))
    yield Row("A cold round of a V1 plan with 2,000 tensors", duration(taken), "8 s", taken < 8)


def _tenfold(what: str, less: float, more: float) -> Row:
    figure = f"{more / less:.1f} times the time"
    return Row(f"Ten times the {what}", figure, "11 times", more <= 11 * less)


def _memory(label: str, workload: Workload, run: pathlib.Path, files: list[str]) -> Row:
    limit = 1e9 + 8 * sum(tensor.nbytes for tensor in workload.update.values())
    peak = peak_memory(workload.start(run, files))
    shutil.rmtree(run)
    return Row(
        f"Peak memory, {label}", f"{peak / 1e6:,.0f} MB", f"{limit / 1e6:,.0f} MB", peak < limit
    )
