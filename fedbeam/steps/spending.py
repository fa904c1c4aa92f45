"""What a run has spent of its clients' privacy, and whether it may spend more.

A round's commit holds the whole ledger, so the one write that releases the round also spends it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from fedbeam.compression import Buffer
from fedbeam.errors import BudgetError, CorruptRunError, UsageError
from fedbeam.privacy.accounting import NO_NOISE, Event, Ledger, Total, round_up
from fedbeam.runs import lineage, participations, paths
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.records import Commit, Files, Spending
from fedbeam.runs.run import Run
from fedbeam.storage import Folder

if TYPE_CHECKING:
    from fedbeam.runs.attempts import Attempt, FoldedRound
    from fedbeam.steps.tasks import Task

_LOST = Event.unbounded("the records of some of its rounds are gone, or its parent is")


def read_total(run: Run, head: Commit | None = None) -> Total | None:
    """Returns what the run has spent and has left, or `None` if it adds no noise."""
    config = run.config()
    if not config.task.noise:
        return None
    head = head or run.head()
    if head.spent and head.config == config:
        return head.spent.total
    change = run.change(config.revision) if config.revision else None
    if change and change.total and change.round == head.round + 1:
        return change.total
    event = _read_event(run, config, run.inputs(head.round + 1, config).files)
    return total_of(read_ledger(run, head), event, config)


def total_of(ledger: Ledger, next: Event, config: RoundConfig) -> Total:
    settings = config.settings
    return ledger.total(next, settings.delta, settings.max_epsilon, settings.max_participations)


def require_budget(run: Run, round: int) -> None:
    """Raises BudgetError if this round is the open one, and would pass the run's budget."""
    if run.config().settings.max_epsilon is not None:
        total = read_total(run, run.commit(round - 1))
        if total and total.rounds_left == 0 and not run.is_committed(round):
            raise _over_budget(run, round, total)


def require_usable_budget(total: Total, what: str, is_new: bool) -> None:
    """Raises UsageError for a budget that cannot be kept, or that a new run cannot use."""
    if total.max_epsilon is not None and total.no_bound:
        raise UsageError(
            f"{what} has no known epsilon, as {total.no_bound}. So --max-epsilon cannot be kept. "
            "Leave it out."
        )
    if is_new and total.rounds_left == 0:
        raise UsageError(
            f"{what} would pass the budget, epsilon {total.max_epsilon:g} at delta "
            f"{total.delta:g}, in its first round. Raise --max-epsilon or --delta, or add noise."
        )


def spend(
    attempt: "Attempt", task: "Task", outputs: Mapping[str, Buffer], folded: "FoldedRound"
) -> Spending:
    """Returns the run's spending after this round, for its commit, or raises BudgetError."""
    run, round, config = attempt.run, attempt.round, attempt.config
    previous, settings = run.commit(round - 1), config.settings
    event, before = task.event(reader(run, attempt.inputs)), read_ledger(run, previous)
    ledger = before.add(event, settings.max_participations)
    if settings.max_epsilon and not ledger.is_within(settings.max_epsilon, settings.delta):
        raise _over_budget(run, round, total_of(before, event, config))
    table = previous.spent.participations if previous.spent else None
    if settings.max_participations:
        table = participations.add(run, round, folded.paths)
    elif table:  # The limit may come back.
        table = participations.write(run.folder, round, participations.read(run, table))
    total = total_of(ledger, next_event(task, outputs), config)
    return Spending(total, ledger, dataclasses.replace(event, not_covered=()), table)


def next_event(task: "Task", state: Mapping[str, Buffer]) -> Event:
    """Returns what a round that starts from these files would spend."""
    return task.event(lambda name: state.get(name, b""))


def inherit(parent: Run, config: RoundConfig, next: Event, folder: Folder, first: int) -> Spending:
    """Returns what a fork starts from: all that its parent has released, in any round."""
    ledger, table = Ledger().add(_LOST), None
    # A listing, since `last_round` raises if a commit is lost, and forking is the remedy for that.
    found = paths.numbers(parent.folder.children(paths.ROUNDS))
    for round in reversed(found or [parent.info.first_round]):
        with contextlib.suppress(CorruptRunError):
            commit = parent.commit(round)
            ledger = read_ledger(parent, commit)
            if commit.spent and commit.spent.participations:
                counts = participations.read(parent, commit.spent.participations)
                table = participations.write(folder, first, counts)
            if unread := found and found[-1] - round:
                is_alike = commit.config == parent.config() and commit.config.task == config.task
                ledger = ledger.add(next if is_alike else _LOST, rounds=unread)
            break
        ledger = Ledger().add(_LOST)
    return Spending(total_of(ledger, next, config), ledger, participations=table)


def read_ledger(run: Run, commit: Commit) -> Ledger:
    """Returns all that was released up to a commit."""
    if commit.spent:
        return commit.spent.ledger
    if commit.config.task.noise:
        return _rebuild_ledger(run, commit)
    return Ledger().add(NO_NOISE) if commit.round or run.info.parent else Ledger()


def _rebuild_ledger(run: Run, last: Commit) -> Ledger:
    """Returns the ledger of a run of format 1, whose commits hold none.

    A plan keeps its noise multiplier from round to round, so one savepoint tells of every round
    since the last import.
    """
    ledger = Ledger()
    if run.info.parent:
        parent = next(lineage.ancestors(run), None)
        ledger = read_ledger(parent, parent.head()) if parent else ledger.add(_LOST)
    event = None
    for round in range(last.round, run.info.first_round, -1):
        commit = run.commit(round)
        try:
            event = event or _read_event(run, commit.config, commit.outputs)
        except CorruptRunError:
            event = _LOST
        ledger, event = ledger.add(event), None if commit.imported else event
    return ledger


def _read_event(run: Run, config: RoundConfig, state: Files) -> Event:
    from fedbeam.steps.tasks import load_task  # Most callers need no plan, and must be quick.

    return load_task(run, config, 0, None).event(reader(run, state))


def reader(run: Run, files: Files) -> Callable[[str], Buffer]:
    """Returns a function that reads these files by name, and gives no bytes for any other."""
    return lambda name: run.read(files[name]) if name in files else b""


def _over_budget(run: Run, round: int, total: Total) -> BudgetError:
    if total.epsilon is None:
        return BudgetError(
            f"Round {round} of {run} does not run: it has a privacy budget but no known epsilon, "
            f"as {total.no_bound}. Mend that, or lift the budget with `fedbeam configure`."
        )
    if total.limited_by_delta:
        return BudgetError(
            f"The privacy budget of {run} is spent: with round {round}, the rounds' deltas would "
            "add up to more than its --delta. To go on, raise that with `fedbeam configure`."
        )
    return BudgetError(
        f"The privacy budget of {run} is spent: epsilon is {round_up(total.epsilon, 4):g}, and "
        f"round {round} would pass the budget of {total.max_epsilon:g} at delta {total.delta:g}. "
        "Export what the run has learned, or raise the budget with `fedbeam configure`."
    )
