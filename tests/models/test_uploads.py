import gzip
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import deserialize

import fedbeam
from fedbeam.errors import DataError
from fedbeam.formats.update import read_tensors
from tests.support.model_runs import floats, saved

MODEL = {"b": floats(1, 1), "a": floats(1, 1, 1)}
GOOD = {"b": floats(1.5, 0.25), "a": floats(1.1, 0.7, 1.3)}


def by_hand(header, values=bytes(20), length=None):
    text = json.dumps({"__metadata__": {"num_examples": "1"}, **header}).encode()
    return (length or len(text)).to_bytes(8, "little") + text + values


def entry(shape, *offsets):
    return {"dtype": "F32", "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    "content",
    [
        by_hand({"b": entry([2], 0, 8), "a": entry([3], 8, 20)}, b"".join(GOOD.values())),
        saved({**GOOD, "aa": floats(np.nan), "step": np.array(3)}, num_examples=1),
        saved({name: tensor.astype("f8") for name, tensor in GOOD.items()}, num_examples=1),
        saved(GOOD, num_examples="1.0", round=1),
        gzip.compress(saved(GOOD, num_examples=1)),
    ],
    ids=["another order", "extra keys", "float64", "a round", "gzipped"],
)
def test_the_way_of_saving_changes_no_byte(start, content):
    plain, other = start(MODEL), start(MODEL)
    for run, upload in [(plain, GOOD), (other, content)]:
        run.upload("a", MODEL, 2)
        run.upload("b", upload)
        assert run.round().accepted == 2

    assert other.savepoint() == plain.savepoint()


BAD = {
    "prefix 'module.'": saved({f"module.{n}": t for n, t in GOOD.items()}, num_examples=1),
    "prefix '_orig_mod.'": saved({f"_orig_mod.{n}": t for n, t in GOOD.items()}, num_examples=1),
    "b is missing": saved({"a": GOOD["a"]}, num_examples=1),
    "the model has float32": saved({**GOOD, "a": floats(1, 1)}, num_examples=1),
    "a holds NaN": saved({**GOOD, "a": floats(1, np.nan, 1)}, num_examples=1),
    "b holds infinity": saved({**GOOD, "b": floats(1, np.inf)}, num_examples=1),
    "--unweighted": saved(GOOD),
    'metadata={"num_examples"': saved(GOOD, num_examples=0),
    "negative": saved(GOOD, num_examples=-5),
    "a million times": saved(GOOD, num_examples=10**9),
    "over 100 times": saved({**GOOD, "a": floats(1e10, 1, 1)}, num_examples=1),
    "a tenth of the model": saved({**GOOD, "a": floats(1e25, 1, 1)}, num_examples=1),
    "another round": saved(GOOD, num_examples=1, round=2),
    "too many metrics": saved(GOOD, num_examples=1, **{f"m{n}": n for n in range(5000)}),
    "do not fill its shape": by_hand({"a": entry([3], 0, 12), "b": entry([2**40], 12, 20)}),
    "at least 8 bits": by_hand({"a": entry([40], 0, 20) | {"dtype": "F4"}}),
    "overlap": by_hand({"a": entry([3], 0, 12), "b": entry([2], 8, 16)}),
    "truncated": saved(GOOD, num_examples=1)[:-1],
    "its header has over": by_hand({}, length=2**62),
    "not the JSON": by_hand({"a": entry([3], -12, 0)}),
    "a pickle": pickle.dumps(GOOD),
    "empty file": b"",
}


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_each_bad_upload_is_rejected_alone_with_its_reason(start, optimizer):
    clean, mixed = (start(MODEL, optimizer=optimizer, shard_size=99) for _ in range(2))
    for run in (clean, mixed):
        run.upload_all([{n: t + client / 7 for n, t in GOOD.items()} for client in range(9)])
    for number, content in enumerate(BAD.values()):
        mixed.upload(f"c000{number % 9}-{number}", content)

    clean.round()
    result = mixed.round()

    for number, reason in enumerate(BAD):
        assert reason in result.rejected[f"c000{number % 9}-{number}"]
    assert mixed.savepoint() == clean.savepoint()
    assert fedbeam.replay(mixed.folder).ok


@pytest.mark.parametrize("kind", ["e5m2", "e4m3fn", "e8m0fnu", "e4m3fnuz", "e5m2fnuz"])
def test_each_float8_of_the_library_is_averaged_and_written_back(start, kind):
    def values(*numbers):
        return {"w": np.array(numbers, getattr(ml_dtypes, f"float8_{kind}"))}

    run = start(values(1, 4))
    run.upload_all([values(1, 8), values(1, 2), values(4, 2)])

    run.round()

    sent = run.folder.read("clients/000002/model.safetensors")
    assert deserialize(sent) == deserialize(saved(values(2, 4)))


def test_large_but_honest_uploads_count(start):
    run = start({"w": floats(100)})
    run.upload_all([{"w": floats(100.001)}] * 5)
    run.upload("moved", {"w": floats(105)})
    run.upload("large", {"w": floats(100.03)}, 1000)

    assert run.round().accepted == 7


@given(st.data())
def test_a_changed_header_is_read_or_refused(data):
    content = bytearray(saved({**GOOD, "n": np.array(1)}, num_examples=1))
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(
            st.sampled_from(b'0189-,"[{\0')
        )

    try:
        tensors = read_tensors(bytes(content))
    except DataError:
        return
    assert sum(tensor.nbytes for tensor in tensors.values()) == 28
