"""Copies a local TFF computation into the TensorFlow graph being built."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.compiler.federated import WITHOUT_GRAPPLER, tff
from fedbeam.compiler.nodes import Nodes, ancestors
from fedbeam.engine.graphs.graph import node_name


def as_local(computation: tff.Computation) -> tff.Computation:
    """Compiles a computation whose values all lie at one placement into one TensorFlow graph."""
    block = tff.backends.mapreduce.consolidate_and_extract_local_processing(
        computation.to_building_block(), WITHOUT_GRAPPLER
    )
    return tff.framework.ConcreteComputation.from_building_block(block)


def inline(
    computation: tff.Computation,
    arguments: Iterable[tf.Tensor],
    name: str,
    token: tf.Tensor | None = None,
) -> list[tf.Tensor]:
    """Calls a TensorFlow computation on its flattened argument, and gives its flattened result."""
    body = tff.framework.serialize_computation(computation).tensorflow
    graph = tf.compat.v1.GraphDef.FromString(body.graph_def.value)
    inputs = dict(zip(_bound_names(body.parameter), arguments, strict=True))
    if body.session_token_tensor_name:
        inputs[body.session_token_tensor_name] = tf.constant("") if token is None else token
    present = {node.name for node in graph.node}
    inputs = {edge: tensor for edge, tensor in inputs.items() if node_name(edge) in present}
    # Without these, a control edge would still lead to the placeholder that was replaced.
    inputs |= {f"^{node_name(edge)}": tensor for edge, tensor in inputs.items()}
    for node in graph.node:
        if "shared_name" in node.attr and node.attr["shared_name"].s:
            node.attr["shared_name"].s += f"_{name}".encode()
    if body.initialize_op:
        _initialize_before_use({node.name: node for node in graph.node}, body.initialize_op)
    results = list(_bound_names(body.result))
    return tf.graph_util.import_graph_def(graph, inputs, results, name=name) or []


def evaluate(computation: tff.Computation) -> list[np.ndarray]:
    """Runs a TensorFlow computation of no arguments, without starting TFF's runtime."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        results = inline(computation, [], "constant")
        return [
            np.asarray(value, result.dtype.as_numpy_dtype)
            for result, value in zip(results, session.run(results), strict=True)
        ]


def _bound_names(binding: Any) -> Iterator[str]:
    match binding.WhichOneof("binding"):
        case "tensor":
            yield binding.tensor.tensor_name
        case "sequence":
            yield binding.sequence.variant_tensor_name
        case "struct":
            yield from itertools.chain.from_iterable(map(_bound_names, binding.struct.element))


def _initialize_before_use(nodes: Nodes, initialize_op: str) -> None:
    """TFF runs the initialize op in a call of its own, but a plan's graph gets only one call."""
    setup = ancestors(nodes, [initialize_op])
    initializers = {node_name(node.input[0]): node.name for node in _grouped(nodes, initialize_op)}
    for node in nodes.values():
        for handle in [node_name(edge) for edge in node.input]:
            if not _makes_resource(nodes[handle]):
                continue
            # One resource's initial value may be computed from another resource.
            first = initializers.get(handle) if node.name in setup else node_name(initialize_op)
            if not first or f"^{first}" in node.input:
                continue
            if node.name not in setup or node.name not in ancestors(nodes, [first]):
                node.input.append(f"^{first}")


def _grouped(nodes: Nodes, edge: str) -> Iterator[tf.compat.v1.NodeDef]:
    node = nodes[node_name(edge)]
    if node.op == "NoOp":
        for member in node.input:
            yield from _grouped(nodes, member)
    elif node.input:
        yield node


def _makes_resource(node: tf.compat.v1.NodeDef) -> bool:
    return node.op == "VarHandleOp" or "HashTable" in node.op
