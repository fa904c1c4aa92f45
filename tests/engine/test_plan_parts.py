"""The helpers for people who write plans themselves. These need no TFF."""

import pytest
import tensorflow as tf

import fedbeam


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def placeholder(shape, dtype=tf.int32):
    return tf.compat.v1.placeholder(dtype, shape, "t")


@pytest.mark.parametrize(
    ("name", "stat_name"), [("foo/bar", "client/bar"), ("a/b/c", "client/b/c"), ("a", "client")]
)
def test_a_metric_reads_its_variable(name, stat_name):
    variable = tf.Variable(7, name=name)

    metric = fedbeam.make_metric(variable, "client")

    assert metric.stat_name == stat_name
    with tf.compat.v1.Session() as session:
        session.run(variable.initializer)
        assert session.run(metric.variable_name) == 7


@pytest.mark.parametrize(
    ("shape", "hint", "wanted"),
    [
        ([2, 3], [9], [2, 3]),
        ([None, 3], [2, None], [2, 3]),
        (None, tf.TensorShape([4]), [4]),
        ([None], None, [None]),
    ],
)
def test_a_hint_fills_in_only_what_is_unknown(shape, hint, wanted):
    spec = fedbeam.make_tensor_spec_from_tensor(placeholder(shape), hint)

    assert (spec.name, spec.dtype, spec.shape.as_list()) == ("t:0", tf.int32, wanted)


def test_an_incompatible_hint_is_a_type_error():
    with pytest.raises(TypeError, match="incompatible"):
        fedbeam.make_tensor_spec_from_tensor(placeholder([None, 3]), [2, 4])
