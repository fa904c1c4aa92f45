"""Runs a pipeline on the runner that the options name."""

import contextlib
import logging
import re
import sys
import tempfile
from collections.abc import Iterator

import apache_beam as beam
from apache_beam.options.pipeline_options import PortableOptions, StandardOptions
from apache_beam.runners.runner import create_runner

from fedbeam.errors import FedbeamError, JobError, UsageError
from fedbeam.pipelines.runners import dataflow as dataflow_jobs
from fedbeam.pipelines.runners import direct as direct_jobs
from fedbeam.pipelines.runners.job_contents import JobContents
from fedbeam.pipelines.runners.options import BeamOptions, parse_options, require_runner
from fedbeam.runs import paths, records
from fedbeam.runs.run import Run
from fedbeam.storage import Folder, open_folder

_DIRECT_RUNNERS = ("", "direct", "switchingdirect", "fnapi")
_OTHER_LOCAL_RUNNERS = ("bundlebaseddirect", "prism")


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
            require_runner("fedbeam.pipelines.runners.dask", "dask")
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

    def require_runnable(self, *folders: Folder) -> None:
        """Raises unless a job on these folders would really run."""
        self.require_reachable(*folders)
        if not self.starts_jobs:
            raise UsageError(
                "With --dry_run or --template_location no job runs, so there would be no result. "
                "Use them only with `fedbeam round`, or with `submit_round` in Python."
            )

    def run(self, job: beam.PTransform, *, name: str, workers: int) -> None:
        """Waits for the job. `workers` is how many threads suit it on the DirectRunner."""
        self.require_runnable()
        with _explained(name):
            if self.is_dataflow:
                submitted = self.submit(job, name=name)
                print(f"Waiting for {submitted.name}: {submitted.url}", file=sys.stderr, flush=True)
                submitted.wait()
                return
            options = parse_options(self._options)
            if self.is_direct:
                direct_jobs.run(job, options, workers)
                return
            self.require_reachable(*JobContents.of(job).folders)
            if self._kind == "dask":
                from fedbeam.pipelines.runners import dask as dask_jobs

                dask_jobs.run(job, name, options)
                return
            pipeline = beam.Pipeline(options=options)
            _ = pipeline | name >> job
            pipeline.run().wait_until_finish()

    def submit(self, job: beam.PTransform, *, name: str) -> dataflow_jobs.DataflowJob:
        """Hands the job to Dataflow, and does not wait."""
        contents = JobContents.of(job)
        self.require_reachable(*contents.folders)
        with _explained(name):
            return dataflow_jobs.submit(job, name, parse_options(self._options), contents)

    @contextlib.contextmanager
    def scratch(self, run: Run, round: int) -> Iterator[Folder]:
        """A private folder that all workers reach. If we are killed, it expires with `round`."""
        if self.is_direct:
            with tempfile.TemporaryDirectory(prefix="fedbeam-") as folder:
                yield open_folder(folder)
            return
        path = paths.scratch(round, records.new_id())
        try:
            yield run.folder / path
        finally:
            run.folder.delete(path)

    def _is_local(self) -> bool:
        if self._kind == "dask":
            from fedbeam.pipelines.runners import dask as dask_jobs

            return dask_jobs.is_on_this_machine(self._options)
        loopback = self._options.view_as(PortableOptions).environment_type == "LOOPBACK"
        return self._kind in _OTHER_LOCAL_RUNNERS or (loopback and not self.is_dataflow)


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
    # Dataflow's answer is in `content` under older Beam, and in `response` under newer.
    answer = getattr(error, "content", None) or getattr(
        getattr(error, "response", None), "text", ""
    )
    refusal = re.search(r'"message":\s*"(.*?)\.?"[,\s}]', str(answer))
    lines = [refusal[1]] if refusal else str(error).strip().splitlines()
    last_line = (lines or [type(error).__name__])[-1]
    return JobError(f"The job {name} failed: {last_line}. It is safe to run it again.")
