"""What a plan does with its updates, described alike for both server phases."""

import collections
import dataclasses
import functools
from typing import Any, Literal

import numpy as np

from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.checkpoints.tensors import LARGE_BYTES
from fedbeam.checkpoints.tiles import TILE_DTYPE
from fedbeam.errors import PlanError

# Room for tensors that the plan does not read, and for those whose size it leaves open.
_SPARE_BYTES = 8 << 20
_OPEN_ENDED_BYTES = 64 << 20
_GROUP_BYTES = 512 << 10
_VARINT_BYTES = {"bool": 1, "uint8": 2, "uint16": 3, "float16": 3}


@dataclasses.dataclass(frozen=True)
class SecureSum:
    """The bound that a secure sum sets on one client's input."""

    kind: Literal["bit width", "maximum input", "modulus"]
    parameter: int | str
    """The number, or the name of the tensor of the intermediate state that holds it."""

    @property
    def maximum(self) -> int:
        number = int(self.parameter)
        if self.kind == "bit width":
            return (1 << min(max(number, 0), 64)) - 1
        return number - 1 if self.kind == "modulus" else number

    @property
    def modulus(self) -> int | None:
        return int(self.parameter) if self.kind == "modulus" else None


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """A sum, minimum or maximum of the tensor `source`. A partial stores it as `total`."""

    kind: Literal["sum", "min", "max"]
    source: TensorSpec
    total: TensorSpec
    start: np.ndarray = dataclasses.field(compare=False)
    weight: str | None = None
    """The scalar of the same update that multiplies the source."""
    secure: SecureSum | None = None
    may_wrap: bool = True
    """Whether `--wrap-integers` applies to it."""
    wraps: bool = False
    """Whether it wraps around in this round, where it would otherwise overflow."""

    @classmethod
    def of(cls, kind: Any, source: TensorSpec, total: TensorSpec, **more: Any) -> "Accumulator":
        """Returns one that starts at the identity of its operation, such as zero for a sum."""
        dtype = total.dtype
        whole = dtype.kind in "iu"
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if whole else (-np.inf, np.inf)
        start = np.array({"sum": 0, "min": high, "max": low}[kind], dtype)
        return cls(kind, source, total, np.broadcast_to(start, total.known_shape or ()), **more)


@dataclasses.dataclass(frozen=True)
class Delta:
    """A part of an update that changes the model."""

    tensors: tuple[str, ...]
    variables: tuple[str, ...] = ()
    """The graph's accumulators that hold the parts which only it can decode."""
    weight: str | None = None
    """The scalar of the same update that the client has multiplied it by."""


@dataclasses.dataclass(frozen=True)
class Meaning:
    """What the tensors of a plan's updates stand for."""

    counts: tuple[str, ...] = ()
    """The weights and example counts."""
    deltas: tuple[Delta, ...] = ()
    """Empty if the plan trains no model."""
    clipped: bool = False
    """Whether clients clip the one delta to a norm that the state may hold."""


