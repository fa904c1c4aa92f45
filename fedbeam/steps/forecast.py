"""What a run of a plan would spend, for `fedbeam check`. Imports TensorFlow."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fedbeam.engine.plans import Plan
from fedbeam.engine.plans.check import PlanReport, check_savepoint
from fedbeam.privacy.accounting import Ledger, Total
from fedbeam.privacy.seeds import Seed
from fedbeam.steps.settings import make_settings
from fedbeam.steps.spending import next_event
from fedbeam.steps.tasks import plan_task, state_files

_ROUNDS = (1, 10, 100, 1000)


@dataclasses.dataclass(frozen=True)
class CheckedPlan(PlanReport):
    """A plan's report, with its privacy if it has noise and its checkpoint is at hand."""

    privacy: Total | None = None
    """The total of a new run."""
    spent_after: dict[int, tuple[float, float]] = dataclasses.field(default_factory=dict)
    """The epsilon and delta after some numbers of rounds."""


def forecast(
    plan: Plan, report: PlanReport, checkpoint: tuple[bytes, str] | None, given: Mapping[str, Any]
) -> CheckedPlan:
    """Adds to a report. `checkpoint` is its content and name, and `given` has `init`'s settings."""
    settings = make_settings(
        {**given, "min_clients": 1, "clear_secure_sums": True}, False, Ledger()
    )
    if checkpoint is None:
        return CheckedPlan(**vars(report))
    state = state_files(plan.prepare(check_savepoint(plan, *checkpoint), Seed.draw()))
    event, limit = next_event(plan_task(plan, settings), state), settings.max_participations
    total = Ledger().total(event, settings.delta, settings.max_epsilon, limit)
    spent = {
        rounds: Ledger().add(event, limit, rounds).bound(settings.delta)
        for rounds in (() if total.no_bound else _ROUNDS)
    }
    return CheckedPlan(**vars(report), privacy=total, spent_after=spent)
