"""Runs a pipeline on the runner that the options name."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DirectOptions,
    PipelineOptions,
    PortableOptions,
    StandardOptions,
)
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.runner import create_runner

from fedbeam.compat.beam import given_flags, own_settings
from fedbeam.errors import FedbeamError, JobError, UsageError
from fedbeam.pipelines.runners import dataflow
from fedbeam.pipelines.runners.options import BeamOptions, parse_options, require_runner
from fedbeam.runs import paths, records
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.run import Run
from fedbeam.storage import Folder, open_folder
from fedbeam.temporary import private_folder

_DIRECT_RUNNERS = ("", "direct", "switchingdirect", "fnapi")
_OTHER_LOCAL_RUNNERS = ("bundlebaseddirect", "prism")
# Below this, threads spend more time handing over the GIL than they save.
_THREADED_UPDATE_BYTES = 256 << 10
# Small uploads in a bucket keep a thread waiting, not working.
_WAITING_THREADS = 4
_WORKERS_BYTES = 4 << 30
_SPARE_BYTES = 128 << 20


class Launcher:
    """Runs jobs. It checks the options when it is made, so that a mistake shows before any work."""

    @own_settings()
    def __init__(self, options: BeamOptions = None) -> None:
        self._options = parse_options(options)
        runner = self._options.view_as(StandardOptions).runner or ""
        self._runner = runner if isinstance(runner, str) else type(runner).__name__
        self._kind = self._runner.rpartition(".")[2].lower().removesuffix("runner")
        self.is_direct = self._kind in _DIRECT_RUNNERS
        self.is_dataflow = self._kind == "dataflow"
        self.starts_jobs = not self.is_dataflow or dataflow.starts_job(self._options)
        if self.is_dataflow:
            require_runner("apache_beam.runners.dataflow.internal.apiclient", "dataflow")
            dataflow.check(self._options)
        elif self._kind == "dask":
            require_runner("fedbeam.pipelines.runners.dask", "dask")
        elif not self.is_direct and isinstance(runner, str):
            try:
                create_runner(runner)
            except (ValueError, ImportError, AttributeError):
                raise UsageError(
                    f"There is no runner {runner}. Give DirectRunner, DaskRunner or DataflowRunner."
                ) from None

    @property
    @own_settings()
    def local_threads(self) -> int:
        """How many steps of a job may run at once in this very process; 0 if they run in others."""
        direct = self._options.view_as(DirectOptions)
        if not self.is_direct or direct.direct_running_mode == "multi_processing":
            return 0
        return (_names_workers(self._options) and direct.direct_num_workers) or cores()

    @own_settings()
    def threads_in_one_worker(self, wanted: int) -> int | None:
        """Returns how many threads a job's only worker may use; `None` if Beam has several."""
        if self.local_threads and not _names_workers(self._options):
            return wanted
        return 1 if self.local_threads == 1 else None

    def require_reachable(self, *folders: Folder) -> None:
        """Raises unless the workers can reach these folders. Each job asks again when it starts."""
        for folder in () if self.is_direct else folders:
            if folder.url.startswith("memory://") or (folder.is_local and not self._is_local()):
                raise UsageError(
                    f"{folder} is local to this machine, so the workers of the {self._runner} "
                    "cannot reach it. Copy it to a bucket and give its URL, or leave out --runner."
                )

    def require_runnable(self, *folders: Folder) -> None:
        """Raises unless a job on these folders would really run."""
        self.require_reachable(*folders)
        if not self.starts_jobs:
            raise UsageError(
                "With --dry_run or --template_location no job runs, so there would be no result. "
                "Use them only with `fedbeam round`, or with `submit_round` in Python."
            )

    def run(
        self, job: beam.PTransform, *, name: str, workers: int, folders: Sequence[Folder]
    ) -> None:
        """Runs a job, and waits for it.

        Args:
            job: A transform that begins and ends the pipeline.
            name: Its kind and rounds, such as "round-7".
            workers: How many threads suit it on the DirectRunner, unless the options say.
            folders: Those that its workers use, starting with the run's.

        Raises:
            FedbeamError: The one that a step raised, or else a `JobError`.
        """
        self.require_runnable(*folders)
        if self.is_dataflow:
            submitted = self.submit(job, name=name, folders=folders)
            print(f"Waiting for {submitted.name}: {submitted.url}", file=sys.stderr, flush=True)
            with _explained(name):
                submitted.wait()
            return
        with own_settings(), _explained(name):
            options = parse_options(self._options)
            if self.is_direct:
                _run_here(job, options, workers)
            elif self._kind == "dask":
                from fedbeam.pipelines.runners import dask

                dask.run(job, name, options)
            else:
                pipeline = beam.Pipeline(options=options)
                _ = pipeline | name >> job
                pipeline.run().wait_until_finish()

    def submit(
        self, job: beam.PTransform, *, name: str, folders: Sequence[Folder]
    ) -> dataflow.DataflowJob:
        """Hands a job to Dataflow, and does not wait. The arguments are those of `run`."""
        self.require_reachable(*folders)
        with own_settings(), _explained(name):
            return dataflow.submit(job, name, parse_options(self._options), folders)

    @contextlib.contextmanager
    def scratch(self, run: Run, round: int) -> Iterator[Folder]:
        """A private folder that all workers reach. If we are killed, it expires with `round`."""
        if self.is_direct:
            with private_folder() as folder:
                yield open_folder(folder)
            return
        path = paths.scratch(round, records.new_id())
        try:
            yield run.folder / path
        finally:
            run.folder.delete(path)

    @own_settings()
    def _is_local(self) -> bool:
        if self._kind == "dask":
            from fedbeam.pipelines.runners import dask

            return dask.is_on_this_machine(self._options)
        loopback = self._options.view_as(PortableOptions).environment_type == "LOOPBACK"
        return self._kind in _OTHER_LOCAL_RUNNERS or (loopback and not self.is_dataflow)


