"""A computation that cannot be a plan gets an error that names the cause and the remedy."""

import numpy as np
import pytest
import tensorflow as tf

import fedbeam
from fedbeam.compiler.federated import tff
from fedbeam.errors import PlanError
from tests.compiler import learning
from tests.compiler.counting import (
    DATA,
    NUMBER,
    Fields,
    local,
    no_broadcast,
    plus,
    process,
    starting_at,
    totals,
    two_datasets,
)


def summed(data):
    return tff.federated_sum(totals(data))


def initialize_with_argument():
    return tff.federated_computation(lambda start: start, NUMBER), no_broadcast()[1]


def second_trip(state, data):
    again = plus(tff.federated_broadcast(summed(data)), totals(data))
    return state, tff.federated_sum(again)


def dataset_in_state():
    numbers = local(lambda: tf.data.Dataset.range(3))
    initialize = tff.federated_computation(lambda: tff.federated_eval(numbers, tff.SERVER))
    state_type = initialize.type_signature.result
    return initialize, tff.federated_computation(lambda s, d: (s, summed(d)), state_type, DATA)


def with_select(state, data):
    keys = tff.federated_map(local(lambda total: tf.stack([total % 2])), totals(data))
    picked = tff.federated_select(
        keys,
        tff.federated_value(1, tff.SERVER),
        state,
        local(lambda s, k: s + k, np.int32, np.int32),
    )
    total = tff.federated_map(local(lambda slices: slices.reduce(0, tf.add)), picked)
    return state, tff.federated_sum(total)


def mapped(function):
    return lambda state, data: (state, tff.federated_map(local(function), summed(data)))


REFUSED = {
    "initialize takes arguments.*must take none": initialize_with_argument,
    "does not fit next's first argument": lambda: (starting_at(1.5), no_broadcast()[1]),
    "value of server is float64.*int32": lambda: (no_broadcast()[1], np.float64(2)),
    "does not fit its first argument": lambda: process(
        lambda state, data: (tff.federated_zip((state, state)), summed(data))
    ),
    "must return the state and the metrics": lambda: process(lambda state, data: summed(data)),
    "both at the server": lambda: process(lambda state, data: (summed(data), totals(data))),
    "must take two arguments": lambda: (
        starting_at(1),
        tff.federated_computation(lambda state: (state, state), NUMBER),
    ),
    "broadcast that depends on an aggregate": lambda: process(second_trip),
    "no aggregation": lambda: process(lambda state, data: (state, state)),
    "server is a dataset": dataset_in_state,
    "tff.federated_select.*Broadcast": lambda: process(with_select),
    "uint32, which a checkpoint cannot hold": lambda: process(
        mapped(lambda total: tf.cast(total, tf.uint32))
    ),
    "serialized tf.Examples.*--preprocess": learning.weighted,
    "alone has no initial state": lambda: no_broadcast()[1],
    "int cannot be compiled": lambda: 3,
    "A Sequential cannot be compiled.*LearningProcess": lambda: tf.keras.Sequential,
    "holds no next computation": lambda: (b"not", b"computations"),
    "needs arguments": lambda: lambda rate: None,
    r"test_refusals.py, line \d+: ZeroDivisionError": lambda: lambda: 1 / 0,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusal_names_its_cause(tmp_path, message):
    source = REFUSED[message]()

    with pytest.raises(PlanError, match=message):
        fedbeam.compile_plan(source, out=tmp_path / "out")

    assert not (tmp_path / "out").exists()


def test_preprocessing_must_give_the_client_data():
    with pytest.raises(PlanError, match="must turn serialized examples"):
        fedbeam.compile_plan(no_broadcast, preprocess=lambda examples: examples.batch(2))


@pytest.mark.parametrize("selectors", ["app:/one", {"train": "app:/a", "tset": "app:/b"}])
def test_each_dataset_needs_its_selector(selectors):
    with pytest.raises(PlanError, match=r"data/train, data/test\. Give one selector for each"):
        fedbeam.compile_plan(two_datasets, selectors=selectors)


def test_a_metric_that_v2_cannot_name_falls_back_to_v1():
    source = process(lambda state, data: (state, Fields([("recall@5 żubr", summed(data))])))

    [metric] = fedbeam.compile_plan(source).plan.phase[0].server_phase.metrics

    assert metric.stat_name == "server/recall@5 żubr"
