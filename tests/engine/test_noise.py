import base64
import itertools
import logging
import pickle

import apache_beam as beam
import numpy as np
import pytest
import tensorflow as tf

import fedbeam
from fedbeam import checkpoints
from fedbeam.errors import RunError
from fedbeam.steps.round import apply, fold_shard
from fedbeam.transforms import RunRound
from tests.support.corpus import Case
from tests.support.plans import SmallRun, v1_plan

SIZE = 20_000
ZEROS = {name: np.zeros(SIZE, "f4") for name in "abc"}


def assert_independent(draws):
    for draw in draws:
        assert draw.std() == pytest.approx(1, abs=0.04)
    for first, second in itertools.combinations(draws, 2):
        assert abs(np.corrcoef(first, second)[0, 1]) < 6 / SIZE**0.5


@tf.function
def draw():
    return tf.random.normal([SIZE])


@tf.function
def draw_through_another():
    return draw()


def draw_in_a_loop():
    # If both turns drew the same numbers, the difference would be zero.
    body = lambda turn, total: (turn + 1, draw() - total)  # noqa: E731
    return tf.while_loop(lambda turn, _: turn < 2, body, (0, tf.zeros(SIZE)))[1] / 2**0.5


def draw_in_a_branch():
    return tf.cond(tf.compat.v1.placeholder_with_default(True, []), draw, lambda: tf.zeros(SIZE))


def noisy_run(folder, noise, **settings):
    plan = v1_plan(ZEROS, apply=lambda state, total: noise())
    return SmallRun(folder, plan, ZEROS, **settings)


@pytest.mark.parametrize(
    "noise",
    [
        lambda: tf.random.normal([SIZE]),
        draw,
        draw_through_another,
        draw_in_a_loop,
        draw_in_a_branch,
    ],
)
def test_noise_is_independent_between_tensors_rounds_and_runs_and_replays(noise, tmp_path):
    draws = []
    for name in ("first", "second"):
        run = noisy_run(tmp_path / name, noise)
        for _ in range(2):
            run.upload({"client": 0}).round()
            draws += checkpoints.decode(run.savepoint()).values()

    assert_independent(draws)
    assert [each.status for each in fedbeam.replay(tmp_path / "first").rounds] == ["same"] * 2


@pytest.mark.parametrize("shard_size", [1, 2])
def test_noise_is_independent_between_shards_and_between_clients(shard_size, tmp_path):
    plan = v1_plan(ZEROS, accumulate=lambda total, value: total + draw() * value)
    run = SmallRun(tmp_path, plan, ZEROS, shard_size=shard_size)

    run.upload({"plus": 0.5**0.5, "minus": -(0.5**0.5)}).round()

    assert_independent(list(checkpoints.decode(run.savepoint()).values()))
    assert fedbeam.replay(tmp_path).ok


def draw_in_a_dataset():
    return tf.data.Dataset.range(1).map(lambda _: draw()).get_single_element()


def draw_from_the_clock():
    micros = tf.cast(tf.timestamp() * 1e6, tf.int64)
    return tf.random.stateless_uniform([SIZE], tf.stack([micros, micros]))


@pytest.mark.parametrize("noise", [draw_in_a_dataset, draw_from_the_clock])
def test_randomness_that_cannot_be_seeded_runs_and_is_not_replayable(noise, tmp_path):
    run = noisy_run(tmp_path, noise)

    assert not fedbeam.check(tmp_path / "plan.pb").replayable
    assert not run.upload({"client": 0}).round().commit.replayable
    assert "not replayable" in " ".join(fedbeam.replay(tmp_path).rounds[0].causes)


def test_a_seed_in_the_state_is_reported_and_bars_forks(tmp_path, cli):
    run = noisy_run(tmp_path / "run", lambda: tf.random.stateless_normal([SIZE], [1, 2]))

    assert "keeps the seed in its state" in cli("check", run.folder / "plan.pb").out
    with pytest.raises(RunError, match="seed in its state"):
        fedbeam.fork(run.folder, tmp_path / "fork", 1)


def test_the_seed_stays_in_private(tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "apache_beam")
    run = noisy_run(tmp_path, draw).upload({"client": 0})
    attempt = fedbeam.begin_round(tmp_path)
    secret = (tmp_path / attempt.seed.path).read_bytes()
    with beam.Pipeline("FnApiRunner") as pipeline:
        _ = pipeline | RunRound(attempt)

    public = [p for p in run.folder.rglob("*") if p.is_file() and "private" not in p.parts]
    places = [repr(attempt), caplog.text, *capfd.readouterr()]
    texts = [place.encode() for place in places] + [path.read_bytes() for path in public]
    texts.append(pickle.dumps(attempt))
    for spelling in (
        secret,
        secret.hex().encode(),
        base64.b64encode(secret),
        repr(secret).encode(),
    ):
        assert not any(spelling in text for text in texts)
    assert all(p.stat().st_mode & 0o077 == 0 for p in (tmp_path / "private").rglob("*"))


def test_the_noise_multiplier_is_right_in_80_of_80_steps(tmp_path):
    case = Case("dp_noise-v1")
    attempt = fedbeam.begin_round(case.init(tmp_path), 1, case.updates(1))
    partials = [fold_shard(shard) for shard in attempt.shards]

    for _ in range(80):
        stored = checkpoints.decode(apply(partials).files["savepoint.ckpt"])
        multiplier = stored["server/aggregator/inner_agg/dp_event/events/0/noise_multiplier"]
        assert multiplier == pytest.approx(0.375)
