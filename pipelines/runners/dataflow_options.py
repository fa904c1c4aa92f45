"""Fills in what a Dataflow job needs and the user did not give."""

import os
import pathlib
import re
import secrets

from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    WorkerOptions,
)

import fedbeam
from fedbeam.errors import UsageError
from fedbeam.pipelines.runners import staging
from fedbeam.pipelines.runners.job_contents import JobContents
from fedbeam.storage import Folder, open_folder
from fedbeam.storage.credentials import secrets_in

_STAGING_PREFIX = "fedbeam-staging"
_LONGEST_NAME = 63


def complete(
    options: PipelineOptions, name: str, contents: JobContents, workspace: pathlib.Path
) -> None:
    """Files to stage are written to `workspace`, which must last until the job is submitted."""
    run = min((run.folder for run in contents.runs), key=lambda folder: len(folder.url))
    cloud = options.view_as(GoogleCloudOptions)
    _name_job(cloud, run, name)
    _choose_locations(cloud, run)
    _stage_packages(options, contents, workspace)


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
    if inside and any(secrets_in(run.options)):
        raise UsageError(
            f"Staging the job in {cloud.staging_location} would write a secret storage option to "
            "the run's folder. Give a --staging_location outside it."
        )


def _stage_packages(options: PipelineOptions, job: JobContents, workspace: pathlib.Path) -> None:
    setup, pins = options.view_as(SetupOptions), []
    if not options.view_as(WorkerOptions).sdk_container_image:  # An image has its own libraries.
        on_s3 = any(folder.url.startswith("s3://") for folder in job.folders)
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
