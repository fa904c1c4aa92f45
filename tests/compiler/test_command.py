"""`fedbeam compile`, as a user runs it."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.commands import FEDBEAM, fedbeam_command

REPOSITORY = Path(__file__).parents[2]
HEADER = "from tests.compiler.counting import *\n"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name, text):
        (tmp_path / name).write_text(HEADER + text)
        return tmp_path / name

    return write


def test_a_file_or_a_module_is_compiled(cli, source, tmp_path):
    source("my task.PY", "task = no_broadcast()")
    source("named_task.py", "")

    assert cli("compile", "my task.PY:task", "--out", "a").out.startswith("Compiled a V2 plan")
    selectors = ["--selector", "app:/mine", "--selector", "app:/yours"]
    second = cli("compile", "named_task:two_datasets", "--out", "b/c", "--phase", "V1", *selectors)

    assert second.out.startswith("Compiled a V1 plan")
    assert b"app:/yours" in (tmp_path / "b/c/plan.pb").read_bytes()
    files = ["--plan", "a/plan.pb", "--checkpoint", "a/initial.ckpt"]
    assert cli("init", "run", *files, "--min-clients", 2).status == 0


@pytest.mark.parametrize(
    ("reference", "status", "message"),
    [
        ("task.py", 2, "Write MODULE:NAME"),
        ("absent.py:task", 2, "There is no file"),
        ("absent.module:task", 2, "There is no module absent.module"),
        ("task.py:tsak", 2, "task.py has no tsak"),
        ("broken.py:task", 1, "broken.py, line 2: ModuleNotFoundError"),
    ],
)
def test_a_wrong_reference_is_named(cli, source, reference, status, message):
    source("task.py", "task = no_broadcast()")
    source("broken.py", "import not_installed_anywhere")

    finished = cli("compile", reference, "--out", "out")

    assert finished.status == status
    assert message in finished.err


@pytest.mark.parametrize("code", ["sys.exit()", "task = lambda: sys.exit(0)"])
def test_code_that_exits_is_no_success(cli, source, code):
    source("task.py", f"import sys\n{code}")

    finished = cli("compile", "task.py:task", "--out", "out")

    assert finished.status == 1
    assert "task.py, line 3: SystemExit" in finished.err


def test_it_is_quiet_and_leaves_no_worker_behind(source, tmp_path):
    # Calling initialize starts TFF's worker.
    source("task.py", "start, step = no_broadcast()\ntask = step, start()")
    as_a_background_job = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    command = [*as_a_background_job, FEDBEAM, "compile", "task.py:task", "--out", "out"]
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY)}

    with open(tmp_path / "errors", "w") as errors:
        status = subprocess.call(command, stdout=subprocess.DEVNULL, stderr=errors, env=environment)

    assert (status, (tmp_path / "errors").read_text()) == (0, "")
    assert not [p for p in psutil.process_iter() if _works_in(p, tmp_path)]


@pytest.mark.slow
def test_warnings_about_the_users_code_are_shown_and_no_others(source, tmp_path):
    lines = [
        "import warnings",
        "from tests.compiler.test_devices import learning, with_norm",
        "warnings.warn('my own', DeprecationWarning)",
        "np.log([0])",
        "model = with_norm(tf.keras.layers.BatchNormalization)",
        "sgd = learning.optimizers.build_sgdm()",
        "task, parse = learning.algorithms.build_weighted_fed_avg(model, sgd), learning.parser()",
    ]
    source("task.py", "\n".join(lines))
    arguments = ["task.py:task", "--preprocess", "task.py:parse", "--out", "out"]

    finished = fedbeam_command(
        "compile", *arguments, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}
    )

    own, numpy, statistics = finished.err.splitlines()
    assert (finished.status, own) == (0, f"Warning from {tmp_path}/task.py, line 4: my own")
    assert "line 5: divide by zero" in numpy
    assert "GroupNormalization" in statistics


def _works_in(process, folder):
    found = process.as_dict(["name", "cwd"])
    return found == {"name": "worker_binary", "cwd": str(folder)}


def test_without_tff_it_says_how_to_get_it(tmp_path):
    (tmp_path / "tensorflow_federated.py").write_text("raise ModuleNotFoundError('absent')")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}

    finished = fedbeam_command("compile", "task:process", "--out", tmp_path, env=environment)

    assert finished.status == 1
    assert finished.err.startswith("fedbeam: Compiling needs TensorFlow Federated")
    assert finished.err.count("\n") == 1
