"""A V1 server step as one call gives the bytes that its many calls give."""

import numpy as np
import pytest
import tensorflow as tf

import fedbeam
from fedbeam import checkpoints
from fedbeam.engine.graphs.graph import Graph
from fedbeam.engine.plans import open_plan, v1
from fedbeam.protos.graphs_pb2 import GraphDef
from fedbeam.steps.tasks import clear_cache
from tests.support.plans import SmallRun, v1_plan

ZEROS = {name: np.zeros(3, "f4") for name in "ab"}


def with_its_own_variable(state, total):
    own = tf.Variable(tf.ones(3))
    with tf.control_dependencies([own.initializer]):
        return state + own.assign_add(total)


def with_an_old_style_branch(state, total):
    small, large = tf.raw_ops.Switch(data=total, pred=total[0] > 5)
    with tf.control_dependencies([tf.identity(large)]):
        limit = tf.constant([5.0] * 3)
    return state + tf.raw_ops.Merge(inputs=[small * 2, limit]).output


def with_a_table(state, total):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 7.0)
    return state + total + table.lookup(tf.constant("absent"))


def with_noise(state, total):
    return state + total + tf.random.normal([3])


@pytest.mark.parametrize(
    "apply", [tf.add, with_its_own_variable, with_an_old_style_branch, with_a_table, with_noise]
)
def test_rounds_replay_without_it(tmp_path, monkeypatch, apply):
    plan = v1_plan(ZEROS, apply=apply)
    run = SmallRun(tmp_path, plan, ZEROS)
    for value in (1, 4):
        run.upload({"x": value, "y": value + 0.1}).round()

    assert bool(open_plan(plan.SerializeToString())._flat_server) == (apply is not with_a_table)
    assert checkpoints.decode(run.savepoint())["server/a"].all()
    monkeypatch.setattr(v1, "flatten", lambda *_: None)
    clear_cache()
    assert [each.status for each in fedbeam.replay(tmp_path).rounds] == ["same", "same"]
    clear_cache()


def below_five(total):
    with tf.control_dependencies([tf.Assert(total[0] < 5, [total])]):
        return tf.identity(total)


@pytest.mark.parametrize("check", [below_five, tf.function(below_five)], ids=["branch", "call"])
def test_an_assertion_whose_result_is_unused_still_stops_the_round(tmp_path, check):
    def apply(state, total):
        with tf.control_dependencies([check(total)]):
            return tf.identity(state)

    run = SmallRun(tmp_path, v1_plan(ZEROS, apply=apply), ZEROS)

    with pytest.raises(fedbeam.FedbeamError, match="server step failed"):
        run.upload({"x": 9}).round()


def test_tensorflow_gets_only_the_ops_that_compute():
    plan = v1_plan({str(number): np.zeros(2, "f4") for number in range(50)})

    flat = open_plan(plan.SerializeToString())._flat_server._flat

    assert (
        len(flat.graph.nodes)
        < len(Graph(GraphDef.FromString(plan.server_graph_bytes.value)).nodes) / 10
    )
    assert not flat.graph.ops & {"VarHandleOp", "Identity"}
