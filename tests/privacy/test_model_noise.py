"""The noise of a model run, and what such a run keeps to itself."""

import math

import numpy as np
import pytest
import safetensors.numpy
from scipy import stats

import fedbeam
from fedbeam.errors import RunError, UsageError
from fedbeam.reporting.tensorboard import EventFiles
from fedbeam.runs.run import Run
from tests.support.corpus import snapshot
from tests.support.privacy import NoisyRun, total

SIZE = 40_000
CHANCE = 6 / math.sqrt(SIZE)
"""Noise is secret, so tests cannot seed it. They allow six standard deviations."""


def zeros(*names, dtype=np.float32):
    return {name: np.zeros(SIZE, dtype) for name in names}


def test_noise_has_its_spread_and_is_new_for_each_tensor_round_and_fork(tmp_path):
    run = NoisyRun(tmp_path / "run", zeros("a", "b") | zeros("c", dtype=float), clip=0.5)
    run.idle_round("abcd")
    first = run.weights
    run.idle_round("abcd")
    fedbeam.fork(run.folder, tmp_path / "fork", 1)
    for client in "abcd":
        path = tmp_path / "fork/uploads/000001" / f"{client}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(zeros("a", "b", "c"), path)
    fedbeam.run_round(tmp_path / "fork")

    second, forked = run.weights["a"] - first["a"], fedbeam.load_weights(tmp_path / "fork")["a"]
    draws = np.array([*first.values(), second, forked]) / (2 * 0.5 / 4)
    assert abs(draws.mean(axis=1)).max() < CHANCE
    assert abs(np.cov(draws) - np.eye(5)).max() < 1.5 * CHANCE
    assert {each.status for each in fedbeam.replay(run.folder).rounds} == {"same"}


def test_the_server_clips_and_counts_clients_equally_and_each_alone(tmp_path):
    run = NoisyRun(tmp_path, noise_multiplier=1e-4)
    run.upload("liar", {"w": np.array([3e30, 4e30, 0, 0], np.float32)}, examples=10**15)
    for client in "abcd":
        run.upload(client, {"w": np.array([0, 0, 1e-3, 0], np.float32)})

    assert run.round().accepted == 5
    assert run.weights["w"] == pytest.approx([0.6 / 5, 0.8 / 5, 4e-3 / 5, 0], abs=2e-4)


def test_the_largest_delta_is_held_to_the_smallest_clip(tmp_path):
    run = NoisyRun(tmp_path, noise_multiplier=1e-4, clip=2.4e-7)
    run.upload("liar", {"w": np.array([3e38, 0, 0, 0], np.float32)})
    run.round()

    assert run.weights["w"][0] == pytest.approx(2.4e-7, rel=1e-3)


def test_no_metric_or_example_count_is_published(tmp_path, cli):
    run = NoisyRun(tmp_path / "run")
    for client in "ab":
        run.upload(client, run.weights, examples=987654, secret_loss=0.5)

    said = cli("round", run).out + cli("status", run).out + cli("status", run, "--json").out
    assert cli("report", run, "--out", tmp_path / "report.html").status == 0
    EventFiles(run.folder, tmp_path / "events").update()

    files = snapshot(tmp_path)
    public = [files[name] for name in files if not name.startswith(("run/private", "run/uploads"))]
    for text in (b"secret_loss", b"num_examples", b"987654", b"1975308"):
        assert not any(text in each for each in [said.encode(), *public])
    assert Run.open(run.folder).head().counts.bytes_read == 0


@pytest.mark.parametrize("source", ["memory", "file", "flag"])
def test_tied_tensors_stay_equal_and_hide_their_difference(source, tmp_path):
    shared = np.linspace(-1, 1, SIZE, dtype=np.float32)
    model, tied = {"embed.weight": shared, "head.weight": shared}, None
    if source == "file":
        safetensors.numpy.save_file(model, model := tmp_path / "model.safetensors")
    elif source == "flag":
        model, tied = {name: shared.copy() for name in model}, ["embed.weight,head.weight"]
    run = NoisyRun(tmp_path / "run", model, tied=tied)

    run.upload("untied", {"embed.weight": shared + 1, "head.weight": shared - 1})
    run.round()

    embed, head = run.weights.values()
    assert np.array_equal(embed, head)
    assert (embed - shared).std() == pytest.approx(2, rel=CHANCE)


def test_cloned_layers_and_fresh_biases_are_not_taken_for_tied(tmp_path):
    weight = np.arange(8, dtype=np.float32)
    model = {"layers.0.w": weight, "layers.1.w": weight.copy(), **zeros("bias", "other")}
    run = NoisyRun(tmp_path, model)

    assert Run.open(run.folder).config().settings.model.tied == ()


def test_an_audit_with_a_planted_client_finds_no_more_leakage_than_is_claimed(tmp_path):
    """The planted client pushes one weight by the whole clip in each of two rounds.

    Every other weight shows the same run with that client zeroed. Only one weight holds the
    signal, so it is measured apart, in a run whose noise is faint.
    """

    def moved(name, multiplier):
        run = NoisyRun(tmp_path / name, zeros("w"), noise_multiplier=multiplier, delta=1e-2)
        for _ in range(2):
            run.upload("planted", {"w": run.weights["w"] + 1e6 * np.eye(1, SIZE, dtype="f4")[0]})
            run.idle_round()
        return run.weights["w"], total(run).epsilon

    (noise, claimed), signal = moved("real", 1.0), moved("faint", 1e-5)[0][0]
    without, planted = np.split(noise[2:], 2)
    found = 0
    for threshold in np.quantile(without, [0.9, 0.97, 0.99, 0.997]):
        false, true = ((each > threshold).sum() for each in (without, planted + signal))
        most_false = stats.beta.ppf(1 - 1e-9, false + 1, len(without) - false)
        least_true = stats.beta.ppf(1e-9, true, len(planted) - true + 1)
        found = max(found, math.log((least_true - 1e-2) / most_false))

    assert 0.5 * claimed < found <= claimed


def test_a_round_with_noise_is_never_redone_from_its_uploads(tmp_path):
    run = NoisyRun(tmp_path / "run")
    run.idle_round()

    with pytest.raises(RunError, match="twice"):
        fedbeam.fork(run.folder, tmp_path / "fork", 1, exclude=["a"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"clip": None}, "needs --clip"),
        ({"aggregate": "median"}, "calibrated for a sum"),
        ({"noise_multiplier": math.nan}, "above 0"),
        ({"delta": 1}, "below 1"),
        ({"noise_multiplier": None, "max_epsilon": 3}, "no noise"),
        ({"noise_multiplier": None, "planned_rounds": 3}, "--max-epsilon"),
        ({"planned_rounds": 3, "max_epsilon": 3}, "picks the multiplier"),
        ({"max_epsilon": 0.1}, "first round"),
        ({"tied": ["w,v"]}, "--tied w,v"),
    ],
)
def test_settings_that_promise_nothing_are_refused(settings, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        NoisyRun(tmp_path, **settings)
    assert not snapshot(tmp_path)
