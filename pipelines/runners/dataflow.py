"""Submits a job to Dataflow, and follows it."""

import contextlib
import dataclasses
import inspect
import pathlib
import tempfile
import time
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, TestOptions
from apache_beam.runners.runner import PipelineState

from fedbeam.errors import JobError, UsageError
from fedbeam.pipelines.runners import dataflow_options
from fedbeam.pipelines.runners.job_contents import JobContents

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0


@dataclasses.dataclass(frozen=True)
class DataflowJob:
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
        client = self.result._runner.dataflow_client
        with contextlib.suppress(Exception):  # It only adds detail, so it is not worth retries.
            ask = inspect.unwrap(type(client).list_messages)
            messages, _ = ask(client, self.id, minimum_importance="JOB_MESSAGE_ERROR")
            # Newer Beam has another Dataflow client, with other field names.
            texts = [getattr(m, "message_text", None) or m.messageText for m in messages]
            best = max(reversed(texts), key=lambda text: "Traceback" in text)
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
    job: beam.PTransform, name: str, options: PipelineOptions, contents: JobContents
) -> DataflowJob:
    cloud = options.view_as(GoogleCloudOptions)
    with tempfile.TemporaryDirectory(prefix="fedbeam-") as workspace:
        dataflow_options.complete(options, name, contents, pathlib.Path(workspace))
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
