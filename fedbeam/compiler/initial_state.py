"""Computes the initial savepoint's tensors."""

import secrets
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.compiler.checks import check_initialize, refusing
from fedbeam.compiler.federated import tff
from fedbeam.compiler.inlining import as_local, evaluate
from fedbeam.compiler.nodes import Nodes, ancestors
from fedbeam.compiler.values import STATE, tensor_specs, to_tensors
from fedbeam.engine.graphs.graph import node_name


def initial_tensors(initial: Any, state_type: tff.Type) -> dict[str, np.ndarray]:
    """Takes an initialize computation, or the state itself."""
    if not isinstance(initial, tff.Computation):
        return to_tensors(initial, state_type)
    check_initialize(initial, state_type)
    with refusing("initialize failed", "Check that it runs, and does so at the server alone."):
        values = evaluate(_with_secret_seeds(as_local(initial)))
    return dict(zip(tensor_specs(state_type, STATE), values, strict=True))


def _with_secret_seeds(initialize: tff.Computation) -> tff.Computation:
    """Mends DP-FTRL's default seed, the time of day: whoever guesses it can subtract the noise.

    The graph is changed, not its result, because the initial state already holds noise.
    """
    message = tff.framework.serialize_computation(initialize)
    graph = tf.compat.v1.GraphDef.FromString(message.tensorflow.graph_def.value)
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    for position, body in enumerate(bodies):
        nodes = {node.name: node for node in body}
        for seed in [node for node in body if _is_clock_seed(node, nodes)]:
            _add_secret(body, seed, in_function=position > 0)
    message.tensorflow.graph_def.Pack(graph)
    return tff.framework.deserialize_computation(message)


def _is_clock_seed(node: tf.compat.v1.NodeDef, nodes: Nodes) -> bool:
    """Whether this casts a pair of numbers, both read off the clock, to int64."""
    if node.op != "Cast" or node.attr["DstT"].type != tf.int64.as_datatype_enum:
        return False
    pair = nodes.get(node_name(node.input[0]))
    if pair is None or pair.op != "Pack" or pair.attr["N"].i != 2:
        return False
    halves = [{nodes[name].op for name in ancestors(nodes, [half])} for half in pair.input[:2]]
    return all({"Floor", "Timestamp"} <= ops for ops in halves)


def _add_secret(body: Any, seed: tf.compat.v1.NodeDef, in_function: bool) -> None:
    def edge(node: tf.compat.v1.NodeDef, output: str) -> str:
        return f"{node.name}:{output}:0" if in_function else node.name

    # The clock stays in the sum, so two calls of one function still get different seeds.
    int64 = tf.compat.v1.AttrValue(type=tf.int64.as_datatype_enum)
    clock = body.add()
    clock.CopyFrom(seed)
    clock.name = f"{seed.name}/clock"
    value = tf.make_tensor_proto([secrets.randbits(62), secrets.randbits(62)], tf.int64)
    secret = body.add(
        name=f"{seed.name}/secret",
        op="Const",
        attr={"dtype": int64, "value": tf.compat.v1.AttrValue(tensor=value)},
    )
    terms = [edge(clock, "y"), edge(secret, "output")]
    total = body.add(name=f"{seed.name}/sum", op="AddV2", input=terms, attr={"T": int64})
    seed.input[0] = edge(total, "z")
    seed.attr["SrcT"].CopyFrom(int64)
