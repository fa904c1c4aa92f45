"""Fuzzes the FCv1, CSV and Parquet readers. Run it with `make fuzz`. It takes libFuzzer flags."""

import gzip

import atheris
import numpy as np
import pyarrow.parquet  # noqa: F401  Its libraries are loaded before memory is limited.

from fedbeam.errors import DataError

with atheris.instrument_imports(include=["fedbeam"]):
    from fedbeam.checkpoints import TensorSpec
    from fedbeam.formats import columns, fcv1, parquet, tables  # noqa: F401
    from fedbeam.formats.update import UploadReader

from tests.support.analytics import CASES, as_csv, as_parquet
from tests.support.fuzzing import fuzz

TABLE = {"k": np.array(["a", "b,c"], object), "n": np.array([1, -2]), "x": np.array([0.5, 2], "f4")}
READER = UploadReader(0, 1 << 20, {n: TensorSpec(n, t.dtype, (None,)) for n, t in TABLE.items()})


def outcome(data):
    try:
        update = READER.open(data)
        if isinstance(update, fcv1.Report):
            for name, spec in update.specs.items():
                joined = columns.to_array(
                    columns.join_contents([update.contents[name]], spec.dtype)
                )
                assert repr(joined.tolist()) == repr(update.tensor(name).ravel().tolist())
                assert joined.size == spec.size
        return repr({name: update.tensor(name).ravel().tolist() for name in update.specs})
    except DataError as error:
        return str(error)


def read(data):
    # The second time, the reader remembers the headers, and skips their parsing.
    assert outcome(data) == outcome(data)


def seeds():
    for path in sorted((CASES / "fcv1_edge_bytes" / "updates").iterdir()):
        yield path.read_bytes()
    for dtype in ["i4", "i8", "u8", "f4", "f8"]:
        yield fcv1.encode({"a": np.ones((2, 3), dtype), "b": np.ones((), dtype)})
    strings = fcv1.encode({"s": [b"x" * 130, b"", b"\xff"], "e": np.ones((0, 2))})
    yield from (strings, gzip.compress(strings, mtime=0))
    yield from (as_csv(TABLE), as_csv(TABLE).decode().replace(",", ";").encode("utf-16"))
    yield as_parquet(TABLE, compression="none", store_schema=False)


if __name__ == "__main__":
    fuzz("fedbeam-fuzz-analytics", read, seeds(), spare_bytes=2 << 30)
