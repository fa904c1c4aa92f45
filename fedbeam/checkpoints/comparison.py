"""How the tensors of two checkpoints differ."""

import dataclasses

import numpy as np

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


def _type(tensors: Tensors, name: str) -> str:
    if name not in tensors:
        return "absent"
    return TensorSpec(name, tensors[name].dtype, tensors[name].shape).type
