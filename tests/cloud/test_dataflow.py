import json
import os
import re

import pytest

import fedbeam
from fedbeam.pipelines.round import submit_round
from fedbeam.pipelines.runners.launcher import Launcher
from fedbeam.protos import plan_pb2
from fedbeam.runs.attempts import Attempt
from fedbeam.runs.run import Run
from fedbeam.transforms.round import RunRound
from tests.support.cloud_dataflow import run_staged
from tests.support.cloud_runs import CASE, savepoint, start

pytestmark = pytest.mark.both  # Their Beams have different Dataflow clients.

DRY_RUN = ["--runner=DataflowRunner", "--project=some-project", "--region=r", "--dry_run=True"]
# Not a `token`, which gcsfs would ask Google about.
SECRET = '--storage-option=session_kwargs={"headers": {"Authorization": "hunter2"}}'


@pytest.fixture
def folder(gcs, name):
    return start(gcs.folder(f"{name}/My_Task"))


@pytest.fixture
def round_on_dataflow(cli, folder, gcs, dataflow):
    return lambda *flags: cli("round", folder, *gcs.flags, *dataflow.flags, *flags)


def test_the_options_pass_beams_validation(folder):
    before = folder.list()

    job = submit_round(folder, options=[*DRY_RUN, "--labels=team=ml"]).job.result.job

    assert re.fullmatch("fedbeam-my-task-round-1-[0-9a-f]{6}", job.proto.name)
    labels = json.loads(job.json())["labels"]
    ours = {"fedbeam-run": "my-task", "fedbeam-job": "round", "fedbeam-round": "1"}
    assert labels.items() >= {"team": "ml", **ours}.items()
    assert job.google_cloud_options.staging_location.startswith("gs://bucket/fedbeam-staging/")
    assert folder.list() == before


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([*DRY_RUN, "--job_name=Not_Valid"], "Invalid job_name"),
        (["--runner=DataflowRunner"], "needs a project"),
        (["--runner=DataflowRuner"], "no runner DataflowRuner"),
        (["--no-wait"], "needs --runner=DataflowRunner"),
    ],
)
def test_wrong_options_are_refused_with_nothing_left(folder, gcs, cli, flags, complaint):
    before = folder.list()

    done = cli("round", folder, *gcs.flags, *flags)

    assert (done.status, folder.list()) == (2, before)
    assert complaint in done.err


def test_a_secret_is_never_staged_in_the_run(folder, gcs, cli):
    done = cli("round", folder, *gcs.flags, SECRET, *DRY_RUN, f"--temp_location={folder}/temp")

    assert done.status == 2
    assert "would write a secret" in done.err


@pytest.mark.slow
def test_a_done_job_is_reported_like_a_local_one(round_on_dataflow, dataflow, folder, expected):
    dataflow.work = lambda: run_staged(dataflow.staging)

    done = round_on_dataflow(SECRET)

    assert done.status == 0
    assert "Round 1 committed: 12 accepted" in done.out
    assert "/dataflow/jobs/us-central1/job-1?project=some-project" in done.err
    assert savepoint(folder) == expected
    assert b"hunter2" not in dataflow.requests[0]


@pytest.mark.parametrize(
    ("outcome", "complaint"),
    [
        ("FAILED", "ended as FAILED: MemoryError. See https://"),
        ("CANCELLED", "ended as CANCELLED"),
        ("DONE", "ended without a commit"),
    ],
)
def test_a_job_that_commits_nothing_fails(round_on_dataflow, dataflow, outcome, complaint):
    dataflow.outcome = outcome
    dataflow.errors = ["Traceback (most recent call last):\nMemoryError", "Workflow failed."]

    done = round_on_dataflow()

    assert (done.status, done.out) == (1, "")
    assert complaint in done.err


def test_a_refused_job_gives_dataflows_reason(round_on_dataflow, dataflow):
    dataflow.refusal = "The Dataflow API is disabled."

    done = round_on_dataflow()

    assert done.status == 1
    assert "failed: The Dataflow API is disabled. It is safe" in done.err


def test_missing_credentials_are_named(folder, gcs, dataflow, cli, monkeypatch, tmp_path):
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))

    done = cli("round", folder, *gcs.flags, *set(dataflow.flags) - {"--no_auth"})

    assert (done.status, dataflow.requests) == (2, [])
    assert "gcloud auth application-default login" in done.err


def test_no_wait_returns_before_the_job_has_run(round_on_dataflow, dataflow, folder):
    done = round_on_dataflow("--no-wait", "--json")

    assert done.status == 0
    assert json.loads(done.out)["job"]["name"] == dataflow.job["name"]
    assert not folder.exists("rounds/000001/commit.json")


def test_other_jobs_get_names_and_labels_too(folder, gcs, dataflow, cli):
    fedbeam.run_round(folder)
    dataflow.outcome = "FAILED"

    assert cli("replay", folder, *gcs.flags, *dataflow.flags).status == 1
    assert dataflow.job["name"].startswith("fedbeam-my-task-replay-1-1-")
    assert dataflow.job["labels"]["fedbeam-job"] == "replay"


def test_what_is_local_is_refused(tmp_path, folder, gcs, dataflow, cli):
    fedbeam.run_round(local := start(tmp_path / "run"))

    for command in (
        ["round", local],
        ["replay", local],
        ["watch", local, "--goal=2"],
        ["round", folder, "--round=1", "--updates", CASE.updates(1), *gcs.flags],
    ):
        done = cli(*command, *dataflow.flags)
        assert done.status == 2
        assert "is local to this machine" in done.err
    assert not dataflow.requests


def test_the_job_stays_small_with_many_uploads_and_a_large_plan(gcs, name, dataflow):
    plan = plan_pb2.Plan.FromString((CASE.folder / "plan.pb").read_bytes())
    plan.client_tflite_graph_bytes = os.urandom(30 << 20)
    run = Run.open(CASE.init(gcs.folder(name), plan=plan.SerializeToString(), shard_size=1))
    listing = {f"client-{number:032x}": 1000 for number in range(100_000)}
    attempt = Attempt.begin(run, 1, "uploads/000001", listing, ())

    Launcher(dataflow.flags).submit(RunRound(attempt), name="round-1", folders=[run.folder])

    sizes = len(dataflow.requests[0]), (dataflow.staging / "pipeline.pb").stat().st_size
    print(f"{attempt.counts.shards} shards; bytes of the request and the pipeline: {sizes}")
    assert sum(sizes) < 1_000_000
