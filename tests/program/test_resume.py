"""A Keras FedAvg program outlasts a kill."""

import os
import pathlib
import signal
import subprocess
import sys

import pytest

from fedbeam.runs import paths
from fedbeam.runs.run import Run
from tests.support.corpus import read_tensors


@pytest.mark.slow
def test_a_killed_program_resumes_from_its_saved_state(cli, tmp_path):
    command = [sys.executable, "-m", "examples.program_digits", tmp_path, "--rounds"]
    options = {"cwd": pathlib.Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "50"], start_new_session=True, **options) as first:
        try:
            before = [first.stdout.readline() for _ in range(2)]
        finally:
            os.killpg(first.pid, signal.SIGKILL)  # With TFF's worker.
    assert before[1].startswith("Round 2:")
    run = Run.open(tmp_path / "runs" / "train")
    killed_after = run.last_round()

    second = subprocess.run([*command, str(killed_after + 6)], check=True, timeout=280, **options)

    after = second.stdout.splitlines()
    saved = int(after[0].split()[1].rstrip(":")) - 1
    resumed_from = run.inputs(killed_after + 1).files[paths.SAVEPOINT].path
    state = read_tensors(tmp_path / "runs" / "train" / resumed_from)
    expected = read_tensors(tmp_path / "runs" / "train" / paths.published(saved, paths.SAVEPOINT))
    assert saved >= 2
    assert all((state[name] == expected[name]).all() for name in state if "server/" in name)
    assert float(after[-1].split()[-1]) > max(0.5, float(before[0].split()[-1]))
    assert [cli("replay", tmp_path / "runs" / n).status for n in ("train", "evaluate")] == [0, 0]
