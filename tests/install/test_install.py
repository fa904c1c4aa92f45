"""Installs as a user would, on the newest TensorFlow and Beam, and runs outside the checkout."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest

import fedbeam
from tests.support.corpus import Case, savepoint_path
from tests.support.model_runs import floats, saved

ROOT = pathlib.Path(__file__).parents[2]
NEWEST_PYTHON = os.environ.get("NEWEST_PYTHON") or shutil.which("python3.14")
QUERY = """
collection = "app:/events"
min_contributors = 2
keys = { country = "string" }
sums = { clicks = { type = "int64" } }
"""

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def call(*words, cwd, status=0):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def assert_each_kind_of_task_runs(bin, folder):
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
    (folder / "my.py").write_text("def train(w, config):\n    return {'w': w['w'] + 1}, 1, {}\n")
    (folder / "model.safetensors").write_bytes(saved({"w": floats(0)}))
    (folder / "query.toml").write_text(QUERY)
    (uploads := folder / "counts" / "uploads" / "000001").mkdir(parents=True)
    for client in "ab":
        (uploads / f"{client}.csv").write_text("country,clicks\nde,2\n")
    for line in (
        "init model --model model.safetensors --min-clients 2",
        "simulate model --train my.py:train --population 3",
        "replay model",
        "compile query.toml --out query",
        "init counts --plan query/plan.pb --checkpoint query/initial.ckpt --min-clients 2",
        "round counts",
        "replay counts",
        "export counts --out counts.csv",
    ):
        assert call(bin / "fedbeam", *line.split(), cwd=folder).stderr == ""
    assert fedbeam.load_weights(folder / "model") == {"w": 1}
    assert (folder / "counts.csv").read_text().replace('"', "").split()[1] == "de,4"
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
        assert_each_kind_of_task_runs(bin, tmp_path / kind)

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
