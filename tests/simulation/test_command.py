"""`fedbeam simulate` and the demo, as a user runs them."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fedbeam
from tests.simulation.records import write_clients
from tests.support.commands import fedbeam_command
from tests.support.corpus import Case, savepoint_path

CLIENTS = {f"c{index}": [{"count": [index]}] for index in range(40)}
# It kills itself: a watcher on a busy machine could wake after the last round.
DIES_IN_ROUND_3 = """
import itertools, os, signal, sys
from fedbeam.cli import main

uploads = itertools.count()

def die_at_the_tenth_upload(event, arguments):
    if event == "os.rename" and "/uploads/000003/" in str(arguments[1]) and next(uploads) == 9:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die_at_the_tenth_upload)
main()
"""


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
    killed = subprocess.run([sys.executable, "-c", DIES_IN_ROUND_3, *command], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert 0 < len(list(run.glob("uploads/000003/*.ckpt"))) < 30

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
    accuracies = re.findall(r"Held-out accuracy: ([\d.]+)%", done.stdout)
    assert [float(accuracy) > 90 for accuracy in accuracies] == [True, True]
    assert done.stdout.count("Replayed 30 rounds from their uploads: each gave the same") == 2
