"""Fuzzes the reader. Run it with `make fuzz`; its arguments are libFuzzer's."""

import contextlib
import gzip
import pathlib

import atheris
import numpy as np

from fedbeam.errors import DataError

with atheris.instrument_imports(include=["fedbeam"]):
    from fedbeam import checkpoints
    from fedbeam.formats import safetensors
    from fedbeam.formats.update import UploadReader

from tests.support.fuzzing import fuzz
from tests.support.tables import repair_crcs

DATA = pathlib.Path(__file__).parents[1] / "data"
READER = UploadReader(limit=1 << 20)


def read(data):
    for each in (data, repair_crcs(data)):
        with contextlib.suppress(DataError):
            checkpoint = READER.open(each)
            for name in checkpoint.specs:
                assert checkpoint.tensor(name).size == checkpoint.flat((name,)).size


def seeds():
    yield (DATA / "partitioned.ckpt").read_bytes()
    for dtype in ["?", "i1", "u2", "i4", "i8", "f2", "f4", "c8"]:
        yield checkpoints.encode({"a": np.arange(-3, 3).astype(dtype), "b": np.ones((), dtype)})
    tensors = {"a": np.ones((2, 2), "f4"), "b": np.zeros(0, "i8"), "c": np.ones((), "f2")}
    yield bytes(safetensors.encode(tensors, {"num_examples": "3"}))
    strings = checkpoints.encode({"s": np.array([[b"x", b""]], object), "e": np.ones((0, 2))})
    yield from (strings, gzip.compress(strings, mtime=0))


if __name__ == "__main__":
    fuzz("fedbeam-fuzz", read, seeds())
