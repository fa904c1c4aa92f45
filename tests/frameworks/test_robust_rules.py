import numpy as np
import pytest
from flwr.server.strategy import aggregate

from examples import liars
from tests.support.model_runs import ModelRun


@pytest.mark.parametrize("count", [10, 15])
@pytest.mark.parametrize("rule", ["median", "trimmed-mean", "krum"])
def test_each_rule_agrees_with_flowers(tmp_path, rule, count):
    random = np.random.default_rng(count)
    model, *uploads = (
        [random.standard_normal(shape, "f4") for shape in [(30, 7), 7]] for _ in range(count + 1)
    )
    run = ModelRun(tmp_path, model, aggregate=rule)
    run.upload_all([{"0": kernel, "1": bias} for kernel, bias in uploads])
    results = [(upload, 1) for upload in uploads]  # Flower's Multi-Krum weighs by examples.
    expected = {
        "median": lambda: aggregate.aggregate_median(results),
        "trimmed-mean": lambda: aggregate.aggregate_trimmed_avg(results, 0.2),
        "krum": lambda: aggregate.aggregate_krum(results, count // 5, count - count // 5),
    }[rule]()

    run.round()

    for found, wanted in zip(run.weights, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_each_rule_withstands_the_liars_that_ruin_the_mean(tmp_path):
    # Each round needs all the clients, so the lies must pass the size check.
    curves = liars.main(tmp_path / "liars.svg")

    clean = curves.pop(liars.CLEAN)[-1]
    assert clean > 0.9
    assert curves.pop("mean")[-1] < 0.5
    assert min(curve[-1] for curve in curves.values()) > clean - 0.03
