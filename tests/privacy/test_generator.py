"""The generator that all of fedbeam's own noise comes from."""

import hashlib
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedbeam.privacy.noise import Generator, log
from fedbeam.privacy.seeds import Seed

SEED = Seed(bytes(32))


@pytest.mark.both
def test_a_seed_gives_the_same_bits_under_every_numpy():
    noise = Generator(SEED, "a")
    drawn = [noise.normal(50_000), noise.integers(1000, 99)]
    drawn.append(noise.add_gaussian(np.arange(99.0), 0.3))

    digest = hashlib.sha256(b"".join(each.tobytes() for each in drawn)).hexdigest()
    assert digest == "d06f295c8289585b3e25609175a5ca662c6d5a55926ada882843a7d81349559b"


def test_normal_values_follow_the_bell_curve_into_its_tails():
    values = Generator(SEED, "curve").normal(1_000_000)

    assert stats.kstest(values, "norm").pvalue > 0.01
    beyond = int((abs(values) > 4).sum())
    assert stats.binomtest(beyond, len(values), 2 * stats.norm.sf(4)).pvalue > 0.01


def test_labels_seeds_and_neighbouring_values_are_uncorrelated():
    streams = [Generator(SEED, "a"), Generator(SEED, "b"), Generator(SEED.derive("other"), "a")]
    values = [stream.normal(100_001) for stream in streams]
    rows = np.array([*(each[1:] for each in values), values[0][:-1]])

    for powers in (rows, rows**2):
        assert abs(np.corrcoef(powers) - np.eye(4)).max() < 4 / math.sqrt(100_000)


@given(st.lists(st.integers(0, 20_000), min_size=1, max_size=4))
def test_normal_values_do_not_depend_on_how_they_are_asked_for(counts):
    noise = Generator(SEED, "parts")
    parts = np.concatenate([noise.normal(count) for count in counts])

    assert np.array_equal(parts, Generator(SEED, "parts").normal(sum(counts)))


@pytest.mark.parametrize("bound", [3, 200, 3 << 61])
def test_integers_are_uniform_whatever_the_bound(bound):
    values = Generator(SEED, "integers").integers(bound, 3000).tolist()

    assert 0 <= min(values) <= max(values) < bound
    assert stats.chisquare(np.bincount([3 * each // bound for each in values])).pvalue > 0.001


def test_a_noisy_value_keeps_no_low_bits_of_the_true_one():
    noisy = Generator(SEED, "grid").add_gaussian(np.full(10_000, 1 / 3), 0.75)

    assert np.array_equal(noisy * 2**24, np.rint(noisy * 2**24))
    assert noisy.std() == pytest.approx(0.75, rel=0.03)


@given(st.floats(1e-300, 1e300))
def test_the_portable_logarithm_is_accurate(value):
    assert log(np.array([value]))[0] == pytest.approx(math.log(value), rel=1e-15, abs=1e-300)
