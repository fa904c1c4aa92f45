"""Group-by rounds: their time beside one thread of Python and Arrow, and their memory."""

import itertools
import os
import pathlib
import time
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

import fedbeam
from benchmarks.timing import REPEATS, Row, duration, peak_memory, speedup
from fedbeam.compiler import compile_query
from fedbeam.formats import fcv1

REPORTS, ROWS = 20_000, 100
QUERY = {
    "collection": "app:/events",
    "min_contributors": 1,
    "keys": {"key": "string"},
    "sums": {"count": "int64", "seconds": "float64"},
}


def write_reports(folder: pathlib.Path, numbers: Iterable[np.ndarray]) -> None:
    """Writes a report for each row of key numbers."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for client, row in enumerate(numbers):
        tensors = {
            "key": np.array([b"key%d" % number for number in row.tolist()], object),
            "count": random.integers(1, 10, len(row)),
            "seconds": random.random(len(row)),
        }
        (folder / f"{client:06d}.fcv1").write_bytes(fcv1.encode(tensors))


def start_run(run: pathlib.Path) -> pathlib.Path:
    """Starts a run of the plain group-by, which like the baseline counts no contributors."""
    plan, _ = compile_query(QUERY)
    del plan.phase[0].server_phase_v2.aggregations[0].intrinsic_args[1:]
    fedbeam.init_run(run, plan=plan, min_clients=1)
    return run


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1


def baseline(folder: pathlib.Path) -> pa.Table:
    """One thread parses in plain Python and calls `group_by` once. It checks and writes nothing."""
    keys, numbers = [], {b"count": [], b"seconds": []}
    for name in sorted(os.listdir(folder)):
        with open(f"{folder}/{name}", "rb") as file:
            data, at = file.read(), 4
        while data[at]:
            size, at = _varint(data, at)
            column = data[at : at + size]
            size, at = _varint(data, at + size)
            end = at + size
            rows, at = _varint(data, at + 6)
            _, at = _varint(data, at + 1)
            if column == b"key":
                lengths = []
                for _ in range(rows):
                    size, at = _varint(data, at)
                    lengths.append(size)
                for size in lengths:
                    keys.append(data[at : at + size])
                    at += size
            else:
                numbers[column].append(data[at:end])
            at = end
    table = {
        "key": pa.array(keys, pa.binary()),
        "count": np.frombuffer(b"".join(numbers[b"count"]), "i8"),
        "seconds": np.frombuffer(b"".join(numbers[b"seconds"]), "f8"),
    }
    grouped = pa.table(table).group_by("key", use_threads=False)
    return grouped.aggregate([("count", "sum"), ("seconds", "sum")])


def analytics(scratch: pathlib.Path) -> Iterator[Row]:
    random = np.random.default_rng(0)
    numbers = random.zipf(1.16, (REPORTS, ROWS)) % 10_000_000
    yield from _compare(scratch / "even", numbers, f"{ROWS} rows")
    # Real reports differ in length, and so have few headers in common.
    sizes = random.integers(1, 2 * ROWS, REPORTS)
    uneven = np.split(np.resize(numbers, sizes.sum()), sizes.cumsum()[:-1])
    yield from _compare(scratch / "uneven", uneven, f"1 to {2 * ROWS - 1} rows")


def _compare(scratch: pathlib.Path, numbers: Iterable[np.ndarray], rows: str) -> Iterator[Row]:
    uploads = scratch / "reports"
    write_reports(uploads, numbers)
    runs = (start_run(scratch / f"run-{n}") for n in itertools.count())
    times: dict[str, list[tuple[float, float]]] = {"ours": [], "theirs": []}
    for run in itertools.islice(runs, REPEATS + 2):  # In turns, so that both meet the same load.
        (run / "uploads").mkdir(exist_ok=True)
        uploads = uploads.rename(run / "uploads" / "000001")
        for side in times:
            began = time.perf_counter(), time.process_time()
            done = fedbeam.run_round(run) if side == "ours" else baseline(uploads)
            times[side].append((time.perf_counter() - began[0], time.process_time() - began[1]))
    assert len(fedbeam.load_result(run)["key"]) == len(done)
    (ours, our_cpu), (theirs, their_cpu) = (np.min(each[1:], axis=0) for each in times.values())
    measure = f"Group-by of {REPORTS:,} reports of {rows}, {len(done):,} keys"
    yield speedup(measure, ours, theirs, "Python and Arrow", 2)
    yield Row("The same, in CPU time", f"{duration(our_cpu)} against {duration(their_cpu)}")


def many_keys(scratch: pathlib.Path) -> Iterator[Row]:
    keys = 10_000_000
    run, numbers = start_run(scratch / "run"), np.random.default_rng(0).permutation(keys)
    write_reports(run / "uploads" / "000001", numbers.reshape(2_000, -1))
    began = time.perf_counter()
    peak = peak_memory(run)
    figure = f"{peak / 1e6:.0f} MB, in {duration(time.perf_counter() - began)}"
    yield Row(f"Peak memory with {keys:,} keys, all in one process", figure, "1 GB", peak < 1e9)
