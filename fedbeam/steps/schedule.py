"""When a round is due: at its goal, or past its deadline."""

import time
from collections.abc import Collection

from fedbeam.errors import NotReadyError, UsageError
from fedbeam.runs.run import Run
from fedbeam.runs.stalls import commit_time
from fedbeam.runs.uploads import client_name, count_clients


def check_goal(run: Run, goal: int) -> None:
    if goal < (least := run.config().settings.min_clients):
        raise UsageError(f"The goal {goal} is below the run's --min-clients. Give {least} or more.")


def require_due(
    run: Run,
    round: int,
    uploads: Collection[str],
    exclude: Collection[str],
    goal: int | None,
    deadline: float | None,
) -> None:
    """Raises NotReadyError until the open round meets its goal or its deadline.

    The deadline counts from the commit before, so that it holds for a driver that is started anew
    for each try.
    """
    fresh = set(uploads).difference(run.inputs(round).stale)
    excluded = set(map(client_name, exclude))
    count = count_clients(path for path in fresh if client_name(path) not in excluded)
    awaited = []
    if goal is not None:
        check_goal(run, goal)
        if count >= goal:
            return
        awaited.append(f"its goal of {goal:,}")
    if deadline is not None:
        age = time.time() - commit_time(run.commit(round - 1))
        if max(age, 0) >= deadline:  # Another machine's clock may be ahead.
            return
        awaited.append(f"its deadline, in {deadline - age:,.0f} s")
    raise NotReadyError(
        f"Round {round} of {run} has uploads from {count:,} of its clients, and waits for "
        f"{' or '.join(awaited)}. Run it again later."
    )
