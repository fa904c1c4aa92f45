"""Decides whom to blame when finite updates make a sum overflow.

Among n uploads, one is a suspect if it has a value above 1/n of its dtype's range: without
suspects no sum can overflow. Suspects are rejected if they are few, and far above the typical
upload. Otherwise the dtype is too small for ordinary values, which only the operator can mend.
"""

import statistics
from collections.abc import Collection, Mapping
from typing import TypeVar

import numpy as np

from fedbeam.checkpoints import Checkpoint, Tensors
from fedbeam.engine.aggregation import Aggregation
from fedbeam.errors import RoundError

_ALWAYS_FEW = 3
_FAR_ABOVE = 16

_Key = TypeVar("_Key")

Peak = tuple[float, str]
"""An update's largest value as a share of the dtype's range, and the tensor that has it."""


def peak(
    aggregation: Aggregation, overflowed: Collection[str], update: Checkpoint, accumulated: Tensors
) -> Peak:
    """`accumulated` is what the graph's accumulators hold with this update alone."""
    terms = [term for term in aggregation.terms if term.total.name in overflowed]
    peaks = []
    for term in terms:
        weight = float(update.tensor(term.weight)) if term.weight else 1.0
        share = _share(update.tensor(term.source.name), term.total.dtype)
        peaks.append((weight * share, term.source.name))
    if len(terms) < len(overflowed):
        peaks += [(_share(values, values.dtype), name) for name, values in accumulated.items()]
    return max(peaks, default=(0.0, ""))


def blame(
    aggregation: Aggregation, overflowed: Collection[str], peaks: Mapping[_Key, Peak], listed: int
) -> dict[_Key, str]:
    """Returns the uploads to reject, with the reason for each."""
    others = [share for share, _ in peaks.values() if share <= 1 / listed]
    if others and len(peaks) - len(others) <= max(_ALWAYS_FEW, len(peaks) // 2):
        bar = max(1 / listed, _FAR_ABOVE * statistics.median_low(others))
        if guilty := {key: name for key, (share, name) in peaks.items() if share > bar}:
            return {
                key: f"{name} is so large that its sum overflows" for key, name in guilty.items()
            }
    terms = {term.total.name: term for term in aggregation.terms}
    names = [
        f"{terms[n].source.name} ({terms[n].total.dtype})" if n in terms else n for n in overflowed
    ]
    wraps = all(
        n in terms and terms[n].may_wrap and terms[n].total.dtype.kind in "iu" for n in overflowed
    )
    raise RoundError(
        f"The sum of {', '.join(sorted(names)[:5])} overflows, and no few uploads are to blame. "
        "Use a plan with a wider dtype, or fewer clients in a round"
        + (", or start the run with --wrap-integers." if wraps else ".")
    )


def _share(values: np.ndarray, dtype: np.dtype) -> float:
    largest = np.iinfo(dtype).max if dtype.kind in "iu" else np.finfo(dtype).max
    magnitudes = abs(values.astype(np.result_type(values, float)))
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes))) / float(largest)
