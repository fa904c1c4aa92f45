"""Measurements, for people who write plans themselves."""

import numpy as np
import pytest
import tensorflow as tf

import fedbeam
from fedbeam.compiler.federated import computation_pb2, tff


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def placeholder(shape, dtype=tf.int32):
    return tf.compat.v1.placeholder(dtype, shape, "t")


def test_a_measurement_carries_its_type():
    tff_type = tff.TensorType(np.str_, [None])

    measurement = fedbeam.make_measurement(placeholder([2], tf.string), "words", tff_type)

    assert (measurement.read_op_name, measurement.name) == ("t:0", "words")
    carried = computation_pb2.Type.FromString(measurement.tff_type)
    assert tff.types.deserialize_type(carried) == tff_type


@pytest.mark.parametrize("tff_type", [(np.float32, [2]), (np.int32, [3]), (np.int32, [])])
def test_a_measurement_of_another_type_is_a_value_error(tff_type):
    with pytest.raises(ValueError, match="do not match"):
        fedbeam.make_measurement(placeholder([2]), "m", tff.TensorType(*tff_type))
