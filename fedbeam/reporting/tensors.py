"""Reads a checkpoint file that a user names, and sums up its tensors."""

import dataclasses
import re
from typing import Any

import numpy as np

from fedbeam import checkpoints
from fedbeam.errors import CheckpointError, DataError

# The file may be a device's, so its gzip may not expand without bound.
_ALWAYS_EXPANDED_BYTES, _MOST_EXPANSION = 256 << 20, 20
_VALUES_SHOWN, _TEXT_SHOWN = 4, 60


@dataclasses.dataclass(frozen=True)
class TensorSummary:
    name: str
    dtype: str
    shape: tuple[int, ...]
    values: list[Any]
    """The first few, as text where JSON has no such number."""
    statistics: dict[str, float]
    """Of the finite values; for complex ones, of their magnitudes."""
    non_finite: int


def decode_file(data: bytes, name: str) -> dict[str, np.ndarray]:
    try:
        limit = max(_ALWAYS_EXPANDED_BYTES, _MOST_EXPANSION * len(data))
        checkpoint = checkpoints.CheckpointReader(limit=limit).open(data)
        return {name: checkpoint.tensor(name) for name in sorted(checkpoint.specs, key=_natural)}
    except DataError as error:
        raise CheckpointError(
            f"Cannot read {name}: {error}. Give an undamaged savepoint, client init or upload."
        ) from None


def summarize(name: str, tensor: np.ndarray) -> TensorSummary:
    flat, is_text = tensor.ravel(), tensor.dtype.kind == "O"
    statistics, non_finite = {}, 0
    if not is_text:
        numbers = (np.abs(flat) if flat.dtype.kind == "c" else flat).astype(float)
        finite = numbers[np.isfinite(numbers)]
        non_finite = numbers.size - finite.size
        statistics = _statistics(finite) if finite.size else {}
    values = [_plain(value) for value in flat[:_VALUES_SHOWN].tolist()]
    dtype = "string" if is_text else tensor.dtype.name
    return TensorSummary(name, dtype, tensor.shape, values, statistics, non_finite)


def _statistics(values: np.ndarray) -> dict[str, float]:
    low, high = float(values.min()), float(values.max())
    scale = max(-low, high) or 1.0
    values /= scale  # So that no square overflows.
    mean, deviation = float(values.mean()), float(values.std())
    return {"min": low, "max": high, "mean": mean * scale, "std": deviation * scale}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value[:_TEXT_SHOWN].decode(errors="backslashreplace")
    return str(value) if isinstance(value, complex) or not np.isfinite(value) else value


def _natural(name: str) -> list[tuple[int, str]]:
    """Puts 2 before 10."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split("([0-9]+)", name)]
