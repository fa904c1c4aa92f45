"""Says whether a plan can run, and what a run of it would spend."""

import dataclasses

from fedbeam.engine.plans import Plan
from fedbeam.engine.plans.check import PlanReport, check_plan, check_savepoint
from fedbeam.errors import CheckpointError
from fedbeam.privacy.accounting import Ledger, Total
from fedbeam.privacy.seeds import Seed
from fedbeam.runs.config import Settings
from fedbeam.steps.settings import make_settings
from fedbeam.steps.sources import Source, find_checkpoint, read_plan, read_source
from fedbeam.steps.spending import next_event
from fedbeam.steps.tasks import plan_task, state_files
from fedbeam.storage import StorageOptions

_ROUNDS = (1, 10, 100, 1000)


@dataclasses.dataclass(frozen=True)
class CheckedPlan(PlanReport):
    """A plan's report, with its privacy if it has noise and its checkpoint was found."""

    analytics: bool
    privacy: Total | None = None
    """The total of a new run."""
    spent_after: dict[int, tuple[float, float]] = dataclasses.field(default_factory=dict)
    """The epsilon and delta after some numbers of rounds."""


def check(
    plan: Source,
    *,
    phase: str | None = None,
    checkpoint: Source | None = None,
    delta: float | None = None,
    max_epsilon: float | None = None,
    max_participations: int | None = None,
    storage_options: StorageOptions = None,
) -> CheckedPlan:
    """Returns a description of a plan, with the fields of `fedbeam check --json`.

    Args:
        plan: A path, a URL, or the plan itself as bytes or a message.
        phase: The server phase, "v1" or "v2"; by default the latest that the plan has.
        checkpoint: The state that tells what a plan with noise spends; by default the
            initial.ckpt beside the plan.
        delta, max_epsilon, max_participations: As for `init_run`, to see what they would allow.
        storage_options: Arguments for the fsspec file system.

    Raises:
        PlanError: The plan cannot run. The message says why.
    """
    opened = read_plan(plan, phase, storage_options)
    report = CheckedPlan(**vars(check_plan(opened)), analytics=opened.is_analytics)
    budget = {"delta": delta, "max_epsilon": max_epsilon, "max_participations": max_participations}
    given = {name: value for name, value in budget.items() if value is not None}
    settings = make_settings(given | {"min_clients": 1, "clear_secure_sums": True}, False, Ledger())
    source = find_checkpoint(plan, checkpoint, storage_options) if report.noise else None
    if source is None:
        return report
    state, name = read_source(source, "checkpoint", storage_options)
    try:
        total, spent_after = _forecast(opened, state, name, settings)
    except CheckpointError:
        if checkpoint is not None:
            raise
        return report  # The checkpoint beside the plan is another plan's.
    return dataclasses.replace(report, privacy=total, spent_after=spent_after)


def _forecast(
    plan: Plan, checkpoint: bytes, name: str, settings: Settings
) -> tuple[Total, dict[int, tuple[float, float]]]:
    """Returns a new run's privacy total, and its epsilon and delta after some numbers of rounds."""
    state = state_files(plan.prepare(check_savepoint(plan, checkpoint, name), Seed.draw()))
    event, limit = next_event(plan_task(plan, settings), state), settings.max_participations
    total = Ledger().total(event, settings.delta, settings.max_epsilon, limit)
    return total, {
        rounds: Ledger().add(event, limit, rounds).bound(settings.delta)
        for rounds in (() if total.no_bound else _ROUNDS)
    }
