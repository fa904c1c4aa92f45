"""The ledger against the exact curves, worked out here without dp-accounting."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from fedbeam.privacy.accounting import NO_NOISE, Event, Ledger, pick_noise_multiplier, round_up
from tests.support.privacy import exact_epsilon

pytestmark = pytest.mark.both


def epsilon(ledger, delta=1e-6):
    return ledger.bound(delta)[0]


@pytest.mark.parametrize("rounds", [1, 7, 100, 10_000])
@pytest.mark.parametrize(("multiplier", "delta"), [(0.1, 1e-6), (1, 1e-12), (8, 1e-3), (500, 1e-6)])
def test_epsilon_is_never_below_the_exact_curve_and_barely_above(multiplier, delta, rounds):
    ledger = Ledger().add(Event.gaussian(multiplier), rounds=rounds)

    exact = exact_epsilon(multiplier, rounds, delta)
    assert exact <= epsilon(ledger, delta) <= 1.0001 * exact
    assert len(ledger.events) == 1


@settings(max_examples=15)
@given(st.lists(st.floats(0.5, 20), min_size=1, max_size=6), st.integers(1, 4))
def test_a_client_is_taken_to_be_in_the_costliest_rounds_that_it_may_be(multipliers, limit):
    ledger = Ledger()
    for multiplier in multipliers:
        ledger = ledger.add(Event.gaussian(multiplier), limit)

    together = sum(each**-2 for each in sorted(multipliers)[:limit]) ** -0.5
    assert epsilon(ledger) == pytest.approx(exact_epsilon(together, 1), rel=1e-4)


@pytest.mark.parametrize(
    ("limits", "most"), [([None, None, 1, 1], 3), ([3, 3, 3, 1, 1], 3), ([1, 1, 1, 3], 2)]
)
def test_a_later_limit_never_forgives_earlier_rounds(limits, most):
    ledger = Ledger()
    for limit in limits:
        ledger = ledger.add(Event.gaussian(2), limit)

    assert epsilon(ledger) == pytest.approx(exact_epsilon(2, most), rel=1e-4)


@pytest.mark.parametrize(("budget", "rounds"), [(0.5, 1), (8, 37), (3, 10_000)])
def test_the_picked_multiplier_allows_the_planned_rounds_and_hardly_more(budget, rounds):
    event = Event.gaussian(pick_noise_multiplier(Ledger(), rounds, budget, 1e-6, None))

    assert rounds <= Ledger().total(event, 1e-6, budget, None).rounds_left <= 1.002 * rounds


def test_many_releases_cost_what_randomized_response_would():
    def delta_at(total):
        lies = range(201)
        chances = stats.binom.pmf(lies, 200, 1 / (1 + math.exp(0.1)))
        return sum(chances * [max(1 - math.exp(total - 0.1 * (200 - 2 * n)), 0) for n in lies])

    exact = optimize.brentq(lambda total: delta_at(total) - 8e-7, 0, 20)

    assert exact <= epsilon(Ledger().add(Event.release(0.1, 1e-9), rounds=200)) <= 1.001 * exact


def test_releases_whose_deltas_pass_the_runs_are_stated_at_their_sum():
    event = Event.release(0.1, 1e-6)

    assert Ledger().add(event).bound(1e-6) == (0.1, 1e-6)
    assert Ledger().add(event, rounds=3).bound(1e-6) == (0.3, 3e-6)
    assert Ledger().total(event, 5e-6, 100, None).rounds_left == 5
    assert Ledger().total(event, 1e-3, 0.3, None).rounds_left == 3
    assert 1.09 < epsilon(Ledger().add(event).add(Event.release(1, 0)), 1e-5) <= 1.1


def test_a_tree_costs_each_level_that_a_clients_rounds_can_share():
    first = Event("tree", noise_multiplier=3, step=1)

    for limit, nodes in {1: 7, 2: 2 + 6 * 4}.items():
        ledger = Ledger().add(first, limit, rounds=100)
        assert epsilon(ledger) == pytest.approx(exact_epsilon(3, nodes), rel=1e-4)
    assert "used twice" in ledger.add(first, 2).no_bound


@pytest.mark.parametrize("other", [NO_NOISE, Event.gaussian(0), Event.release(1, 1e-9)])
def test_one_round_of_another_kind_leaves_no_number(other):
    total = Ledger().add(other).add(Event.gaussian(5)).total(Event.gaussian(5), 1e-6, None, None)

    assert total.epsilon is None
    assert total.no_bound


@given(st.floats(0, 1e30))
def test_a_printed_epsilon_is_never_too_small(value):
    assert value <= float(f"{round_up(value, 4):g}") <= 1.001 * value + 1e-300
