"""The `Validator` seam: the checks on one update, for the round, the server and the reports."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from fedbeam.checkpoints import CheckpointReader, Tensors, TensorSpec
from fedbeam.checkpoints.tensors import require_specs
from fedbeam.checkpoints.tiles import StreamedCheckpoint
from fedbeam.engine.aggregation import Aggregation
from fedbeam.errors import DataError
from fedbeam.formats.update import Update, open_upload

_CACHED_VALUES = 1 << 16


class Validator(Protocol):
    """Checks uploads, on one thread. A bad one raises DataError, whose message is the reason."""

    def open(self, upload: Any) -> Update:
        """Returns the update, after checking the file and its tensors' names, dtypes and shapes.

        `upload` is the file's content, or the DataError that reading it came to.
        """

    def check(self, update: Update) -> None:
        """Checks the values. NumPy's warnings should be off."""


def validate(validator: Validator, upload: Any) -> Update:
    """Returns the update in an upload, after every check."""
    update = validator.open(upload)
    with np.errstate(all="ignore"):
        validator.check(update)
    return update


class PlanValidator:
    """Checks updates against what a plan does with them.

    Args:
        aggregation: The plan's, with the round's settings.
        try_alone: On the graph path, runs the graph on one update.
        thorough: Whether to make the slow checks too, which a fold otherwise makes on its way.
    """

    def __init__(
        self,
        aggregation: Aggregation,
        try_alone: Callable[[Update], Tensors] | None,
        thorough: bool,
    ) -> None:
        accumulators, self._inputs = aggregation.accumulators, aggregation.inputs
        self._limit, self._try_alone = aggregation.upload_limit, try_alone
        self._thorough = thorough
        self._reader = CheckpointReader(len(self._inputs))
        self._fitting: dict[int, Mapping[str, TensorSpec]] = {}
        self._large = [(each.source.name,) for each in aggregation.large]
        self._summed = [
            tuple(each.source.name for each in group)
            for group in aggregation.groups
            if group[0].kind == "sum" and group[0].source.dtype.kind in "fc"
        ]
        summed = {name for names in self._large + self._summed for name in names}
        self._unsummed = [
            (name,)
            for name, spec in self._inputs.items()
            if spec.dtype.kind in "fc" and name not in summed
        ]
        # A weight is cast to the dtype of what it multiplies.
        self._weights = sorted(
            {(a.weight, float(np.finfo(a.source.dtype).max)) for a in accumulators if a.weight}
        )
        self._bounds = [(each.source.name, each.secure) for each in accumulators if each.secure]

    def open(self, upload: Any) -> Update:
        if isinstance(upload, DataError):
            raise upload
        is_open = isinstance(upload, StreamedCheckpoint)
        update = upload if is_open else open_upload(upload, self._limit, self._reader)
        # Files of one layout share their specs, so those are compared once.
        if id(update.specs) not in self._fitting:
            require_specs(update.specs, self._inputs.values())
            if len(self._fitting) < 32 and len(update.specs) < 2 * len(self._inputs) + 16:
                self._fitting[id(update.specs)] = update.specs
        return update

    def check(self, update: Update) -> None:
        for name, most in self._weights:
            if not 0 <= float(update.flat((name,))[0]) <= most:
                raise DataError(f"the weight {name} is negative, NaN or above {most:.6g}")
        for name, secure in self._bounds:
            values = update.flat((name,))
            if int(values.min(initial=0)) < 0 or int(values.max(initial=0)) > secure.maximum:
                raise DataError(
                    f"{name} is outside 0 to {secure.maximum}, which its {secure.kind} allows"
                )
        for names in self._unsummed:  # A minimum or a maximum may be infinite.
            if np.isnan(update.flat(names)).any():
                raise DataError(f"{names[0]} holds NaN")
        _require_finite(update, self._summed)
        if not isinstance(update, StreamedCheckpoint):
            _require_finite(update, self._large)
        elif not math.isfinite(update.squares):
            raise DataError("a large tensor holds NaN, infinity or huge values")
        if self._thorough:
            for name in self._inputs:
                update.tensor(name)  # Integers and strings are checked as they are decoded.
            if self._try_alone:
                try:
                    self._try_alone(update)
                except DataError:
                    _require_finite(update, self._unsummed)  # This gives a clearer reason.
                    raise


def sum_of_squares(vector: np.ndarray) -> float:
    """Returns it in one quick pass. It is finite only if every value is."""
    if vector.flags.aligned and vector.dtype.char in "fd":
        return float(vector.dot(vector))
    wide = np.result_type(vector, np.float32)
    starts = range(0, len(vector), _CACHED_VALUES)
    parts = (vector[start : start + _CACHED_VALUES].astype(wide) for start in starts)
    return sum(float(np.vdot(part, part).real) for part in parts)


def _require_finite(update: Update, groups: Iterable[tuple[str, ...]]) -> None:
    for names in groups:
        if not math.isfinite(sum_of_squares(update.flat(names))):
            for name in names:  # The squares of finite values can overflow too.
                values = update.tensor(name)
                if not np.isfinite(values).all():
                    raise DataError(
                        f"{name} holds {'NaN' if np.isnan(values).any() else 'infinity'}"
                    )
