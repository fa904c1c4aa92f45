"""Whether a plan would take a file. Only a plan on the graph path needs TensorFlow for that."""

import dataclasses
from collections.abc import Collection
from typing import Literal

from fedbeam.checkpoints.tensors import require_specs
from fedbeam.engine.plans import Plan
from fedbeam.engine.validation import validate
from fedbeam.errors import DataError
from fedbeam.formats.update import open_upload
from fedbeam.runs.config import Settings
from fedbeam.steps.tasks import plan_task


@dataclasses.dataclass(frozen=True)
class Acceptance:
    role: Literal["upload", "savepoint"]
    accepted: bool
    reason: str | None
    unchecked: list[str]
    """The secure tensors whose bounds lie in a round's state, not in the plan."""


def judge(plan: Plan, data: bytes, names: Collection[str]) -> Acceptance:
    """Returns the plan's verdict. `names`, the file's tensors, tell a savepoint from an upload."""
    is_state = any(name.partition("/")[0] == "server" for name in names)
    is_upload = not is_state or any(name in names for name in plan.aggregation.inputs)
    reason = None
    try:
        if is_upload:
            validate(plan_task(plan, Settings(1, plan.phase)).validator(True), data)
        else:
            require_specs(open_upload(data).specs, plan.state.values())
    except DataError as error:
        reason = str(error)
    if not is_upload:
        return Acceptance("savepoint", reason is None, reason, [])
    return Acceptance("upload", reason is None, reason, plan.aggregation.bounded_by_state)
