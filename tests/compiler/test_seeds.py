"""DP-FTRL's noise seed comes from the operating system, not from the clock."""

import secrets
import time

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_privacy

from fedbeam.compiler.federated import tff
from fedbeam.compiler.process import initial_tensors
from tests.compiler import learning
from tests.compiler.counting import Fields, local


def initial(initialize):
    return initial_tensors(initialize, initialize.type_signature.result)


def named(tensors, ending):
    [tensor] = [tensor for name, tensor in tensors.items() if name.endswith(ending)]
    return tensor


def test_the_first_noise_is_drawn_from_the_secret_seed(monkeypatch):
    monkeypatch.setattr(secrets, "randbits", lambda bits: 1 << 61)

    state = initial(learning.dp_ftrl().initialize)

    seeds = named(state, "/seeds")
    assert (seeds > 1 << 61).all()
    # Each of the model's four tensors has used one seed.
    noise = tf.random.stateless_normal([4, 3], seeds - 4, stddev=0.5)
    np.testing.assert_allclose(named(state, "/level_buffer/0")[0], noise, 1e-6)


def test_a_chosen_seed_is_kept():
    assert named(initial(learning.dp_ftrl(noise_seed=40).initialize), "/seeds").tolist() == [44, 44]


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_only_seeds_stop_reading_the_clock(wrap):
    generator = tensorflow_privacy.tree_aggregation.GaussianNoiseGenerator(1.0, [])
    start = local(wrap(lambda: Fields(seeds=generator.initialize().seeds, began=tf.timestamp())))
    initialize = tff.federated_computation(lambda: tff.federated_eval(start, tff.SERVER))

    first, second = initial(initialize), initial(initialize)

    assert (abs(first["server/seeds"] - second["server/seeds"]) > 1 << 32).all()
    assert first["server/began"] == pytest.approx(time.time(), abs=600)
