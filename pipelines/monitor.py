"""Follows the open round for a driver: it keeps the metrics current, and tells of a stall."""

import collections
import contextlib
from collections.abc import Callable

from fedbeam.errors import RunError, StorageError
from fedbeam.reporting.health import Health
from fedbeam.runs.history import RoundResult, late_uploads
from fedbeam.runs.records import Commit
from fedbeam.runs.run import Run
from fedbeam.runs.stalls import ROUNDS_COMPARED, commit_time, spell_duration, stall_age, write_stall
from fedbeam.steps.spending import read_total
from fedbeam.text import counted

_SHORTEST_WAIT, _SHORTEST_REPEAT, _LONGEST_REPEAT = 1.0, 60.0, 3600.0


class RoundMonitor:
    """Keeps a driver's metrics current from the open round on, and warns when one stalls.

    Args:
        health: Where the metrics go. With `None`, nothing is read from storage just for a metric.
    """

    def __init__(
        self, run: Run, round: int, goal: int, deadline: float | None, health: Health | None
    ) -> None:
        self._run, self._goal, self._deadline = run, goal, deadline
        self.health, self._is_scraped = health or Health(), health is not None
        self._warn_at = 0.0
        self._last_counted: list[tuple[Commit, int]] = []
        earlier = range(max(run.info.first_round, round - 1 - ROUNDS_COMPARED), round - 1)
        times = (commit_time(run.commit(number)) for number in earlier)
        self._times = collections.deque(times, ROUNDS_COMPARED + 1)
        self._open_after(run.commit(round - 1))

    def committed(self, result: RoundResult) -> None:
        self.health.committed(result)
        self._open_after(result.commit)
        if self._is_scraped:
            self._count_late(result.commit)

    def show_config(self) -> None:
        """Sets the metrics that a change of the run's config can move."""
        with contextlib.suppress(StorageError, RunError):  # Then the last figures stay.
            if self._is_scraped:
                total = read_total(self._run, self._head)
                self.health.set(
                    open_round_goal=max(self._goal, self._run.config().settings.min_clients),
                    privacy_epsilon=total.epsilon if total else None,
                    privacy_max_epsilon=total.max_epsilon if total else None,
                )

    def waiting(self, age: float, uploads: int, on_warning: Callable[[str], None]) -> None:
        """Warns if the round has stalled, and again each time that its wait has doubled."""
        if age < self._warn_at:
            return
        self._warn_at = age + min(max(age, _SHORTEST_REPEAT), _LONGEST_REPEAT)
        self.health.set(open_round_stalled=1)
        least = self._run.config().settings.min_clients
        if self._deadline is None:
            goal = max(self._goal, least)
            needs = f"its goal is {goal:,}. Check the clients, or give a --deadline"
        else:
            needs = f"past its deadline it needs {least:,} good ones. Check the clients"
        on_warning(
            f"Round {self._round} has stalled. After {spell_duration(age)} it has "
            f"{counted(uploads, 'upload')}, and {needs}."
        )
        with contextlib.suppress(StorageError):
            write_stall(self._run, self._round)

    def _open_after(self, commit: Commit) -> None:
        self._round = commit.round + 1
        self._times.append(commit_time(commit))
        usual = stall_age(list(self._times))
        self._warn_at = max(usual if self._deadline is None else self._deadline, _SHORTEST_WAIT)
        self.health.opened(self._round, self._times[-1])
        self._head = commit
        self.show_config()

    def _count_late(self, newest: Commit) -> None:
        """Counts the newest round's late uploads, and any more that the round before has got."""
        for commit, before in [*self._last_counted, (newest, 0)]:
            with contextlib.suppress(StorageError, RunError):  # They may have expired.
                count = max(len(late_uploads(self._run, commit)), before)
                self.health.late.inc(count - before)
                self._last_counted = [(commit, count)]
