"""Whether a plan would take a file. Only a plan on the graph path needs TensorFlow for that."""

import dataclasses
from collections.abc import Collection
from typing import Literal

from fedbeam.checkpoints import CheckpointReader
from fedbeam.engine.aggregation import Aggregation
from fedbeam.engine.fold import Folding
from fedbeam.engine.plan import Plan
from fedbeam.errors import DataError
from fedbeam.privacy.seeds import Seed


@dataclasses.dataclass(frozen=True)
class Acceptance:
    role: Literal["upload", "savepoint"]
    accepted: bool
    reason: str | None
    unchecked: list[str]
    """The secure tensors whose bounds lie in a round's state, not in the plan."""


def judge(plan: Plan, data: bytes, names: Collection[str]) -> Acceptance:
    """`names`, the file's tensors, tell a savepoint from an upload."""
    aggregation = without_state_bounds(plan.aggregation)
    is_state = any(name.partition("/")[0] == "server" for name in names)
    is_upload = not is_state or any(name in names for name in aggregation.inputs)
    reason = None
    try:
        if is_upload:
            with Folding(plan, aggregation, Seed.draw()).examiner() as examine:
                examine(data)
        else:
            CheckpointReader(plan.state.values()).open(data)
    except DataError as error:
        reason = str(error)
    if not is_upload:
        return Acceptance("savepoint", reason is None, reason, [])
    unchecked = [t.source.name for t in plan.aggregation.terms if t not in aggregation.terms]
    return Acceptance("upload", reason is None, reason, unchecked)


def without_state_bounds(aggregation: Aggregation) -> Aggregation:
    """The aggregation, less the secure sums' bounds that only a round's state can give."""
    terms = tuple(
        dataclasses.replace(term, secure=None)
        if term.secure and isinstance(term.secure.parameter, str)
        else term
        for term in aggregation.terms
    )
    return dataclasses.replace(aggregation, terms=terms)
