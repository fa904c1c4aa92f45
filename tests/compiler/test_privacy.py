"""The totals of plans that are compiled from TFF's own DP aggregators."""

import pytest

import fedbeam
from fedbeam.compiler.federated import tff
from fedbeam.errors import UsageError
from tests.compiler import learning, reference
from tests.support.privacy import exact_epsilon, total

pytestmark = pytest.mark.slow
FACTORY = tff.aggregators.DifferentiallyPrivateFactory


def compiled(process):
    plan, checkpoint = fedbeam.compile_plan(process, preprocess=learning.parser(), tflite=False)
    return {"plan": plan, "checkpoint": checkpoint, "min_clients": 1}


def simulate_strangers(run, folder, rounds):
    """Runs rounds that have no client in common."""
    [examples, *_] = reference.three_rounds(learning.regression_examples)[0].values()
    for round in range(rounds):
        data = reference.write_clients(folder / f"data-{round}", {f"client-{round}": examples})
        fedbeam.simulate(run, data)


def assert_spent(run, exact):
    assert exact <= total(run).epsilon <= 1.005 * exact


def test_a_fixed_clip_spends_its_multiplier(tmp_path):
    process = learning.unweighted(FACTORY.gaussian_fixed(1.5, 5.0, 0.1))
    fedbeam.init_run(tmp_path / "run", **compiled(process))

    simulate_strangers(tmp_path / "run", tmp_path, 2)

    assert_spent(tmp_path / "run", exact_epsilon(1.5, 2))


def test_dp_ftrl_spends_by_the_depth_of_its_tree_once_participation_is_limited(tmp_path):
    files, run = compiled(learning.dp_ftrl()), tmp_path / "run"
    with pytest.raises(UsageError, match="--max-participations"):
        fedbeam.init_run(run, **files, max_epsilon=50)
    fedbeam.init_run(run, **files, max_participations=1, max_epsilon=exact_epsilon(0.5, 3.5))

    simulate_strangers(run, tmp_path, 4)

    assert_spent(run, exact_epsilon(0.5, 3))
    assert total(run).rounds_left == 3
    assert "the savepoints" in total(run).not_covered


def test_a_chosen_seed_has_no_bound(tmp_path):
    fedbeam.init_run(tmp_path, **compiled(learning.dp_ftrl(noise_seed=40)), max_participations=1)

    assert total(tmp_path).epsilon is None
    assert "seed was chosen" in total(tmp_path).no_bound
