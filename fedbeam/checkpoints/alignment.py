"""Memory that starts on a cache line. NumPy adds it faster, and TensorFlow need not copy it."""

import bisect
import dataclasses
import itertools

import numpy as np

from fedbeam.checkpoints.layout import Layout
from fedbeam.checkpoints.specs import RAW_DTYPES
from fedbeam.checkpoints.table import Block

ALIGNMENT = 64
LARGE_BYTES = 64 << 10
"""Below this, a tensor's copy costs less than a call to NumPy."""

_MAX_PARTS = 1024  # What one system call can fill.


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def aligned_copy(tensor: np.ndarray) -> np.ndarray:
    if tensor.dtype.hasobject or tensor.nbytes < LARGE_BYTES:
        return tensor.copy()
    copy = aligned_bytes(tensor.nbytes).view(tensor.dtype).reshape(tensor.shape)
    copy[...] = tensor
    return copy


@dataclasses.dataclass(frozen=True)
class Staggered:
    """Room for a file, in parts with gaps between, so that its large tensors land aligned.

    In a file they lie at any offset, and NumPy would copy each before adding it.
    """

    parts: list[memoryview]
    """Filled in order, they hold the file."""
    data: memoryview
    """The parts with their gaps, which `layout` describes."""
    layout: Layout
    size: int

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        return b"".join(self.parts)


def room_for(size: int) -> int:
    return size + _MAX_PARTS * ALIGNMENT


def stagger(file: memoryview, layout: Layout, memory: memoryview) -> Staggered:
    """Lays a file out in aligned `memory`. A block moves whole, as one CRC covers it."""
    large = sorted(
        piece.span.start
        for tensor in layout.tensors.values()
        for piece in tensor.pieces
        if tensor.spec.dtype in RAW_DTYPES and piece.span.stop - piece.span.start >= LARGE_BYTES
    )
    cuts, blocks, gaps, shift = [(0, 0)], [], [], 0
    for block in layout.blocks:
        last = bisect.bisect(large, block.stop) - 1
        if last >= 0 and large[last] >= block.start and len(cuts) < _MAX_PARTS:
            gap = -(large[last] + shift) % ALIGNMENT
            gaps.append(slice(block.start + shift, block.start + shift + gap))
            cuts.append((block.start, shift := shift + gap))
        blocks.append(Block(block.start + shift, block.stop + shift))
    parts = []
    for (start, moved), (stop, _) in itertools.pairwise([*cuts, (len(file), 0)]):
        parts.append(memory[start + moved : stop + moved])
        parts[-1][:] = file[start:stop]
    data = memory[: len(file) + shift]
    return Staggered(parts, data, Layout(data, blocks, gaps), len(file))
