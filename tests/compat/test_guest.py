"""A library call leaves its caller's process as it was, and gives the command line's bits."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.simulation.records import write_clients
from tests.support.commands import FEDBEAM
from tests.support.plans import SmallRun, v1_plan

pytestmark = pytest.mark.both

PLAIN = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
WITH_ONEDNN = PLAIN | {"TF_ENABLE_ONEDNN_OPTS": "1"}


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_calls_leave_the_process_as_it_was(tmp_path):
    write_clients(tmp_path / "data", {name: [{"count": [1]}] for name in "ab"})
    command = [sys.executable, "-m", "tests.compat.guest", tmp_path]

    found = json.loads(subprocess.check_output(command, env=PLAIN))

    before = found["settings"].pop("before")
    assert found["settings"] == dict.fromkeys(
        ["init_run", "run_round", "simulate", "serve"], before
    )
    # The caller's first session still sizes both of the shared pools, and its second shares them.
    first, second = found["threads"]
    assert (first >= 7 + 5, second) == (True, 0)


@pytest.mark.slow
def test_python_and_the_command_line_replay_each_other(tmp_path):
    def apply(state, total):
        return tf.nn.softmax(total @ total * 0.01) * tf.reduce_sum(total) + state * 1e-30 * 1e-10

    zeros = {"w": np.zeros((500, 500), "f4")}
    run = SmallRun(tmp_path, v1_plan(zeros, apply=apply), zeros)
    for run.open_round in (1, 2):
        run.upload(
            {"a": {"w": np.random.default_rng(run.open_round).normal(size=(500, 500)).astype("f4")}}
        )
    code = """if True:
        import sys, tensorflow as tf
        tf.config.threading.set_intra_op_parallelism_threads(4)
        tf.constant(1.0) + 1
        import fedbeam
        fedbeam.run_round(sys.argv[1])
        assert fedbeam.replay(sys.argv[1]).ok
    """

    subprocess.run([FEDBEAM, "round", tmp_path], env=PLAIN, check=True)
    subprocess.run([sys.executable, "-c", code, tmp_path], env=WITH_ONEDNN, check=True)
    replayed = subprocess.run([FEDBEAM, "replay", tmp_path], env=PLAIN, capture_output=True)

    assert (replayed.returncode, replayed.stderr) == (0, b"")


def test_a_command_imports_only_the_libraries_that_it_uses(tmp_path):
    SmallRun(tmp_path, v1_plan(zeros := {"w": np.zeros(1, "f4")}), zeros)
    command = [sys.executable, "-X", "importtime", "-m", "fedbeam", "status", tmp_path]

    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()

    assert "fedbeam.cli.startup" in imported
    assert not {"tensorflow", "apache_beam"} & set(imported)
