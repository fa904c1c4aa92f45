"""Memory that starts on a cache line. NumPy adds it faster, and TensorFlow need not copy it."""

import numpy as np

LARGE_BYTES = 64 << 10
"""Below this, a tensor's copy costs less than a call to NumPy."""

_ALIGNMENT = 64


def aligned_empty(count: int, dtype: np.dtype) -> np.ndarray:
    size = count * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype)


def aligned_copy(tensor: np.ndarray) -> np.ndarray:
    if tensor.dtype.hasobject or tensor.nbytes < LARGE_BYTES:
        return tensor.copy()
    copy = aligned_empty(tensor.size, tensor.dtype).reshape(tensor.shape)
    copy[...] = tensor
    return copy
