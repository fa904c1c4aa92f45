"""The total of an analytics run, whose rounds are plain (epsilon, delta) releases."""

import pytest

import fedbeam
from fedbeam.errors import UsageError
from tests.support.analytics import private, start, upload, words
from tests.support.privacy import total


def release(run, round):
    upload(run, [words(a=1)], round)
    fedbeam.run_round(run)


def test_releases_add_up_until_the_budget_is_spent(tmp_path):
    run = start(tmp_path, private(), max_epsilon=2.5, delta=1e-4)
    for round in (1, 2):
        release(run, round)

    assert total(run).epsilon == pytest.approx(2, abs=1e-3)
    assert (total(run).neighbours, total(run).rounds_left) == ("replace-one", 0)
    with pytest.raises(fedbeam.BudgetError):
        release(run, 3)


def test_a_changed_epsilon_is_spent_from_the_next_release_on(tmp_path):
    run = start(tmp_path, private())
    release(run, 1)
    with pytest.raises(UsageError, match="no such tensor") as refusal:
        fedbeam.configure(run, set={"eps": 0.5})
    name = str(refusal.value).partition("nearest are ")[2].split(",")[0]

    fedbeam.configure(run, set={name: 0.5})
    release(run, 2)

    assert (total(run).epsilon, total(run).delta) == (1.5, 2e-6)
    with pytest.raises(UsageError, match="--yes"):
        fedbeam.configure(run, set={name: 1e20})


def test_choosing_groups_costs_twice_when_a_client_is_replaced(tmp_path):
    run = start(tmp_path, private(minimum=5))
    release(run, 1)

    assert (total(run).epsilon, total(run).delta) == (1.5, 1.5e-6)
