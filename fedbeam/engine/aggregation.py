"""What a plan does with its updates, described alike for both server phases."""

import dataclasses
from typing import Literal

import numpy as np

from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.errors import PlanError

# Room for tensors that the plan does not read, and for those whose size it leaves open.
_SPARE_BYTES = 8 << 20
_OPEN_ENDED_BYTES = 64 << 20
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
class Term:
    """One accumulator that fedbeam's own code can keep. A partial stores it as `total`."""

    kind: Literal["sum", "min", "max"]
    source: TensorSpec
    total: TensorSpec
    start: np.ndarray | None = dataclasses.field(default=None, compare=False)
    weight: str | None = None
    """The scalar of the same update that multiplies the source."""
    secure: SecureSum | None = None
    may_wrap: bool = True
    """Whether `--wrap-integers` applies to it."""

    def for_merging(self) -> "Term":
        """The term that combines partials as this one combines updates."""
        return dataclasses.replace(self, source=self.total, start=None, weight=None)


@dataclasses.dataclass(frozen=True)
class Aggregation:
    inputs: dict[str, TensorSpec]
    """The tensors that an update must hold."""
    terms: tuple[Term, ...]
    graph_reason: str | None = None
    """Why the terms are not the whole of it, so that shards must run the plan's graph."""
    shard_accumulators: tuple[str, ...] = ()
    """The float variables beyond the terms that a V1 shard writes."""
    merge_accumulators: tuple[str, ...] = ()
    """The float variables beyond the terms that a V1 merge writes."""
    wrap_integers: bool = False
    max_upload_bytes: int | None = None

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

    @property
    def needs_state(self) -> bool:
        return any(term.secure and isinstance(term.secure.parameter, str) for term in self.terms)

    def with_state(self, state: Tensors) -> "Aggregation":
        """Fills in the bounds that this round's intermediate state holds."""
        return dataclasses.replace(self, terms=tuple(_bind(term, state) for term in self.terms))


def _bind(term: Term, state: Tensors) -> Term:
    if term.secure is None or not isinstance(name := term.secure.parameter, str):
        return term
    if name not in state or state[name].size != 1:
        raise PlanError(
            f"The plan's intermediate state has no scalar {name}, the {term.secure.kind} of "
            f"{term.source.name}. Build the plan again."
        )
    return dataclasses.replace(term, secure=SecureSum(term.secure.kind, int(state[name].item())))


def _most_bytes(dtype: np.dtype) -> int:
    return _VARINT_BYTES.get(dtype.name, 10 if dtype.kind == "i" else dtype.itemsize)
