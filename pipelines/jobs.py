"""Runs a pipeline on the runner that the options name."""

import contextlib
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PortableOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.runner import create_runner

from fedbeam.errors import FedbeamError, JobError, UsageError
from fedbeam.ledger.run import Run
from fedbeam.pipelines import dataflow_jobs
from fedbeam.pipelines.job_contents import JobContents
from fedbeam.pipelines.options import BeamOptions, parse_options, require_runner
from fedbeam.storage import Folder

Progress = Callable[[int, int], None]
"""Called now and then with how many parts are done, and how many there are."""

_DIRECT_RUNNERS = ("", "direct", "switchingdirect", "fnapi")
_OTHER_LOCAL_RUNNERS = ("bundlebaseddirect", "prism")
# Below this, threads spend more time handing over the GIL than they save.
_THREADED_UPDATE_BYTES = 256 << 10
# Small uploads in a bucket keep a thread waiting, not working.
_WAITING_THREADS = 4
_WORKERS_BYTES = 4 << 30


class Launcher:
    """Checks the options when it is made, so that a mistake shows before any work is done."""

    def __init__(self, options: BeamOptions = None) -> None:
        self._options = parse_options(options)
        runner = self._options.view_as(StandardOptions).runner or ""
        self._runner = runner if isinstance(runner, str) else type(runner).__name__
        self._kind = self._runner.rpartition(".")[2].lower().removesuffix("runner")
        self.is_direct = self._kind in _DIRECT_RUNNERS
        self.is_dataflow = self._kind == "dataflow"
        self.starts_jobs = not self.is_dataflow or dataflow_jobs.starts_job(self._options)
        if self.is_dataflow:
            require_runner("apache_beam.runners.dataflow.internal.apiclient", "dataflow")
            dataflow_jobs.check(self._options)
        elif self._kind == "dask":
            require_runner("fedbeam.pipelines.dask_jobs", "dask")
        elif not self.is_direct and isinstance(runner, str):
            try:
                create_runner(runner)
            except (ValueError, ImportError, AttributeError):
                raise UsageError(
                    f"There is no runner {runner}. Give DirectRunner, DaskRunner or DataflowRunner."
                ) from None

    def require_reachable(self, *folders: Folder) -> None:
        """Every job is checked when it starts. Call this to refuse before preparing one."""
        for folder in () if self.is_direct else folders:
            if folder.url.startswith("memory://") or (folder.is_local and not self._is_local()):
                raise UsageError(
                    f"{folder} is local to this machine, so the workers of the {self._runner} "
                    "cannot reach it. Copy it to a bucket and give its URL, or leave out --runner."
                )

    def require_start(self) -> None:
        if not self.starts_jobs:
            raise UsageError(
                "With --dry_run or --template_location no job runs, so there would be no result. "
                "Use them only with `fedbeam round`, or with `submit_round` in Python."
            )

    def run(self, job: beam.PTransform, *, name: str, workers: int) -> None:
        """Waits for the job. `workers` is how many threads suit it on the DirectRunner."""
        self.require_start()
        with _explained(name):
            if self.is_dataflow:
                submitted = self.submit(job, name=name)
                print(f"Waiting for {submitted.name}: {submitted.url}", file=sys.stderr, flush=True)
                submitted.wait()
                return
            options = parse_options(self._options)
            if self.is_direct:
                direct = options.view_as(DirectOptions)
                if not self._sets_workers(direct):
                    direct.direct_num_workers = workers
            else:
                self.require_reachable(*JobContents.of(job).folders)
            if self._kind == "dask":
                from fedbeam.pipelines import dask_jobs

                dask_jobs.run(job, name, options)
                return
            # By name, the DirectRunner would first try to download Prism.
            pipeline = beam.Pipeline(FnApiRunner() if self.is_direct else None, options)
            _ = pipeline | name >> job
            pipeline.run().wait_until_finish()

    def submit(self, job: beam.PTransform, *, name: str) -> dataflow_jobs.DataflowJob:
        """Hands the job to Dataflow, and does not wait."""
        contents = JobContents.of(job)
        self.require_reachable(*contents.folders)
        with _explained(name):
            return dataflow_jobs.submit(job, name, parse_options(self._options), contents)

    def _is_local(self) -> bool:
        if self._kind == "dask":
            from fedbeam.pipelines import dask_jobs

            return dask_jobs.is_on_this_machine(self._options)
        loopback = self._options.view_as(PortableOptions).environment_type == "LOOPBACK"
        return self._kind in _OTHER_LOCAL_RUNNERS or (loopback and not self.is_dataflow)

    @staticmethod
    def _sets_workers(direct: DirectOptions) -> bool:
        flags = direct._flags or ()
        return direct.direct_num_workers != 1 or any("--direct_num_workers" in f for f in flags)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def fold_workers(run: Run, shards: int) -> int:
    """How many threads should fold this run's shards on one machine."""
    size = run.info.plan.update_bytes
    if size < _THREADED_UPDATE_BYTES:
        return 1 if run.folder.is_local else max(min(shards, _WAITING_THREADS), 1)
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


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    # Beam logs a traceback for each error that it also raises.
    if (logger := logging.getLogger("apache_beam")).level == logging.NOTSET:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    except Exception as error:  # Each runner has its own way to wrap what a step raised.
        raise _explain(name, error) from error


def _explain(name: str, error: BaseException) -> FedbeamError:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, FedbeamError):
            return type(cause)(str(cause).partition(" [while running ")[0])
        cause = cause.__cause__ or cause.__context__
    refusal = re.search(r'"message":\s*"(.*?)\.?"[,\s}]', str(getattr(error, "content", "")))
    lines = [refusal[1]] if refusal else str(error).strip().splitlines()
    last_line = (lines or [type(error).__name__])[-1]
    return JobError(f"The job {name} failed: {last_line}. It is safe to run it again.")