@dataclasses.dataclass(frozen=True)
class Aggregation:
    """What a plan does with its updates."""

    inputs: dict[str, TensorSpec]
    """The tensors that an update must hold."""
    accumulators: tuple[Accumulator, ...]
    graph_reason: str | None = None
    """Why shards must run the plan's graph, or None if the accumulators do all the work."""
    max_upload_bytes: int | None = None
    meaning: Meaning = Meaning()
    masked: tuple[str, ...] = ()
    """The inputs that arrive only as totals, from secure aggregation."""

    @property
    def upload_limit(self) -> int:
        """The most bytes that an upload may have, before or after gunzipping."""
        if self.max_upload_bytes is not None:
            return self.max_upload_bytes
        specs = self.inputs.values()
        open_ended = any(spec.size is None or spec.dtype.kind == "O" for spec in specs)
        stored = sum((spec.size or 0) * _most_bytes(spec.dtype) for spec in specs)
        return 2 * stored + (_OPEN_ENDED_BYTES if open_ended else _SPARE_BYTES)

    @property
    def update_bytes(self) -> int:
        """An update's size in memory, less the tensors of unknown size."""
        return sum(spec.known_bytes for spec in self.inputs.values())

    @functools.cached_property
    def delta_of(self) -> dict[str, int]:
        """For each tensor that is part of a delta, that delta's number."""
        return {name: n for n, delta in enumerate(self.meaning.deltas) for name in delta.tensors}

    @functools.cached_property
    def large(self) -> list[Accumulator]:
        """The plain sums of large float32 tensors that are used in no other way, by name."""
        uses = collections.Counter(each.source.name for each in self.accumulators)
        large = [
            each
            for each in self.accumulators
            if each.kind == "sum" and not each.weight and uses[each.source.name] == 1
            if each.source.known_bytes >= LARGE_BYTES
            # Streaming gives one norm for all of them, so they must belong to one delta.
            if not self.delta_of or self.delta_of.get(each.source.name) == 0
            if each.source.dtype == each.total.dtype == TILE_DTYPE
        ]
        return sorted(large, key=lambda each: each.source.name)

    @functools.cached_property
    def groups(self) -> list[list[Accumulator]]:
        """The other accumulators. The tensors of a group are joined, and added in one call."""
        large = {each.total.name for each in self.large}
        groups: dict[tuple, list[Accumulator]] = collections.defaultdict(list)
        sizes: collections.Counter[tuple] = collections.Counter()
        for each in (each for each in self.accumulators if each.total.name not in large):
            size = each.source.known_bytes
            alike = (each.kind, each.source.dtype, each.total.dtype, each.weight, each.secure)
            delta = self.delta_of.get(each.source.name)
            key = (*alike, each.wraps, delta, size >= LARGE_BYTES and each.total.name)
            groups[key, sizes[key] // _GROUP_BYTES].append(each)
            sizes[key] += size
        return list(groups.values())

    @functools.cached_property
    def for_merging(self) -> "Aggregation":
        """The aggregation that combines partials as this one combines updates."""
        merging = tuple(
            Accumulator.of(each.kind, each.total, each.total, secure=each.secure, wraps=each.wraps)
            for each in self.accumulators
        )
        return Aggregation({each.source.name: each.source for each in merging}, merging)

    @property
    def bounded_by_state(self) -> list[str]:
        """The secure inputs whose bounds lie in a round's intermediate state, not in the plan."""
        secure = ((each.source.name, each.secure) for each in self.accumulators if each.secure)
        return [name for name, bound in secure if isinstance(bound.parameter, str)]

    def for_round(
        self, state: Tensors | None, wrap_integers: bool, max_upload_bytes: int | None
    ) -> "Aggregation":
        """Returns a copy with a round's settings. With no `state`, its bounds are left out."""
        accumulators = tuple(
            dataclasses.replace(a, secure=_bound(a, state), wraps=wrap_integers and a.may_wrap)
            for a in self.accumulators
        )
        return dataclasses.replace(
            self, accumulators=accumulators, max_upload_bytes=max_upload_bytes
        )


def _bound(accumulator: Accumulator, state: Tensors | None) -> SecureSum | None:
    """Returns a secure sum's bound as a number, which it looks up in the state if need be."""
    secure = accumulator.secure
    if secure is None or not isinstance(secure.parameter, str):
        return secure
    if state is None:
        return None
    if secure.parameter not in state or state[secure.parameter].size != 1:
        raise PlanError(
            f"The plan's intermediate state has no scalar {secure.parameter}, the {secure.kind} "
            f"of {accumulator.source.name}. Build the plan again."
        )
    return SecureSum(secure.kind, int(state[secure.parameter].item()))


def _most_bytes(dtype: np.dtype) -> int:
    """Returns the most bytes that one value takes in a checkpoint."""
    return _VARINT_BYTES.get(dtype.name, 10 if dtype.kind == "i" else dtype.itemsize)
