"""Submits a job to Dataflow, and follows it."""

import contextlib
import dataclasses
import os
import pathlib
import re
import secrets
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    TestOptions,
    WorkerOptions,
)
from apache_beam.runners.runner import PipelineState

import fedbeam
from fedbeam.compat.beam import dataflow_errors
from fedbeam.errors import JobError, UsageError
from fedbeam.pipelines.runners import staging
from fedbeam.storage import Folder, open_folder

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0
_STAGING_PREFIX = "fedbeam-staging"
_LONGEST_NAME = 63


@dataclasses.dataclass(frozen=True)
class DataflowJob:
    """A job that was handed to Dataflow."""

    name: str
    id: str | None = None
    """`None` after a dry run, and for a template."""
    url: str | None = None
    """Its page in the Cloud console."""
    template: str | None = None
    result: Any = dataclasses.field(default=None, repr=False, compare=False)
    """Beam's `PipelineResult`."""

    def wait(self) -> None:
        # Beam's own wait looks every five seconds, and stays for a minute after a silent failure.
        pause = _FIRST_PAUSE
        while not PipelineState.is_terminal(state := self.result.state):
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        if state != PipelineState.DONE:
            raise JobError(
                f"The Dataflow job {self.name} ended as {state}{self._last_error()}. "
                f"See {self.url} for its log. It is safe to run it again."
            )

    def _last_error(self) -> str:
        with contextlib.suppress(Exception):  # It only adds detail.
            best = max(reversed(dataflow_errors(self.result)), key=lambda text: "Traceback" in text)
            return f": {best.strip().splitlines()[-1].removesuffix('.')}"
        return ""


def starts_job(options: PipelineOptions) -> bool:
    template = options.view_as(GoogleCloudOptions).template_location
    return not (template or options.view_as(TestOptions).dry_run)


def check(options: PipelineOptions) -> None:
    cloud = options.view_as(GoogleCloudOptions)
    if not cloud.project:
        raise UsageError("Dataflow needs a project. Give --project=ID and --region=REGION.")


def submit(
    job: beam.PTransform, name: str, options: PipelineOptions, folders: Sequence[Folder]
) -> DataflowJob:
    """Fills in the options that the user did not give, and submits. The first folder is the run."""
    cloud = options.view_as(GoogleCloudOptions)
    _name_job(cloud, folders[0], name)
    _choose_locations(cloud, folders[0])
    with tempfile.TemporaryDirectory(prefix="fedbeam-") as workspace:
        _stage_packages(options, folders, pathlib.Path(workspace))
        if not (cloud.no_auth or options.view_as(TestOptions).dry_run):
            _require_credentials()
        try:
            pipeline = beam.Pipeline(options=options)
        except ValueError as error:
            causes = " ".join(str(error).splitlines()[1:]) or str(error)
            raise UsageError(f"Wrong options for Dataflow: {causes}") from None
        _ = pipeline | name >> job
        result = pipeline.run(test_runner_api=False)
    if not starts_job(options):
        return DataflowJob(cloud.job_name, template=cloud.template_location, result=result)
    region = pipeline.options.view_as(GoogleCloudOptions).region
    url = f"https://console.cloud.google.com/dataflow/jobs/{region}/{result.job_id()}"
    return DataflowJob(
        cloud.job_name, result.job_id(), f"{url}?project={cloud.project}", result=result
    )


def _require_credentials() -> None:
    """Beam would look for half a minute, and then go on without any."""
    import google.auth

    try:
        google.auth.default()
    except google.auth.exceptions.DefaultCredentialsError:
        raise UsageError(
            "Dataflow needs Google credentials, and there are none. Run `gcloud auth "
            "application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
        ) from None


def _name_job(cloud: GoogleCloudOptions, run: Folder, name: str) -> None:
    run_name = _slug(run.url.rpartition("/")[2]) or "run"
    # Dataflow refuses the name of a job that is still active, and a retry may overlap with one.
    ending = f"-{_slug(name)}-{secrets.token_hex(3)}"
    beginning = f"fedbeam-{run_name}"[: _LONGEST_NAME - len(ending)].rstrip("-")
    cloud.job_name = cloud.job_name or beginning + ending
    kind, _, rounds = name.partition("-")
    ours = {"run": run_name, "job": kind, "round": rounds, "version": fedbeam.__version__}
    given = cloud.labels or []
    given = given if isinstance(given, list) else [str(given)]
    cloud.labels = given + [
        f"fedbeam-{key}={_slug(value)}"
        for key, value in ours.items()
        if not any(f"fedbeam-{key}" in label for label in given)
    ]


def _choose_locations(cloud: GoogleCloudOptions, run: Folder) -> None:
    temp = cloud.temp_location or cloud.staging_location
    if not temp and not run.url.startswith("gs://"):
        raise UsageError(f"{run} is not on GCS. Give Dataflow a --temp_location=gs://bucket/path.")
    cloud.temp_location = temp or f"gs://{run.url.split('/')[2]}/{_STAGING_PREFIX}"
    cloud.staging_location = cloud.staging_location or cloud.temp_location
    token = run.options.get("token")
    if isinstance(token, str) and os.path.isfile(token):
        raise UsageError(
            "The storage option `token` names a file that Dataflow's workers do not have. Name it "
            "in GOOGLE_APPLICATION_CREDENTIALS instead: the workers use their service account."
        )
    # The staged pipeline carries the storage options to the workers.
    inside = run.relative_path(open_folder(cloud.staging_location)) is not None
    if inside and run.secrets:
        raise UsageError(
            f"Staging the job in {cloud.staging_location} would write a secret storage option to "
            "the run's folder. Give a --staging_location outside it."
        )


def _stage_packages(
    options: PipelineOptions, folders: Sequence[Folder], workspace: pathlib.Path
) -> None:
    setup, pins = options.view_as(SetupOptions), []
    if not options.view_as(WorkerOptions).sdk_container_image:  # An image has its own libraries.
        on_s3 = any(folder.url.startswith("s3://") for folder in folders)
        pins = staging.pinned_requirements(["dataflow", "s3"] if on_s3 else ["dataflow"])
        if not setup.requirements_file:
            (path := workspace / "requirements.txt").write_text("\n".join([*pins, ""]))
            setup.requirements_file = str(path)
            # Or else each submission would download TensorFlow, and upload it again.
            setup.requirements_cache = setup.requirements_cache or "skip"
    wheel = staging.write_wheel(workspace, pins)
    setup.extra_packages = [str(wheel), *(setup.extra_packages or [])]
    # It would run `pip freeze`, which is slow, and noisy where there is no pip.
    options.view_as(DebugOptions).add_experiment("disable_logging_submission_environment")


def _slug(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")[:_LONGEST_NAME]
