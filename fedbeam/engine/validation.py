"""The `Validator` seam: the checks on one update, for the round, the server and the reports."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.checkpoints.tensors import require_specs, sum_of_squares
from fedbeam.checkpoints.tiles import StreamedCheckpoint
from fedbeam.engine.aggregation import Aggregation
from fedbeam.errors import DataError
from fedbeam.formats.update import Update, UploadReader

_Names = tuple[str, ...]

_ROUNDING = 1e-3
"""The share by which rounding may take a delta past its clip. Half precision gets more."""
_ROOM_IN_A_SUM = 1024
"""With fixed bounds, at least this many updates can be added without overflow."""


class Validator(Protocol):
    """Checks uploads, on one thread. A bad one raises DataError, whose message is the reason."""

    def open(self, upload: Any) -> Update:
        """Returns the update, after checking the file and its tensors' names, dtypes and shapes.

        `upload` is the file's content, or the DataError that reading it came to.
        """

    def check(self, update: Update) -> list[float]:
        """Checks the values, and returns the sizes that the round compares with others'.

        NumPy's warnings should be off.
        """


def validate(validator: Validator, upload: Any) -> Update:
    """Returns the update in an upload, after every check."""
    update = validator.open(upload)
    with np.errstate(all="ignore"):
        validator.check(update)
    return update


class PlanValidator:
    """Checks updates against what a plan does with them.

    `check` returns an update's counts, and then the norm of each of its deltas.

    Args:
        aggregation: The plan's, with the round's settings.
        clips: The norm that clients clip each group of tensors to.
        fixed_bounds: Whether to limit every summed value. A round with noise needs that, as it may
            not compare uploads to find the one that made a sum overflow.
        try_alone: On the graph path, runs the graph on one update.
        thorough: Whether to make the slow checks too, which a fold otherwise makes on its way.
    """

    def __init__(
        self,
        aggregation: Aggregation,
        clips: Mapping[_Names, float],
        fixed_bounds: bool,
        try_alone: Callable[[Update], Tensors] | None,
        thorough: bool,
    ) -> None:
        accumulators, self._inputs = aggregation.accumulators, aggregation.inputs
        self._thorough = thorough
        self._counts, self._deltas = aggregation.meaning.counts, aggregation.meaning.deltas
        needs_graph = thorough or any(delta.variables for delta in self._deltas)
        self._try_alone = try_alone if needs_graph else None
        self._reader = UploadReader(len(self._inputs), aggregation.upload_limit)
        self._checked_specs: dict[int, Mapping[str, TensorSpec]] = {}

        # Tensors are read in the groups that the fold adds, so that each is gathered only once.
        groups = [group for group in aggregation.groups if group[0].kind == "sum"]
        summed = [tuple(each.source.name for each in group) for group in groups]
        self._large = [(each.source.name,) for each in aggregation.large]
        seen = {name for names in self._large + summed for name in names}
        unsummed = [(name,) for name in self._inputs if name not in seen]
        delta_of, counted = aggregation.delta_of, set(self._counts)
        self._measured = [
            (names, delta_of.get(names[0], -1))
            for names in dict.fromkeys(summed + unsummed)
            if names[0] in delta_of or (self._is_float(names) and names[0] in seen)
        ]
        self._unsummed = [names for names in unsummed if self._is_float(names)]
        self._count_places = [
            (names, list(self._places(names, counted)))
            for names in summed + unsummed
            if not counted.isdisjoint(names)
        ]
        # A weight is cast to the dtype of what it multiplies.
        self._weights = sorted(
            {(a.weight, float(np.finfo(a.source.dtype).max)) for a in accumulators if a.weight}
        )
        self._secure = [(each.source.name, each.secure) for each in accumulators if each.secure]
        self._clips = {
            names: clip * clip_allowance(self._inputs[name].dtype for name in names)
            for names, clip in clips.items()
        }
        self._bounds = {
            each.source.name: _largest(each.total.dtype) / _ROOM_IN_A_SUM
            for each in (accumulators if fixed_bounds else ())
            if each.kind == "sum" and each.total.dtype.itemsize >= 4
            if each.source.name not in delta_of and not (each.secure or each.wraps)
        }

    def open(self, upload: Any) -> Update:
        is_open = isinstance(upload, StreamedCheckpoint)
        update = upload if is_open else self._reader.open(upload)
        # Files of one layout share their specs, so those are compared once.
        if id(update.specs) not in self._checked_specs:
            require_specs(update.specs, self._inputs.values())
            if len(self._checked_specs) < 32 and len(update.specs) < 2 * len(self._inputs) + 16:
                self._checked_specs[id(update.specs)] = update.specs
        return update

    def check(self, update: Update) -> list[float]:
        squares = self._check_floats(update)
        counts = self._check_counts(update)
        self._check_bounds(update)
        if self._thorough:
            for name in self._inputs:
                update.tensor(name)  # Integers and strings are checked as they are decoded.
        unpacked = self._run_graph(update)
        sizes = [counts[name] for name in self._counts]
        for delta, own in zip(self._deltas, squares, strict=False):
            for name in delta.variables:
                own += sum_of_squares(unpacked[name].ravel())
            weight = counts[delta.weight] if delta.weight else 1
            sizes.append(math.sqrt(own) / weight if weight else math.inf if own else 0.0)
        for names, clip in self._clips.items():
            is_delta = names == self._deltas[0].tensors
            own = squares[0] if is_delta else sum(sum_of_squares(update.flat((n,))) for n in names)
            if math.sqrt(own) > clip:
                what = "its delta" if is_delta else names[0]
                raise DataError(f"{what} is longer than the norm that the plan's clients clip to")
        return sizes

    def _check_floats(self, update: Update) -> list[float]:
        """Returns the sum of squares of each delta, and then of the other sums."""
        squares = [0.0] * (len(self._deltas) + 1)
        for names, delta in self._measured:
            squares[delta] += sum_of_squares(update.flat(names))
        if isinstance(update, StreamedCheckpoint):
            squares[0] += update.squares
        else:
            for names in self._large:
                squares[0] += sum_of_squares(update.flat(names))
        if not math.isfinite(sum(squares)):
            if isinstance(update, StreamedCheckpoint):
                raise DataError("it holds NaN or infinity")  # A careful fold then names the tensor.
            _require_finite(update, [*self._large, *(names for names, _ in self._measured)])
        for names in self._unsummed:  # A minimum or a maximum may be infinite.
            if np.isnan(update.flat(names)).any():
                raise DataError(f"{names[0]} holds NaN")
        return squares

    def _check_counts(self, update: Update) -> dict[str, float]:
        counts = {}
        for names, places in self._count_places:
            item = update.flat(names).item
            for name, place in places:
                counts[name] = count = item(place)
                if count < 0:
                    raise DataError(f"{name} is negative, though it is a weight or a count")
        return counts

    def _check_bounds(self, update: Update) -> None:
        for name, most in self._weights:
            if float(update.flat((name,))[0]) > most:
                raise DataError(f"the weight {name} is above {most:.6g}, the most for its dtype")
        for name, secure in self._secure:
            values = update.flat((name,))
            if int(values.min(initial=0)) < 0 or int(values.max(initial=0)) > secure.maximum:
                raise DataError(
                    f"{name} is outside 0 to {secure.maximum}, which its {secure.kind} allows"
                )
        for name, most in self._bounds.items():
            values = update.flat((name,))
            if max(float(values.real.max(initial=0)), -float(values.real.min(initial=0))) > most:
                raise DataError(f"{name} is above {most:.3g}, so its sum might overflow")

    def _run_graph(self, update: Update) -> Tensors:
        try:
            return self._try_alone(update) if self._try_alone else {}
        except DataError:
            _require_finite(update, self._unsummed)  # This gives a clearer reason.
            raise

    def _is_float(self, names: _Names) -> bool:
        return self._inputs[names[0]].dtype.kind in "fc"

    def _places(self, names: _Names, wanted: set[str]) -> Iterator[tuple[str, int]]:
        """Yields where each wanted tensor starts in the vector of `names`."""
        starts = itertools.accumulate((self._inputs[name].size or 0 for name in names), initial=0)
        return ((name, at) for name, at in zip(names, starts, strict=False) if name in wanted)


def clip_allowance(dtypes: Iterable[np.dtype]) -> float:
    """Returns the factor by which rounding in these dtypes may take a delta past its clip."""
    epsilons = [float(np.finfo(dtype).eps) for dtype in dtypes if dtype.kind in "fc"]
    return 1 + max(_ROUNDING, 10 * max(epsilons, default=0))


def _largest(dtype: np.dtype) -> float:
    return float(np.iinfo(dtype).max if dtype.kind in "iu" else np.finfo(dtype).max)


def _require_finite(update: Update, groups: Iterable[_Names]) -> None:
    for name in itertools.chain(*groups):
        values = update.tensor(name)
        if not np.isfinite(values).all():
            raise DataError(f"{name} holds {'NaN' if np.isnan(values).any() else 'infinity'}")
