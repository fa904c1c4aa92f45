import gzip
import os
import shutil

import ml_dtypes
import numpy as np
import psutil
import pytest

import fedbeam
from fedbeam.engine.aggregators import mean
from fedbeam.engine.models import tiles
from tests.support.model_runs import saved


def draw(random):
    kinds = {
        "a": (300_001, "f4"),
        "b": (70_000, ml_dtypes.bfloat16),
        "c": (5, "f8"),
        "z": (9, "f4"),
    }
    tensors = {name: random.random(size).astype(dtype) for name, (size, dtype) in kinds.items()}
    return tensors | {"n": np.arange(3), "mask": np.full(7, -np.inf, "f4"), "on": np.ones(3, bool)}


GOOD = {
    "gzipped": lambda t: gzip.compress(saved(t, num_examples=2), 1),
    "float64": lambda t: saved({**t, "a": t["a"].astype("f8")}, num_examples=2),
    "extra": lambda t: saved({**t, "aa": t["a"]}, num_examples=2),
    "small": lambda t: saved({**t, "a": t["a"].astype("f2")}, num_examples=2),
}
BAD = {
    "nan": lambda t: saved({**t, "z": t["z"] * np.nan}, num_examples=2),
    "huge": lambda t: saved({**t, "z": t["z"] * 1e30}, num_examples=2),
    "uncounted": saved,
    "truncated": lambda t: saved(t, num_examples=2)[:-9],
    "renamed": lambda t: saved({f"module.{n}": each for n, each in t.items()}, num_examples=2),
}


@pytest.mark.parametrize("odd", [GOOD, *({name: BAD[name]} for name in BAD)], ids="-".join)
def test_streaming_changes_no_byte_and_no_verdict(start, monkeypatch, tmp_path, odd):
    random = np.random.default_rng(0)
    run = start(draw(random))
    for client in range(14):
        run.upload(f"c{client:02d}", draw(random), client + 1, loss=client)
    for place, (name, save) in enumerate(odd.items(), 9):
        run.upload(f"c{place:02d}-{name}", save(draw(random)))
    whole = shutil.copytree(str(run), tmp_path / "whole")
    added, add = [], mean._WeightedSum.add
    monkeypatch.setattr(mean._WeightedSum, "add", lambda *given: added.append(add(*given)))

    streamed = run.round()

    assert not [file for file in psutil.Process().open_files() if str(run) in file.path]
    assert odd is not GOOD or len(added) == 2
    monkeypatch.setattr(mean, "SMALLEST_BYTES", 1 << 60)
    assert fedbeam.replay(run.folder).ok
    expected = fedbeam.run_round(whole)
    assert list(streamed.rejected) == ([] if odd is GOOD else [f"c09-{name}"])
    assert (streamed.rejected, streamed.metrics) == (expected.rejected, expected.metrics)
    assert streamed.commit.outputs == expected.commit.outputs


def test_a_file_that_shrinks_while_it_is_streamed_leaves_no_trace(start, monkeypatch):
    random = np.random.default_rng(0)
    model, uploads = draw(random), [draw(random) for _ in range(3)]
    run, without = start(model), start(model)
    run.upload_all(uploads)
    without.upload_all(uploads[:2])
    without.round()

    def shrink(delta):
        os.truncate(run.folder.locate("uploads/000001/c0002.safetensors"), 1 << 20)
        return 0.0

    monkeypatch.setattr(tiles, "sum_of_squares", shrink)

    assert list(run.round().rejected) == ["c0002"]
    assert run.savepoint() == without.savepoint()
