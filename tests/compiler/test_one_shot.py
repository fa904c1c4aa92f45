"""A computation of client data alone compiles as it is, and its result is the round's metrics."""

import numpy as np
import pytest
import tensorflow as tf

import fedbeam
from fedbeam.compiler.federated import tff
from fedbeam.compiler.process import with_empty_state
from fedbeam.errors import PlanError
from tests.compiler import counting, reference

ROUNDS = reference.three_rounds(counting.counted_examples)[:1]


def words(examples):
    return examples.map(lambda example: counting.feature(example, "word", tf.string))


def batches(examples):
    return words(examples).batch(1)


def heavy_hitters(**options):
    return tff.analytics.heavy_hitters.iblt.build_iblt_computation(capacity=20, **options), batches


def comparable(tensors):
    """Drops the time, and sorts the heavy hitters, which come in the order of a hash table."""
    order = np.argsort(tensors.get("metrics/heavy_hitters", []))
    return {
        name: tensor[order] if "heavy_hitters" in name else tensor
        for name, tensor in tensors.items()
        if "timestamp" not in name
    }


ANALYTICS = {
    "heavy hitters": heavy_hitters,
    "secure heavy hitters": lambda: heavy_hitters(secure_sum_bitwidth=32, k_anonymity=2),
    "distinct": lambda: (
        tff.analytics.count_distinct.create_federated_hyperloglog_computation(),
        words,
    ),
}


@pytest.mark.parametrize(
    ("name", "phase"),
    [
        ("distinct", "v1"),
        pytest.param("heavy hitters", "v2", marks=pytest.mark.slow),
        pytest.param("secure heavy hitters", "v1", marks=pytest.mark.slow),
    ],
)
def test_tffs_analytics_agree_with_its_runtime(tmp_path, name, phase):
    computation, preprocess = ANALYTICS[name]()
    compiled = fedbeam.compile_plan(computation, preprocess=preprocess, phase=phase)

    [result] = reference.in_fedbeam(tmp_path, compiled, ROUNDS)

    found = reference.savepoint(result)
    [wanted] = reference.in_tff(
        with_empty_state(computation), compiled.checkpoint, ROUNDS, preprocess
    )
    reference.assert_close(comparable(found), comparable(wanted))
    assert np.size(found.get("metrics/heavy_hitters", found.get("metrics")))


def test_several_datasets_may_be_its_arguments(tmp_path):
    @tff.federated_computation(counting.DATA, counting.DATA)
    def both(train, test):
        return tff.federated_sum(counting.plus(counting.totals(train), counting.totals(test)))

    [result] = reference.in_fedbeam(tmp_path, fedbeam.compile_plan(both), [{"a": [{"count": [4]}]}])

    assert result.metrics == {"server": 8}


def test_a_result_that_stays_on_the_clients_is_refused():
    with pytest.raises(PlanError, match="results lie at the server"):
        fedbeam.compile_plan(tff.federated_computation(counting.totals, counting.DATA))
