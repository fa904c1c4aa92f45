import json
import os
import subprocess
import sys

import numpy as np
import tensorflow as tf

import fedbeam
from tests.support.plans import SmallRun, v1_plan

ZEROS = {"w": np.zeros(1_000_000, "f4")}


def round_after_other_work(folder, apply, **variables):
    """Runs a round in a process whose own TensorFlow work came first, and replays it here."""
    run = SmallRun(folder, v1_plan(ZEROS, apply=apply), ZEROS)
    run.upload({"a": {"w": np.random.default_rng(0).normal(size=1_000_000).astype("f4")}})
    code = """if True:
        import sys, tensorflow as tf
        tf.config.threading.set_intra_op_parallelism_threads(4)
        tf.constant(1.0) + 1
        import fedbeam
        fedbeam.run_round(sys.argv[1])
    """
    plain = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    subprocess.run([sys.executable, "-c", code, folder], env=plain | variables, check=True)
    return fedbeam.replay(folder)


def test_a_round_does_not_take_the_threads_that_the_process_already_has(tmp_path):
    def order_and_subnormals_show(state, total):
        return tf.where(total > 0, total * tf.reduce_sum(total), total * 1e-30 * 1e-10)

    assert round_after_other_work(tmp_path, order_and_subnormals_show).ok


def test_a_commit_records_that_onednn_was_on(tmp_path):
    round_after_other_work(tmp_path, tf.add, TF_ENABLE_ONEDNN_OPTS="1")

    commit = json.loads((tmp_path / "rounds" / "000001" / "commit.json").read_text())
    assert commit["versions"]["TF_ENABLE_ONEDNN_OPTS"] == "1"
