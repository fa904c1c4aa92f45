"""The samplers, and what a release does over many seeds."""

import math

import numpy as np
import pytest
from scipy import stats

from fedbeam import checkpoints
from fedbeam.compiler import compile_query
from fedbeam.engine.queries.contributions import contribute
from fedbeam.engine.queries.groups import Groups
from fedbeam.engine.queries.query import read_query
from fedbeam.engine.queries.release import release
from fedbeam.privacy import discrete
from fedbeam.privacy.noise import Generator
from fedbeam.privacy.seeds import Seed
from tests.support.analytics import private

SEEDS, KEYS = 40, 2000
DRAWS = SEEDS * KEYS


def generator(number=0):
    return Generator(Seed(b"%d" % number), "test")


def table_of(kind="int64", bound=1, **options):
    query = private(**options) | {"keys": {"id": "int64"}}
    plan, initial = compile_query(query | {"sums": {"n": {"type": kind, "max": bound}}})
    configs = plan.phase[0].server_phase_v2.aggregations
    return read_query(configs, checkpoints.decode(initial)).tables[0]


def released(table, total, contributors=1):
    """Returns the noisy sums that come out of many like groups, under many seeds."""
    totals = [np.full(KEYS, total, table.sums[0].output.dtype), np.full(KEYS, contributors)]
    groups = Groups([np.arange(KEYS)], totals[: 1 + bool(table.minimum)])
    return np.concatenate([release(table, groups, generator(n))[0].totals[0] for n in range(SEEDS)])


def assert_rate(count, chance, draws=DRAWS):
    assert abs(count - draws * chance) <= 4 * math.sqrt(draws * chance * (1 - chance))


@pytest.mark.parametrize("scale", [1, 3])
@pytest.mark.parametrize("power", [1, 2])
def test_a_sampler_gives_each_integer_its_exact_share(power, scale):
    sample = discrete.laplace if power == 1 else discrete.gaussian
    values = np.arange(-200, 201)
    weights = np.exp(-((abs(values) / scale) ** power) / power)
    bins = 4 * scale

    drawn = np.clip(sample(generator(), scale, 100_000), -bins, bins) + bins

    wanted = np.bincount(np.clip(values, -bins, bins) + bins, weights / weights.sum())
    assert (
        stats.chisquare(np.bincount(drawn, minlength=len(wanted)), wanted * 100_000).pvalue > 1e-3
    )


@pytest.mark.parametrize("scale", [(1 << 30) - 5, discrete.MAX_STEPS])
def test_a_large_scale_overflows_nothing(scale):
    for sample, shape in [(discrete.laplace, "laplace"), (discrete.gaussian, "norm")]:
        assert stats.kstest(sample(generator(), scale, 20_000) / scale, shape).pvalue > 1e-3


def test_the_noise_of_a_seed_never_changes():
    assert discrete.laplace(generator(), 1000, 4).tolist() == [-115, -808, -437, 155]
    assert discrete.gaussian(generator(), 1000, 4).tolist() == [-808, 437, -155, -490]


@pytest.mark.parametrize("kind", ["int64", "float64"])
@pytest.mark.parametrize(("groups", "mechanism"), [(4, "laplace"), (100, "gaussian")])
def test_the_noise_has_the_calibrated_size_and_shape(kind, groups, mechanism):
    table = table_of(kind, max_groups=groups)
    (noise,) = table.calibration.sums

    errors = released(table, 10**6) - 10**6

    assert (noise.mechanism, len(errors), errors.dtype) == (mechanism, DRAWS, kind)
    assert errors.std() == pytest.approx(noise.stddev, rel=0.015)
    assert abs(errors.mean()) < 4 * noise.stddev / math.sqrt(DRAWS)
    assert stats.kurtosis(errors) == pytest.approx(3 if mechanism == "laplace" else 0, abs=0.4)


@pytest.mark.parametrize("kind", ["int64", "float64"])
@pytest.mark.parametrize(("groups", "delta"), [(1, 0.01), (20, 0.5)])
def test_a_lone_clients_key_is_released_as_rarely_as_calibrated(kind, groups, delta):
    table = table_of(kind, max_groups=groups, delta=delta)
    spent = delta if table.calibration.sums[0].mechanism == "laplace" else delta / 2

    assert_rate(len(released(table, 1)), 1 - (1 - spent) ** (1 / (2 * groups)))


@pytest.mark.parametrize(
    ("contributors", "chance"), [(1, 0), (2, 0.0025031), (4, 0.1576653), (5, 0.8863412), (99, 1)]
)
def test_selection_keeps_a_group_by_its_contributors(contributors, chance):
    table = table_of(minimum=2, epsilon=8, delta=0.01, max_groups=2)

    assert_rate(len(released(table, 1, contributors)), chance)


@pytest.mark.parametrize("epsilon", [1e6, 1e12, 1e19])
def test_the_faintest_noise_changes_no_integer_and_still_hides_a_lone_key(epsilon):
    table = table_of(epsilon=epsilon, delta=1e-9)

    assert (set(released(table, 2)), len(released(table, 1))) == ({2}, 0)


def test_a_noisy_float_lies_on_one_grid_whatever_was_added_up():
    table = table_of("float64", epsilon=50, max_groups=50)
    columns = {"id": np.arange(50), "n": np.random.default_rng(0).random(50)}
    groups, _ = contribute(table, columns, [50], [], generator())

    noisy, _ = table.grids[0].add(generator(), groups.totals[0])

    assert not (noisy % table.grids[0].step).any()
    assert groups.totals[0] == pytest.approx(columns["n"], abs=1e-7)


def test_a_client_keeps_each_of_its_groups_equally_often():
    clients, table = 4000, table_of(max_groups=2)
    columns = {"id": np.tile([0, 0, 0, 1, 2, 3, 4], clients), "n": np.ones(7 * clients, "i8")}

    groups, _ = contribute(table, columns, [7] * clients, [], generator())

    assert groups.totals[0].sum() == 2 * clients
    for count in groups.totals[0]:
        assert_rate(count, 2 / 5, clients)
