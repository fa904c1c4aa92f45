"""A budget, a limit on participations and a change, in a bucket."""

import pytest

import fedbeam
from tests.support.privacy import NoisyRun, exact_epsilon


@pytest.mark.slow
def test_a_private_run_changes_and_stops_in_a_bucket(store, name):
    run = NoisyRun(store.folder(name), max_participations=2, max_epsilon=exact_epsilon(2, 2.5))
    run.idle_round("a")
    run.upload("a", run.weights)

    assert fedbeam.configure(run.folder, client_config={"lr": 1}, momentum=0.5).set_aside == 1
    assert run.idle_round("ab").accepted == 2
    assert list(run.idle_round("ab").rejected) == ["a"]
    assert fedbeam.replay(run.folder).ok
    fedbeam.configure(run.folder, max_participations=3)
    with pytest.raises(fedbeam.BudgetError):
        run.idle_round("c")
