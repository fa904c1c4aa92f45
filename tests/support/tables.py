"""Checkpoints from TensorFlow's own writer, and ways to tamper with them."""

import contextlib
import itertools
import struct

import numpy as np

from fedbeam.checkpoints import table
from fedbeam.errors import DataError


def tensorflow_writes(path, names, tensors, slicings=None):
    import tensorflow as tf

    tf.raw_ops.SaveSlices(
        filename=str(path),
        tensor_names=names,
        shapes_and_slices=slicings or [""] * len(names),
        data=[
            tf.constant(t, tf.string) if _is_text(t) else tf.convert_to_tensor(t) for t in tensors
        ],
    )
    return path.read_bytes()


def tensorflow_reads(path, like):
    import tensorflow as tf

    restored = tf.raw_ops.RestoreV2(
        prefix=str(path),
        tensor_names=list(like),
        shape_and_slices=[""] * len(like),
        dtypes=[tf.as_dtype(tensor.dtype) for tensor in like.values()],
    )
    return {n: np.array(t.numpy(), like[n].dtype) for n, t in zip(like, restored, strict=True)}


def repair_crcs(data):
    """Makes the CRCs fit the blocks that the footer and index name, so that we get inside."""
    data = bytearray(data)
    view = memoryview(data)

    def repair(block):
        crc = table.mask(table.crc32c(view[block.start : block.stop + 1]))
        struct.pack_into("<I", data, block.stop + 1, crc)

    with contextlib.suppress(DataError, struct.error, OverflowError, IndexError):
        metaindex, at = table._read_handle(view, max(len(data) - table.FOOTER_BYTES, 0), len(data))
        index, _ = table._read_handle(view, at, len(data))
        repair(metaindex)
        repair(index)
        for start, stop in table.read_values(view, index):
            repair(table._read_handle(view, start, stop)[0])
    return bytes(data)


def _is_text(tensor):
    return isinstance(tensor, np.ndarray) and tensor.dtype == object


def appended(chunks):
    """Joins checkpoints as `AppendSlices` does: each is followed by the offset of its start."""
    starts = itertools.accumulate(map(len, chunks), lambda at, size: at + size + 8, initial=0)
    return b"".join(c + struct.pack("<q", at) for c, at in zip(chunks, starts, strict=False))
