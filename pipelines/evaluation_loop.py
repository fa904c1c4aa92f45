"""Evaluates every few rounds while a run trains, for `simulate`, `watch` and `serve`."""

import concurrent.futures
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator

from fedbeam.errors import BudgetError, FedbeamError, UsageError
from fedbeam.pipelines.evaluate import Evaluate, check_evaluation_plan, evaluate, require_model
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.runs.evaluations import Evaluation
from fedbeam.runs.history import RoundResult
from fedbeam.runs.run import Run
from fedbeam.steps.sources import Source
from fedbeam.storage import Location, StorageOptions
from fedbeam.user_code import summarize_error

OnRound = Callable[[RoundResult], None]
OnEvaluation = Callable[[Evaluation], None]


@dataclasses.dataclass(frozen=True)
class EvaluationLoop:
    """What to evaluate, and how often. With no function and no plan, it does nothing.

    A mistake in the arguments raises at once. Any later failure is only a warning.
    """

    run: Run
    function: Evaluate | None
    plan: Source | None
    data: Location | None
    every: int | None
    options: BeamOptions
    storage_options: StorageOptions
    on_evaluation: OnEvaluation
    on_warning: Callable[[str], None]

    def __post_init__(self) -> None:
        given = [each is not None for each in (self.function, self.plan, self.data)]
        if not any(given) and self.every is None:
            return
        if given not in ([True, False, False], [False, True, True]):
            raise UsageError(
                "To evaluate while training, give --evaluate with a function, or else "
                "--evaluate-plan with --evaluate-data."
            )
        require_model(self.run)
        if self.every is not None and self.every < 1:
            raise UsageError(f"Cannot evaluate every {self.every} rounds. Give 1 or more.")
        if self.plan is not None and self.data is not None:
            check_evaluation_plan(self.run, self.plan, self.data, self.storage_options)
        elif not callable(self.function):
            raise UsageError(
                f"--evaluate names a {type(self.function).__name__}. Give a function of the "
                "weights, or a plan with --evaluate-plan."
            )

    def after(self, round: int) -> None:
        """Evaluates a committed round, if it is due."""
        if not self._is_due(round):
            return
        try:
            (evaluation,) = evaluate(
                self.run.folder,
                self.plan,
                self.data,
                round,
                self.options,
                function=self.function,
                storage_options=self.storage_options,
                on_warning=self.on_warning,
            )
        except Exception as error:  # Training matters more, whatever went wrong.
            cause = error if isinstance(error, FedbeamError) else f"{summarize_error(error)}."
            self.on_warning(f"Round {round} has no evaluation. {cause}")
        else:
            self.on_evaluation(evaluation)

    @contextlib.contextmanager
    def in_background(self, on_round: OnRound, stop: threading.Event | None) -> Iterator[OnRound]:
        """Yields an `on_round` that also queues evaluations, so that no client waits for one.

        The block ends by finishing them. Once `stop` is set, all but the newest are dropped.
        """
        newest, failures = 0, []

        def work(round: int) -> None:
            if round == newest or not (stop and stop.is_set()):
                try:
                    self.after(round)
                except (
                    BaseException
                ) as error:  # It comes from a callback, so the caller must see it.
                    failures.append(error)

        def report_and_queue(result: RoundResult) -> None:
            nonlocal newest
            on_round(result)
            if failures:
                raise failures[0]
            if self._is_due(result.round):
                newest = result.round
                thread.submit(work, newest)

        thread = concurrent.futures.ThreadPoolExecutor(1, "fedbeam-evaluate")
        try:
            yield report_and_queue
            thread.shutdown()
        except BudgetError:  # The run has come to its end, and its last model matters most.
            thread.shutdown()
            raise
        finally:
            thread.shutdown(cancel_futures=True)
        if failures:
            raise failures[0]

    def _is_due(self, round: int) -> bool:
        is_wanted = self.function is not None or self.plan is not None
        return is_wanted and round % (self.every or 1) == 0
