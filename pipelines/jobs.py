"""Runs a pipeline on the runner that the options name."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from fedbeam.errors import FedbeamError, JobError
from fedbeam.ledger.run import Run
from fedbeam.pipelines.options import BeamOptions, parse_options

Progress = Callable[[int, int], None]
"""Called now and then with how many parts are done, and how many there are."""

_DIRECT_RUNNERS = ("", "direct", "switchingdirect", "fnapi")
# Below this, threads spend more time handing over the GIL than they save.
_THREADED_UPDATE_BYTES = 256 << 10
_WORKERS_BYTES = 4 << 30


class Launcher:
    """Checks the options when it is made, so that a mistake shows before any work is done."""

    def __init__(self, options: BeamOptions = None) -> None:
        self._options = parse_options(options)
        runner = self._options.view_as(StandardOptions).runner or ""
        self.is_direct = runner.lower().removesuffix("runner") in _DIRECT_RUNNERS

    def run(self, job: beam.PTransform, *, name: str, workers: int) -> None:
        """Waits for the job. `workers` is how many threads suit it on the DirectRunner."""
        _quieten_beam()
        options = parse_options(self._options)
        direct = options.view_as(DirectOptions)
        if self.is_direct and "direct_num_workers" not in options.get_all_options(
            drop_default=True
        ):
            direct.direct_num_workers = workers
        try:
            # By name, the DirectRunner would first try to download Prism.
            pipeline = beam.Pipeline(FnApiRunner() if self.is_direct else None, options)
            _ = pipeline | name >> job
            pipeline.run().wait_until_finish()
        except Exception as error:  # Each runner has its own way to wrap what a step raised.
            raise _explain(name, error) from error


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def fold_workers(run: Run, shards: int) -> int:
    """How many threads should fold this run's shards on one machine."""
    size = run.info.plan.update_bytes
    if size < _THREADED_UPDATE_BYTES and run.folder.is_local:
        return 1
    return max(min(cores(), shards, max(2, _WORKERS_BYTES // (4 * size + 1))), 1)


@contextlib.contextmanager
def reporting(progress: Progress | None, done: Callable[[], int], total: int) -> Iterator[None]:
    """Workers may be anywhere, so progress is read from what they have stored."""
    if progress is None:
        yield
        return
    stop = threading.Event()

    def poll() -> None:
        pause = 0.1
        while not stop.wait(pause):
            with contextlib.suppress(FedbeamError):
                progress(done(), total)
            pause = min(pause * 1.05, 10)

    progress(0, total)
    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    progress(total, total)


def _quieten_beam() -> None:
    """Beam logs a traceback for each error that it also raises."""
    logger = logging.getLogger("apache_beam")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.CRITICAL)


def _explain(name: str, error: BaseException) -> FedbeamError:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, FedbeamError):
            return type(cause)(str(cause).partition(" [while running ")[0])
        cause = cause.__cause__ or cause.__context__
    last_line = (str(error).strip().splitlines() or [type(error).__name__])[-1]
    return JobError(f"The job {name} failed: {last_line}. It is safe to run it again.")
