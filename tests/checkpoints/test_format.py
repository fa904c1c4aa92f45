import gzip
import struct
import subprocess
import sys
import tracemalloc

import cramjam
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fedbeam import checkpoints
from fedbeam.checkpoints import CheckpointReader, table
from fedbeam.compression import gunzip
from fedbeam.errors import CheckpointError
from tests.support.tables import repair_crcs, tensorflow_reads, tensorflow_writes

NUMBERS = ["?", "i1", "u1", "i2", "u2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]
shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
tensors = st.one_of(
    arrays.arrays(st.sampled_from(NUMBERS).map(np.dtype), shapes),
    arrays.arrays(object, shapes, elements=st.binary(max_size=200)),
)
names = st.text(st.characters(codec="utf-8"), min_size=1, max_size=12)
contents = st.dictionaries(names, tensors, min_size=1, max_size=20)


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape)
        same = np.array_equal if tensor.dtype == object else lambda a, b: a.tobytes() == b.tobytes()
        assert same(got[name], tensor), name


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("format") / "file.ckpt"


@given(contents, st.booleans())
@settings(max_examples=60)
def test_reads_what_tensorflow_writes(path, content, gzipped):
    data = tensorflow_writes(path, list(content), list(content.values()))

    assert_same(checkpoints.decode(gzip.compress(data) if gzipped else data), content)


@given(contents)
@settings(max_examples=60)
def test_tensorflow_reads_what_we_write(path, content):
    path.write_bytes(checkpoints.encode(content))

    assert_same(tensorflow_reads(path, content), content)


def test_large_tensors_of_every_dtype_cross_both_ways(path):
    random = np.random.default_rng(0)
    content = {
        f"{dtype}/{copy}": random.integers(-(2**62), 2**62, 70_000).astype(dtype)
        if np.dtype(dtype).kind in "iub"
        else random.normal(size=70_000).astype(dtype)
        for dtype in NUMBERS
        for copy in range(2)
    }
    assert_same(
        checkpoints.decode(tensorflow_writes(path, list(content), content.values())), content
    )
    path.write_bytes(checkpoints.encode(content))
    assert_same(tensorflow_reads(path, content), content)


@pytest.mark.parametrize("dtype", [tf.qint8, tf.quint8, tf.qint32])
def test_quantized_tensors_read_as_their_integers(path, dtype):
    data = tensorflow_writes(path, ["q"], [tf.constant([1, 100], dtype)])

    assert checkpoints.decode(data)["q"].tolist() == [1, 100]


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_a_partitioned_tensor_is_put_together(path, dtype):
    whole = np.arange(20).astype(dtype).reshape(4, 5)
    parts = {"4 5 0,1:-": whole[:1], "4 5 1,3:3,2": whole[1:, 3:], "4 5 1,3:0,3": whole[1:, :3]}
    checkpoint = CheckpointReader().open(
        tensorflow_writes(path, ["w"] * 3, parts.values(), [*parts])
    )

    assert_same({"w": checkpoint.tensor("w")}, {"w": whole})
    assert checkpoint.flat(("w",)).tolist() == list(range(20))


@pytest.mark.parametrize("slicings", [["4 0,2"], ["4 0,2", "4 1,2"]])
def test_slices_that_leave_a_gap_are_refused(path, slicings):
    halves = [np.ones(2, "f4")] * len(slicings)

    with pytest.raises(CheckpointError, match="of w "):
        checkpoints.decode(tensorflow_writes(path, ["w"] * len(slicings), halves, slicings))


def test_floats_are_views_of_the_file():
    data = checkpoints.encode({"a": np.ones(9, "f4"), "b": np.ones(9, "f8")})

    for tensor in checkpoints.decode(data).values():
        assert np.shares_memory(tensor, np.frombuffer(data, np.uint8))


def test_snappy_blocks_read_as_in_tensorflow(path):
    content = {"w": np.zeros(5000, "f4")}
    plain = memoryview(checkpoints.encode(content))
    (block,) = table.find_blocks(plain)
    packed = bytes(cramjam.snappy.compress_raw(bytes(plain[block.start : block.stop])))
    data = bytearray(table._join_blocks([(b"\xff", [packed])]))
    struct.pack_into("B", data, len(packed), 1)
    path.write_bytes(repair_crcs(data))

    assert_same(checkpoints.decode(path.read_bytes()), tensorflow_reads(path, content))
    with pytest.raises(CheckpointError, match="too large"):
        CheckpointReader().open(path.read_bytes(), limit=10_000)


def test_every_flipped_bit_and_every_truncation_is_caught():
    data = checkpoints.encode({"w": np.arange(3, dtype="f4"), "n": np.int64(300)})
    warm = CheckpointReader()
    warm.open(data)
    damaged = [data[:size] for size in range(len(data))]
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        damaged.append(flipped)

    for each in damaged:
        for reader in (warm, CheckpointReader()):
            with pytest.raises(CheckpointError):
                reader.open(each)


def test_a_kept_layout_is_not_taken_for_another_of_the_same_length():
    reader = CheckpointReader()
    files = [
        checkpoints.encode({"a": np.int64(a), "b": np.int64(b)}) for a, b in [(1, 300), (300, 1)]
    ]

    assert len(files[0]) == len(files[1])
    assert [reader.open(f).flat(("a", "b")).tolist() for f in files * 2] == [[1, 300], [300, 1]] * 2


def test_gzip_may_have_several_members_padding_and_a_second_layer():
    data = checkpoints.encode({"w": np.arange(999, dtype="f4")})
    members = gzip.compress(data[:100]) + gzip.compress(data[100:])

    for each in (members, members + bytes(512), gzip.compress(members)):
        assert gunzip(each) == data


def test_a_bundle_is_named(tmp_path):
    prefix = tf.train.Checkpoint(w=tf.Variable(1.0)).write(str(tmp_path / "model"))

    with open(f"{prefix}.index", "rb") as index, pytest.raises(CheckpointError, match="bundle"):
        checkpoints.decode(index.read())


def test_reading_loads_no_tensorflow():
    code = "import sys, fedbeam.checkpoints; sys.exit('tensorflow' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_layouts_of_bloated_files_are_not_kept():
    reader = CheckpointReader(tensors=1)
    files = [
        checkpoints.encode({str(n): np.ones(()) for n in range(2000 + more)}) for more in range(4)
    ]
    tracemalloc.start()
    try:
        for data in files:
            reader.open(data)
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()

    assert kept < 1 << 20
