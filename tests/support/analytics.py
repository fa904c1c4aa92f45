"""Small analytics runs, and the cases in tests/data/analytics."""

import csv
import io
import json
import pathlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import fedbeam
from fedbeam import checkpoints
from fedbeam.compiler import compile_query
from fedbeam.formats import fcv1
from fedbeam.reporting.results import load_result

CASES = pathlib.Path(__file__).parents[1] / "data" / "analytics"
NAMES = sorted(path.name for path in CASES.iterdir() if path.is_dir())
COUNTS = {
    "collection": "app:/events",
    "min_contributors": 1,
    "keys": {"word": "string"},
    "sums": {"count": "int64"},
}


def private(bound=1, minimum=None, **privacy):
    """Returns the query for a private count of words."""
    return COUNTS | {
        "min_contributors": minimum,
        "sums": {"count": {"type": "int64", "max": bound}},
        "privacy": {"epsilon": 1.0, "delta": 1e-6, "max_groups": 1, **privacy},
    }


def start(run, query=COUNTS, **settings):
    plan, checkpoint = compile_query(query)
    fedbeam.init_run(run, plan=plan, checkpoint=checkpoint, **{"min_clients": 1, **settings})
    return run


def words(**counts):
    return {"word": np.array(list(counts), object), "count": np.array([*counts.values()], "i8")}


def upload(run, uploads, round=1):
    """Stores uploads, each bytes or tensors, which may have names."""
    folder = run / "uploads" / f"{round:06d}"
    folder.mkdir(parents=True, exist_ok=True)
    if not isinstance(uploads, dict):
        uploads = {f"{n:05d}.fcv1": each for n, each in enumerate(uploads)}
    for name, each in uploads.items():
        (folder / name).write_bytes(each if isinstance(each, bytes) else fcv1.encode(each))


def run_query(run, uploads, query=COUNTS, **settings):
    upload(start(run, query, **settings), uploads)
    return fedbeam.run_round(run)


def rows(run, round=None):
    return list(zip(*(c.tolist() for c in load_result(run, round).values()), strict=True))


def as_csv(tensors):
    text = io.StringIO()
    csv.writer(text).writerows([tensors, *zip(*tensors.values(), strict=True)])
    return text.getvalue().encode()


def as_parquet(tensors, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(tensors), file, **options)
    return file.getvalue()


FORMATS = {"fcv1": fcv1.encode, "ckpt": checkpoints.encode, "csv": as_csv, "parquet": as_parquet}


def expected(name):
    return json.loads((CASES / name / "expected.json").read_text())


def start_case(run, name, plan="plan.pb", epsilon=None, **settings):
    initial = CASES / name / "initial.ckpt"
    checkpoint = initial.read_bytes() if initial.exists() else None
    if epsilon:
        tensors = checkpoints.decode(checkpoint) | {"intermediate_state/0/epsilon": epsilon}
        checkpoint = checkpoints.encode(tensors)
    fedbeam.init_run(
        run, plan=CASES / name / plan, checkpoint=checkpoint, min_clients=1, **settings
    )
    upload(run, {path.name: path.read_bytes() for path in (CASES / name / "updates").iterdir()})
    return run
