"""A model's tensors, and the values that a round's clients were sent."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable

import numpy as np

from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.checkpoints.tensors import is_float
from fedbeam.compression import Buffer
from fedbeam.errors import DataError
from fedbeam.formats import safetensors
from fedbeam.formats.safetensors import DTYPE_NAMES, DTYPES, SafetensorsFile
from fedbeam.formats.weights import Structure

CHUNK_VALUES = 1 << 17
"""Arithmetic goes this many values at a time, so that they stay in the processor's cache."""


@dataclasses.dataclass(frozen=True)
class Vector:
    """The learned tensors that the server keeps in one dtype, end to end."""

    dtype: np.dtype
    specs: tuple[TensorSpec, ...]

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.specs)

    @functools.cached_property
    def size(self) -> int:
        return sum(spec.size or 0 for spec in self.specs)

    def read(self, file: SafetensorsFile) -> np.ndarray:
        """Returns the vector's values in a file: a view, if they lie together in its dtype."""
        parts = [file.read(span).astype(self.dtype, copy=False) for span in file.spans(self.names)]
        return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, self.dtype), *parts])

    def split(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each tensor's part of the vector, still flat."""
        ends = itertools.accumulate(spec.size or 0 for spec in self.specs)
        return dict(zip(self.names, np.split(values, list(ends)), strict=False))


@dataclasses.dataclass(frozen=True)
class Model:
    """model.json: all about a model but its values."""

    tensors: dict[str, tuple[str, tuple[int, ...]]]
    """Each tensor's dtype, as safetensors names it, and its shape. In the model's order."""
    fixed: list[str]
    """The tensors that are not learned: integers, booleans, and masks that hold an infinity."""
    metadata: dict[str, str]
    structure: Structure = None
    """How the tensors were arranged, unless by name."""

    @classmethod
    def of(cls, tensors: Tensors, metadata: dict[str, str], structure: Structure) -> "Model":
        """Describes a model, or raises DataError with the reason why it cannot be trained."""
        fixed = []
        for name, tensor in tensors.items():
            if tensor.dtype not in DTYPE_NAMES or tensor.dtype.kind == "c":
                raise DataError(f"{name} is {tensor.dtype}, which a model run does not take")
            if name == safetensors.METADATA:
                raise DataError(f"a tensor cannot be named {name}")
            if not (is_float(tensor.dtype) and np.isfinite(tensor).all()):
                if is_float(tensor.dtype) and np.isnan(tensor).any():
                    raise DataError(f"{name} holds NaN")
                fixed.append(name)
        described = {name: (DTYPE_NAMES[t.dtype], t.shape) for name, t in tensors.items()}
        by_name = structure == {name: name for name in tensors}
        model = cls(described, fixed, metadata, None if by_name else structure)
        if not model.values:
            raise DataError("it has no floating-point values to learn")
        return model

    @functools.cached_property
    def specs(self) -> dict[str, TensorSpec]:
        return {n: TensorSpec(n, DTYPES[d], shape) for n, (d, shape) in self.tensors.items()}

    @functools.cached_property
    def vectors(self) -> list[Vector]:
        """The float64 tensors, and the others in float32. Each is one span of a usual upload."""
        fixed = set(self.fixed)
        found: dict[np.dtype, list[TensorSpec]] = {}
        for name in safetensors.stored_order(self.specs):
            if name not in fixed:
                spec = self.specs[name]
                found.setdefault(np.dtype(f"f{max(spec.dtype.itemsize, 4)}"), []).append(spec)
        return [Vector(dtype, tuple(specs)) for dtype, specs in found.items()]

    @functools.cached_property
    def learned(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for vector in self.vectors for spec in vector.specs}

    @functools.cached_property
    def values(self) -> int:
        """How many are learned."""
        return sum(vector.size for vector in self.vectors)

    @property
    def size(self) -> int:
        """In bytes, with its own dtypes."""
        return sum(spec.known_bytes for spec in self.specs.values())


class SentModel:
    """The model that a round's clients were sent, as vectors. Threads share one copy."""

    def __init__(self, model: Model, read: Callable[[], Buffer]) -> None:
        self.model, self._read = model, read
        self._vectors: list[np.ndarray] | None = None
        self._lock = threading.Lock()

    def vectors(self) -> list[np.ndarray]:
        with self._lock:
            if self._vectors is None:
                file = safetensors.decode(self._read())
                self._vectors = [vector.read(file) for vector in self.model.vectors]
            return self._vectors

    def release(self) -> None:
        """Frees the memory. The file is read again if it is needed again."""
        self._vectors = None


def subtract(values: np.ndarray, sent: np.ndarray, out: np.ndarray) -> None:
    """Writes the delta of floats of any dtype, which are first rounded to that of `out`."""
    if values.dtype != out.dtype:
        out[...] = values
        values = out
    np.subtract(values, sent, out)
