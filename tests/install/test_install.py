"""Installs as a user would, on the newest TensorFlow and Beam, and runs outside the checkout."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from tests.support.corpus import Case, savepoint_path

ROOT = pathlib.Path(__file__).parents[2]
NEWEST_PYTHON = os.environ.get("NEWEST_PYTHON") or shutil.which("python3.14")

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def call(*words, cwd, status=0):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def assert_the_main_job_runs(bin, folder):
    case = Case("fedavg_momentum-v1")
    files = ("--plan", case.folder / "plan.pb", "--checkpoint", case.folder / "initial.ckpt")
    folder.mkdir()
    for words in (
        ("init", "run", *files, "--min-clients", 2),
        ("round", "run", "--round", 1, "--updates", case.updates(1)),
        ("replay", "run"),
        ("status", "run"),
        ("report", "run", "--out", "report.html"),
        ("export", "run", "--out", "model.safetensors", "--tensorboard", "events"),
    ):
        assert call(bin / "fedbeam", *words, cwd=folder).stderr == ""
    here = case.train(folder / "here", 1)
    assert savepoint_path(folder / "run", 1).read_bytes() == savepoint_path(here, 1).read_bytes()


@pytest.mark.parametrize(
    ("python", "fits_tff"),
    [
        pytest.param(sys.executable, True, id="3.11", marks=pytest.mark.tff),
        pytest.param(NEWEST_PYTHON, False, id="newest"),
    ],
)
def test_a_plain_install_runs_the_main_job_and_the_corpus(python, fits_tff, tmp_path):
    if python is None:
        pytest.skip("needs python3.14 on the PATH, or NEWEST_PYTHON")
    bin = tmp_path / "env" / "bin"
    pip = (bin / "pip", "--quiet")
    call(python, "-m", "venv", "env", cwd=tmp_path)
    call("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    call(sys.executable, "-m", "build", "clone", "--outdir", "dist", cwd=tmp_path)
    (wheel,) = (tmp_path / "dist").glob("*.whl")

    for kind, source in {"wheel": wheel, "git": f"git+{ROOT.as_uri()}"}.items():
        call(*pip, "uninstall", "--yes", "fedbeam", cwd=tmp_path)
        call(*pip, "install", "--no-compile", source, cwd=tmp_path)
        (record,) = tmp_path.glob("env/lib/*/site-packages/fedbeam-*.dist-info/RECORD")
        tops = {line.split("/")[0] for line in record.read_text().splitlines()}
        assert tops == {"fedbeam", record.parent.name, ".."}  # The last is for the command.
        assert_the_main_job_runs(bin, tmp_path / kind)

    call(*pip, "install", "pytest", "hypothesis", cwd=tmp_path)
    shutil.copytree(ROOT / "tests", tmp_path / "suite" / "tests")
    suite = ["tests/rounds/test_corpus.py", "tests/history/test_retries.py"]
    call(bin / "python", "-m", "pytest", "--import-mode=importlib", *suite, cwd=tmp_path / "suite")

    digits = ROOT / "examples" / "digits.py"
    compile = (bin / "fedbeam", "compile", f"{digits}:process", "--out", "compiled")
    compile += ("--preprocess", f"{digits}:preprocess")
    assert "requirements.txt" in call(*compile, cwd=tmp_path, status=1).stderr
    if fits_tff:
        call(*pip, "install", "--no-deps", "-r", ROOT / "requirements.txt", cwd=tmp_path)
        assert call(*compile, cwd=tmp_path).stderr == ""
    shutil.rmtree(tmp_path / "env")  # It takes gigabytes.


def test_the_lock_of_current_libraries_works_on_the_newest_python(tmp_path):
    if NEWEST_PYTHON is None:
        pytest.skip("needs python3.14 on the PATH, or NEWEST_PYTHON")
    call("git", "clone", "--quiet", ROOT, clone := tmp_path / "clone", cwd=tmp_path)

    done = call("make", "demo", f"PYTHON={NEWEST_PYTHON}", cwd=clone)

    assert "each gave the same bytes again" in done.stdout
    assert not (clone / ".venv-tff").exists()
    shutil.rmtree(clone)  # It takes gigabytes.
