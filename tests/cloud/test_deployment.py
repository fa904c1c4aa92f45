import importlib.metadata
import json
import re
import subprocess
import sys
import zipfile

import pytest

from fedbeam.pipelines.round import submit_round
from tests.support.cloud_dataflow import run_staged
from tests.support.cloud_environments import ROOT, new_environment
from tests.support.cloud_runs import savepoint, start

DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()


def staged_wheel(staging):
    return staging / (staging / "extra_packages.txt").read_text().strip()


def test_workers_get_this_package_and_these_versions(gcs, name, dataflow):
    submit_round(start(gcs.folder(name)), options=dataflow.flags)

    pins = (dataflow.staging / "requirements.txt").read_text().split()
    for library in ("apache-beam", "gcsfs", "numpy", "protobuf", "tensorflow"):
        assert f"{library}=={importlib.metadata.version(library)}" in pins
    assert not any(pin.startswith(("tensorflow-federated", "pytest", "s3fs")) for pin in pins)
    with zipfile.ZipFile(staged_wheel(dataflow.staging)) as wheel:
        assert (
            wheel.read("fedbeam/transforms/round.py")
            == (ROOT / "transforms" / "round.py").read_bytes()
        )


@pytest.mark.slow
def test_what_was_staged_is_enough_to_run_and_to_submit(gcs, name, dataflow, expected, tmp_path):
    submit_round(first := start(gcs.folder(name)), options=dataflow.flags)
    staging, worker = dataflow.staging, tmp_path / "worker"
    python = new_environment(worker, "-r", staging / "requirements.txt", staged_wheel(staging))

    assert run_staged(staging, python).startswith(str(worker))
    assert savepoint(first) == expected

    # That environment has fedbeam from a wheel, with no setup.py.
    second, wheel = start(gcs.folder(f"{name}-again")), staged_wheel(staging)
    files = zipfile.ZipFile(wheel).namelist()
    wheel.unlink()
    dataflow.work = lambda: run_staged(staging, python)
    command = [python, "-I", "-m", "fedbeam", "round", str(second), *gcs.flags, *dataflow.flags]
    subprocess.run(command, check=True, cwd=tmp_path)
    assert savepoint(second) == expected
    assert zipfile.ZipFile(wheel).namelist() == files


def test_the_image_has_the_locked_beam():
    (version,) = re.findall(r"beam_python3.11_sdk:(\S+)", DOCKERFILE)

    assert f"apache-beam=={version}" in (ROOT / "lock" / "current.txt").read_text().split()


@pytest.mark.slow
def test_a_templated_job_commits_and_publishes_with_no_driver(gcs, name, dataflow, expected):
    folder, template = start(gcs.folder(name)), dataflow.staging / "job.json"
    (entry_point,) = re.findall(r"FLEX_TEMPLATE_PYTHON_PY_FILE=/fedbeam/(\S+)", DOCKERFILE)
    parameters = {"run": str(folder), "sdk_container_image": "fedbeam:test", "round": "1"}
    parameters["updates"] = folder.locate("uploads/000001")
    for declared in json.loads((ROOT / "deploy" / "metadata.json").read_text())["parameters"]:
        value = parameters[declared["name"]]
        assert all(re.fullmatch(regex, value) for regex in declared.get("regexes", ()))
    flags = [f"--{key}={value}" for key, value in parameters.items()]
    flags += [f"--template_location={template}", "--job_name=nightly", '--labels={"goog":"flex"}']

    launch = [sys.executable, ROOT / entry_point, *flags, *dataflow.flags, *gcs.flags]
    done = subprocess.run(launch, capture_output=True, text=True)

    assert (done.returncode, done.stderr, dataflow.requests) == (0, "", [])
    job = json.loads(template.read_text())
    assert (job["name"], job["labels"]["goog"]) == ("nightly", "flex")
    assert not (dataflow.staging / "requirements.txt").exists()
    assert not folder.exists("rounds/000001/commit.json")
    run_staged(dataflow.staging)
    assert savepoint(folder) == expected
    assert folder.exists("clients/000002/client_init.ckpt")