def cores() -> int:
    """Returns how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def fold_workers(run: Run, config: RoundConfig, shards: int, passes: int = 0) -> int:
    """Returns how many threads should fold this run's shards on one machine."""
    size = config.task.update_bytes
    # Threads that fold small reports would only wait for each other.
    if size < _THREADED_UPDATE_BYTES and (not passes or config.task.analytics):
        return 1 if run.folder.is_local else max(min(shards, _WAITING_THREADS), 1)
    fitting = _WORKERS_BYTES // (4 * max(size, 1))
    if passes:  # They have work for every core, however few the shards.
        return min(cores(), max(fitting, 2))
    if config.settings.model:  # A thread holds two models, and the round keeps to about four.
        fitting = (3 * size + _SPARE_BYTES) // (2 * size)
    return max(min(cores(), shards, fitting), 1)


def _names_workers(options: PipelineOptions) -> bool:
    flagged = any("--direct_num_workers" in flag for flag in given_flags(options))
    return flagged or options.view_as(DirectOptions).direct_num_workers != 1


def _run_here(job: beam.PTransform, options: PipelineOptions, workers: int) -> None:
    if not _names_workers(options):
        options.view_as(DirectOptions).direct_num_workers = workers
    # By name, the DirectRunner would first try to download Prism.
    pipeline = beam.Pipeline(FnApiRunner(), options)
    # Beam keeps the counters of each step name for good, so no name may hold a round's number.
    _ = pipeline | job
    pipeline.run().wait_until_finish()


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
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
    # Dataflow's answer is in `content` under older Beam, and in `response` under newer.
    answer = getattr(error, "content", None) or getattr(
        getattr(error, "response", None), "text", ""
    )
    refusal = re.search(r'"message":\s*"(.*?)\.?"[,\s}]', str(answer))
    lines = [refusal[1]] if refusal else str(error).strip().splitlines()
    last_line = (lines or [type(error).__name__])[-1]
    return JobError(f"The job {name} failed: {last_line}. It is safe to run it again.")
