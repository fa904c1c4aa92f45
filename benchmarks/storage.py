"""Measures rounds on an emulated bucket, and projects the sizes behind docs/cloud.md's advice.

Usage: python -m benchmarks.storage [latency] [sizing]
"""

import contextlib
import dataclasses
import functools
import math
import os
import statistics
import sys
import time
import tracemalloc
import unittest.mock
from collections.abc import Iterator

import numpy as np

import fedbeam
from benchmarks.timing import seconds
from fedbeam import checkpoints
from fedbeam.runs.uploads import _shard_size
from fedbeam.steps.round import apply, fold_shard
from fedbeam.storage import Folder
from tests.support import cloud, plans

DELAY = 0.03
# What an emulator cannot tell, the sizing table assumes.
START_UP_SECONDS = 120
LISTING_SECONDS_PER_UPLOAD = 0.04 / 1000
BYTES_PER_CORE_SECOND = 250e6
FOLD_SECONDS_AIMED_AT = 60


@dataclasses.dataclass(frozen=True)
class Costs:
    """Processor seconds, and bytes."""

    upload_bytes: int
    fold_per_upload: float
    merge_per_shard: float


def start_run(folder: Folder, parameters: int, uploads: int, **settings: int) -> int:
    """Returns the size of an upload."""
    zeros = {f"layer{n}": np.zeros(parameters // 5, np.float32) for n in range(5)}
    state = checkpoints.encode({f"server/{name}": zero for name, zero in zeros.items()})
    fedbeam.init_run(folder, plan=plans.v1_plan(zeros), checkpoint=state, min_clients=1, **settings)
    update = checkpoints.encode({f"update/{name}": zero + 0.1 for name, zero in zeros.items()})
    folder.write_all({f"uploads/000001/{n:032x}.ckpt": update for n in range(uploads)})
    return len(update)


@contextlib.contextmanager
def slow_run(**faults: float) -> Iterator[Folder]:
    """Each has an emulator of its own, which slows down with every object that it holds."""
    with cloud.fake_gcs() as store, cloud.proxy(store) as proxy:
        start_run(store.folder("warm"), 250, uploads=2)
        fedbeam.run_round(proxy.store.folder("warm"))
        start_run(store.folder("run"), 250, uploads=2000)
        proxy.configure(delay=DELAY, **faults)
        yield proxy.store.folder("run")


def latency() -> None:
    with slow_run() as run:
        files = (uploads := run / "uploads/000001").list()
        one_by_one = seconds(lambda: [uploads.read(path) for path in files])
        together = seconds(lambda: list(uploads.read_each(files, 1 << 20)))
    timings = {"Reading them one by one": one_by_one, "Reading them as a round does": together}
    savepoints = set()
    for label, share in {"A whole round": 0, "A whole round, 5% of requests refused": 0.05}.items():
        times = []
        for _ in range(3):
            with slow_run(refused_share=share) as run:
                times.append(seconds(functools.partial(fedbeam.run_round, run)))
                savepoints.add(run.read("rounds/000001/savepoint.ckpt"))
        timings[label] = statistics.median(times)
    assert len(savepoints) == 1, "Refused requests changed the savepoint."
    for label, taken in timings.items():
        print(f"| {label} | {taken:.1f} s | {one_by_one / taken:.0f}x |")


def measure_round(folder: Folder, parameters: int, uploads: int, shards: int) -> Costs:
    size = start_run(folder, parameters, uploads, shard_size=uploads // shards)
    attempt, partials = fedbeam.begin_round(folder), []
    fold_shard(attempt.shards[0])  # Loads the plan.
    fold = seconds(
        lambda: partials.extend(fold_shard(s) for s in attempt.shards),
        time.process_time,
    )
    # Each partial eleven times, less each once, leaves out the server step's fixed cost.
    _, once, often = (
        seconds(functools.partial(apply, partials * times), time.process_time)
        for times in (1, 1, 11)
    )
    return Costs(size, fold / uploads, (often - once) / (10 * shards))


def measure_listing(folder: Folder, uploads: int) -> tuple[float, float]:
    """The driver's seconds and bytes for each upload."""
    taken = seconds(lambda: fedbeam.begin_round(folder), time.process_time)
    # A page is a fixed cost, which must not pass for one that grows with the round.
    with unittest.mock.patch.object(type(folder), "page_size", 100):
        tracemalloc.start()
        fedbeam.begin_round(folder)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return taken / uploads, peak / uploads


def sizing() -> None:
    with cloud.fake_gcs() as store:
        medium = measure_round(store.folder("medium"), 1_000_000, 160, shards=8)
    with cloud.fake_gcs() as store:
        small = measure_round(store.folder("small"), 10_000, 4000, shards=16)
        listing, memory = measure_listing(store.folder("small"), 4000)
    print(f"Listing: {listing * 1e6:.0f} microseconds and {memory:.0f} bytes for each upload")
    for label, costs in {"10 K": small, "1 M": medium}.items():
        transfer = costs.upload_bytes / BYTES_PER_CORE_SECOND
        fold, merge = max(costs.fold_per_upload, transfer), costs.merge_per_shard + transfer + DELAY
        print(f"{label}: {costs}; even at {START_UP_SECONDS / fold:,.0f} clients")
        for clients in (10**4, 10**5, 10**6, 10**7):
            shards = math.ceil(clients / _shard_size(clients, clients, None))
            serial = clients * (listing + LISTING_SECONDS_PER_UPLOAD) + shards * merge
            cores = min(math.ceil(clients * fold / FOLD_SECONDS_AIMED_AT), shards)
            alone = serial + clients * fold
            spread = serial + START_UP_SECONDS + math.ceil(shards / cores) * clients / shards * fold
            print(
                f"| {label} | {clients:,} | {shards} | {clients * memory / 1e6:,.0f} MB "
                f"| {duration(alone)} | {cores} | {duration(spread)} |"
            )


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


if __name__ == "__main__":
    os.environ.update(NO_GCE_CHECK="true", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
    for part in sys.argv[1:] or ["latency", "sizing"]:
        {"latency": latency, "sizing": sizing}[part]()
