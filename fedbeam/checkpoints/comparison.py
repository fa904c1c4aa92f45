"""How the tensors of two checkpoints differ."""

import dataclasses

import numpy as np

from fedbeam.checkpoints.names import model_weights, state_names
from fedbeam.checkpoints.specs import Tensors, TensorSpec


@dataclasses.dataclass(frozen=True)
class TensorDifference:
    name: str
    description: str
    largest: float | None = None
    """The largest absolute difference, where the tensors have numbers to compare."""


def compare(first: Tensors, second: Tensors) -> list[TensorDifference]:
    differences = []
    for name in sorted({*first, *second}):
        types = [_type(tensors, name) for tensors in (first, second)]
        if types[0] != types[1]:
            differences.append(TensorDifference(name, " against ".join(types)))
            continue
        a, b = first[name], second[name]
        unequal = np.asarray((a != b) & ((a == a) | (b == b)))  # NaN equals NaN here.
        if count := int(unequal.sum()):
            description, largest = f"{count:,} of {a.size:,} values differ", None
            if a.dtype.kind in "iufc":
                wide = object if a.dtype.kind in "iu" else np.result_type(a, float)
                largest = float(np.max(abs(a[unequal].astype(wide) - b[unequal].astype(wide))))
                description += f", by up to {largest:.3g}"
            differences.append(TensorDifference(name, description, largest))
    return differences


def distance(old: Tensors, new: Tensors) -> float | None:
    """The L2 distance between two savepoints' models; between all floats if they mark none."""
    floats = [
        name
        for name in state_names(new)
        if new[name].dtype.kind == "f" and _type(old, name) == _type(new, name)
    ]
    squares = 0.0
    with np.errstate(all="ignore"):
        for name in model_weights(floats) or floats:
            change = np.subtract(new[name], old[name], dtype=np.result_type(new[name], "f4"))
            squares += float(np.einsum("i,i->", change.ravel(), change.ravel()))
    return squares**0.5 if floats and np.isfinite(squares) else None


def newly_non_finite(old: Tensors, new: Tensors) -> list[str]:
    """The tensors of `new` that have gained a NaN or an infinity."""
    names = []
    for name, after in new.items():
        if after.dtype.kind not in "fc" or (finite := np.isfinite(after)).all():
            continue
        before = old.get(name, np.zeros(()))
        was_finite, was_nan = np.isfinite(before), np.isnan(before)
        if before.shape != after.shape:
            was_finite, was_nan = was_finite.all(), was_nan.any()
        if (~finite & was_finite | np.isnan(after) & ~was_nan).any():
            names.append(name)
    return names


def _type(tensors: Tensors, name: str) -> str:
    if name not in tensors:
        return "absent"
    return TensorSpec(name, tensors[name].dtype, tensors[name].shape).type
