"""`fedbeam simulate` and the demo, as a user runs them."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fedbeam
from tests.simulation.records import write_clients
from tests.support.commands import FEDBEAM, fedbeam_command
from tests.support.corpus import Case, savepoint_path

CLIENTS = {f"c{index}": [{"count": [index]}] for index in range(40)}


def test_a_failing_client_goes_to_standard_error(cli, tmp_path):
    run, data = Case("count_sum-v1").init(tmp_path / "run"), tmp_path / "data"
    write_clients(data, {"a": [{"count": [1]}], "b": [{"count": [2]}], "c": [{"other": [3]}]})

    finished = cli("simulate", run, "--data", data, "--clients", 3, "--rounds", 2)

    assert finished.status == 0
    assert "Round 2 committed: 2 accepted" in finished.out
    assert "Round 1: client c failed" in finished.err


@pytest.mark.slow
def test_the_same_command_resumes_after_a_kill(tmp_path):
    run, whole = (Case("count_sum-v1").init(tmp_path / name) for name in ("run", "whole"))
    data = write_clients(tmp_path / "data", CLIENTS)
    command = ["simulate", run, "--data", data, "--clients", "30", "--rounds", "8"]
    with subprocess.Popen([FEDBEAM, *command], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(run.glob("uploads/000003/*.ckpt")):
            time.sleep(0.001)
        process.kill()
    assert not savepoint_path(run, 8).exists()

    finished = fedbeam_command(*command)

    assert (finished.status, finished.err) == (0, "")
    assert not savepoint_path(run, 9).exists()
    fedbeam.simulate(whole, data, 30, 8)
    assert savepoint_path(run, 8).read_bytes() == savepoint_path(whole, 8).read_bytes()


@pytest.mark.slow
def test_the_demo_learns_to_read_digits(tmp_path):
    demo = Path(__file__).parents[2] / "examples" / "demo.py"

    done = subprocess.run([sys.executable, demo, tmp_path], capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, "")
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", done.stdout)[1]) > 90
    assert "Replayed 30 rounds from their uploads: each gave the same bytes" in done.stdout
