"""Plans that the ODP Federated Compute project published. They are not ours to copy here."""

import itertools
import json
import os
import pathlib
import shutil

import numpy as np
import pytest

import fedbeam
from fedbeam.protos import ClientOnlyPlan
from tests.support.commands import fedbeam_command
from tests.support.corpus import read_tensors, savepoint_path

ODP = pathlib.Path(os.environ.get("FEDBEAM_TEST_ODP", ""))
WEIGHTS = "server/global_model_weights/trainable/"

pytestmark = pytest.mark.skipif(
    not os.environ.get("FEDBEAM_TEST_ODP"),
    reason="set FEDBEAM_TEST_ODP to a folder of ODP's plans: see CONTRIBUTING.md",
)


def start(name, run, copies, command):
    files = ("--plan", ODP / name / "plan.pb", "--checkpoint", ODP / name / "initial.ckpt")
    assert command("init", run, *files, "--min-clients", 1).status == 0
    return advance(name, run, 1, copies, command)


def advance(name, run, round, copies, command):
    (uploads := run / "uploads" / f"{round:06d}").mkdir(parents=True)
    for copy in range(copies):
        shutil.copy(ODP / name / "updates" / "gradient", uploads / str(copy))
    done = command("round", run)
    assert (done.status, done.err) == (0, "")
    return json.loads(savepoint_path(run, round).with_name("metrics.json").read_text())


def weights(run, round):
    tensors = read_tensors(savepoint_path(run, round))
    return [tensors[name] for name in sorted(tensors) if name.startswith(WEIGHTS)]


@pytest.mark.parametrize("plan", ["eval/plan", "train/plan", "plans/plan_v1", "plans/plan_v2"])
def test_check_accepts_them(plan):
    assert fedbeam.check(ODP / f"{plan}.pb").path == "fast"


def test_evaluation_reports_the_loss_and_keeps_the_weights(tmp_path):
    metrics = start("eval", tmp_path, 3, fedbeam_command)

    assert metrics["server/eval/loss"] == pytest.approx(0.69866, abs=1e-5)
    np.testing.assert_equal(weights(tmp_path, 1), weights(tmp_path, 0))


def test_training_adds_the_updates_and_independent_noise(tmp_path, cli):
    update = read_tensors(ODP / "train" / "updates" / "gradient")
    first, second = tmp_path / "first", tmp_path / "second"
    metrics = start("train", first, 3, cli)
    advance("train", first, 2, 3, cli)
    start("train", second, 3, cli)
    noises = []
    for run, round in [(first, 1), (first, 2), (second, 1)]:
        for old, new in zip(weights(run, round - 1), weights(run, round), strict=True):
            (delta,) = [tensor for tensor in update.values() if tensor.shape == old.shape]
            noises.append((new - (old - 3 * delta / 2)).ravel())

    assert metrics["server/client_work/train/loss"] == pytest.approx(0.71785, abs=1e-5)
    assert np.concatenate(noises).std() == pytest.approx(0.0111, rel=0.01)
    for a, b in itertools.combinations([noise for noise in noises if noise.size >= 200], 2):
        size = min(a.size, b.size)
        assert abs(np.corrcoef(a[:size], b[:size])[0, 1]) < 6 / size**0.5
    assert ClientOnlyPlan.FromString((first / "clients" / "plan.pb").read_bytes()) == (
        ClientOnlyPlan.FromString((ODP / "train" / "client_only_plan.pb").read_bytes())
    )
