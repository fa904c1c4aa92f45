import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from fedbeam.compat import tensorflow as compat

pytestmark = pytest.mark.both  # Private names must hold in both environments.


def digests(*arguments, onednn, threads):
    variables = {"TF_ENABLE_ONEDNN_OPTS": str(onednn), "TF_NUM_INTRAOP_THREADS": str(threads)}
    command = [sys.executable, "-m", "tests.compat.graphs", *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


@pytest.fixture(scope="module")
def plain():
    return digests(onednn=0, threads=1)


def test_neither_onednn_nor_the_threads_of_the_process_change_a_bit(plain):
    found = digests(onednn=1, threads=4)

    # Without oneDNN, a call's optimizer folds this one's transpose into its product.
    assert {name for name in plain if found[name] != plain[name]} <= {"vector in function"}


def test_a_session_can_ask_for_onednn(plain):
    if not compat.onednn_dtypes("Softmax"):
        pytest.skip("this build of TensorFlow has no oneDNN")

    assert digests("onednn", onednn=1, threads=1)["softmax in graph"] != plain["softmax in graph"]


def test_the_settings_say_whether_sessions_use_onednn():
    settings = compat.arithmetic_settings()
    assert (settings["tensorflow"], settings["TF_ENABLE_ONEDNN_OPTS"]) == (tf.__version__, "0")
    assert (settings["oneDNN"] == "on") == compat.uses_onednn()
    assert "intra_op_threads" not in settings
    asked = compat.arithmetic_settings(onednn=True)
    assert asked["TF_ENABLE_ONEDNN_OPTS"] == str(int(compat.uses_onednn()))


def test_the_settings_name_threads_that_cannot_be_controlled(monkeypatch):
    monkeypatch.setattr(compat, "_shared_threads_switches", list)

    assert "intra_op_threads" in compat.arithmetic_settings.__wrapped__()


def test_ops_are_described():
    assert compat.op_definition("RandomUniform").is_stateful
    assert not compat.op_definition("AddV2").is_stateful
    assert not compat.op_definition("NoSuchOp").name


def test_a_callable_feeds_fetches_and_runs_targets():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.int32)
        doubled, positive = x * 2, tf.debugging.assert_positive(x)
    with tf.compat.v1.Session(graph=graph) as session:
        call = compat.make_callable(session, [x.name], [doubled.name], [positive.name])

        assert call(np.array(2, "i4")) == [4]
        with pytest.raises(tf.errors.InvalidArgumentError):
            call(np.array(-2, "i4"))


def test_a_loaded_graph_runs_with_its_functions_and_an_unknown_op_raises():
    with tf.Graph().as_default() as built:
        result = tf.function(lambda x: x * 2)(tf.constant(21)).name
    definition = built.as_graph_def()

    with tf.compat.v1.Session(graph=compat.load_graph(definition.SerializeToString())) as session:
        assert compat.make_callable(session, [], [result], [])() == [42]
    definition.node.add(name="odd", op="NoSuchOp")
    with pytest.raises(tf.errors.OpError, match="NoSuchOp"):
        compat.load_graph(definition.SerializeToString())


def test_dataset_options_are_serialized_for_their_op():
    options = tf.data.Options()
    options.autotune.enabled = False
    handle = tf.raw_ops.OptionsDataset(
        input_dataset=tf.data.experimental.to_variant(tf.data.Dataset.range(1)),
        serialized_options=compat.serialize_dataset_options(options),
        output_types=[tf.int64],
        output_shapes=[[]],
    )

    dataset = tf.data.experimental.from_variant(handle, tf.TensorSpec([], tf.int64))
    stored = tf.raw_ops.GetOptions(input_dataset=tf.data.experimental.to_variant(dataset))
    assert stored.numpy() == compat.serialize_dataset_options(options) != b""


@pytest.mark.tff
def test_a_custom_op_can_be_defined_twice_and_then_built():
    for _ in range(2):
        compat.define_op("Answer", "name: 'Answer' output_arg { name: 'out' type: DT_INT32 }")

    assert tf.Graph().create_op("Answer", [], [tf.int32]).op_def.output_arg[0].name == "out"
