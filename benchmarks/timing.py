"""Takes times, and holds the rows that are printed."""

import concurrent.futures
import dataclasses
import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

PEERS_PYTHON = pathlib.Path(sys.prefix).with_name(".venv-peers") / "bin" / "python"
REPEATS = 3
DISTINCT_BYTES = 1 << 30


@dataclasses.dataclass(frozen=True)
class Row:
    measure: str
    figure: str
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        verdict = {True: "met", False: "missed", None: ""}[self.met]
        return f"| {self.measure} | {self.figure} | {self.target} | {verdict} |"


def seconds(action: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    began = clock()
    action()
    return clock() - began


def best(action: Callable[[], object], repeats: int = REPEATS) -> float:
    return min(seconds(action) for _ in range(repeats))


def on_threads(add: Callable[[Sequence[str]], object], files: Sequence[str], threads: int) -> None:
    """Each thread adds up its own share of the files."""
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        list(pool.map(add, [files[first::threads] for first in range(threads)]))


def best_threads(add: Callable[[Sequence[str]], object], files: Sequence[str]) -> tuple[float, int]:
    """The better time of one and two threads, and which that was."""
    return min((best(lambda n=n: on_threads(add, files, n), REPEATS), n) for n in (1, 2))


def repeat(files: list[str], count: int) -> list[str]:
    """Adds hard links to the files, in turn, until there are that many."""
    links = [f"{files[n % len(files)]}-{n}" for n in range(len(files), count)]
    for link in links:
        os.link(link.rpartition("-")[0], link)
    return files + links


def command(*words: object) -> str:
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{words} failed:\n{done.stderr}")
    return done.stdout


def peak_memory(run: pathlib.Path) -> int:
    """Of a fresh process that runs the open round."""
    code = "import sys, fedbeam; fedbeam.run_round(sys.argv[1]); print(*open('/proc/self/status'))"
    return int(command(sys.executable, "-c", code, run).partition("VmHWM:")[2].split()[0]) * 1024


def speedup(measure: str, ours: float, theirs: float, peer: str, wanted: float | None) -> Row:
    figure = f"{theirs / ours:.1f}x {peer} ({duration(ours)} against {duration(theirs)})"
    return Row(
        measure, figure, f"{wanted:g}x" if wanted else "", wanted and theirs / ours >= wanted
    )


def duration(time: float) -> str:
    return f"{time:.3g} s" if time >= 0.1 else f"{time * 1000:.3g} ms"
