"""Builds a plan's TensorFlow graphs: their files and outputs, and the computations within."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.compiler.federated import WITHOUT_GRAPPLER, tff
from fedbeam.compiler.plan_parts import make_tensor_spec_from_tensor
from fedbeam.engine.graphs.graph import CALL_OPS, NEEDING_IDENTITY, Graph, bodies, node_name
from fedbeam.protos import plan_pb2, tensors_pb2


def string_input(name: str) -> tf.Tensor:
    return tf.compat.v1.placeholder(tf.string, (), name)


def restore(path: tf.Tensor, specs: Mapping[str, tf.TensorSpec]) -> list[tf.Tensor]:
    if not specs:
        return []
    tensors = tf.raw_ops.RestoreV2(
        prefix=path,
        tensor_names=list(specs),
        shape_and_slices=[""] * len(specs),
        dtypes=[spec.dtype for spec in specs.values()],
        name="restore",
    )
    pairs = zip(tensors, specs.values(), strict=True)
    return [tf.ensure_shape(tensor, spec.shape) for tensor, spec in pairs]


def save(path: tf.Tensor, tensors: Mapping[str, tf.Tensor], name: str) -> list[str]:
    """Returns the targets that write the file: none if there is nothing to write."""
    if not tensors:
        return []
    operation = tf.raw_ops.SaveSlices(
        filename=path,
        tensor_names=list(tensors),
        shapes_and_slices=[""] * len(tensors),
        data=list(tensors.values()),
        name=name,
    )
    return [operation.name]


def output(tensor: tf.Tensor, name: str) -> tf.Tensor:
    # The closing slash stops TensorFlow from numbering names that differ only in letter case.
    return tf.identity(tensor, name=f"{name}/")


def spec_message(spec: tf.TensorSpec, name: str | None = None) -> tensors_pb2.TensorSpecProto:
    """Returns the spec as a plan holds it, under its own name or another."""
    return tensors_pb2.TensorSpecProto(
        name=name or spec.name,
        dtype=spec.dtype.as_datatype_enum,
        shape=tensors_pb2.TensorShapeProto.FromString(spec.shape.as_proto().SerializeToString()),
    )


def tensor_message(tensor: tf.Tensor, shape_hint: Any = None) -> tensors_pb2.TensorSpecProto:
    return spec_message(make_tensor_spec_from_tensor(tensor, shape_hint))


def needed_part(graph: tf.Graph, spec: plan_pb2.TensorflowSpec) -> tf.compat.v1.GraphDef:
    """Returns the part of the graph that the spec's call needs."""
    tensors = [tensor.name for tensor in [*spec.input_tensor_specs, *spec.output_tensor_specs]]
    needed = [spec.dataset_token_tensor_name, *tensors, *spec.target_node_names]
    nodes = [node_name(name) for name in needed if name]
    if not spec.dataset_token_tensor_name:
        return for_the_server(graph.as_graph_def(), nodes)
    return tf.compat.v1.graph_util.extract_sub_graph(graph.as_graph_def(), nodes)


def for_the_server(
    definition: tf.compat.v1.GraphDef, named: Iterable[str]
) -> tf.compat.v1.GraphDef:
    """Returns what the named ops and tensors need, in a form that is quick to load.

    Each round loads it in a new process, which for thousands of tensors takes longer than running.
    """
    graph, kept = Graph(definition), {node_name(name) for name in named}
    lean = tf.compat.v1.GraphDef(versions=definition.versions, library=definition.library)
    passed_on: dict[str, str] = {}
    for node in graph.dependencies(sorted(kept)):
        sources = [passed_on.get(node_name(edge), edge) for edge in node.input]
        edges = [
            f"^{node_name(s)}" if e[0] == "^" else s
            for e, s in zip(node.input, sources, strict=True)
        ]
        is_plain = node.op == "Identity" and len(edges) == 1 and node.name not in kept
        if is_plain and graph.node(edges[0]).op not in NEEDING_IDENTITY:
            passed_on[node.name] = edges[0]
        else:
            lean.node.append(node)
            lean.node[-1].input[:] = edges
            lean.node[-1].attr.pop("_class", None)  # It may name a node that was left out.
    _call_by_name(lean)
    return lean


def _call_by_name(definition: tf.compat.v1.GraphDef) -> None:
    """Calls functions directly, since a `PartitionedCall` runs the optimizer and placer on each."""
    signatures = {each.signature.name: each.signature for each in definition.library.function}
    for function, nodes in bodies(definition):
        renamed = {}
        for node in nodes:
            if node.op in CALL_OPS and not node.attr["f"].func.attr:
                node.op = node.attr["f"].func.name
                node.ClearField("attr")
                for index, result in enumerate(signatures[node.op].output_arg):
                    renamed[f"{node.name}:output:{index}"] = f"{node.name}:{result.name}:0"
        if function is not None and renamed:
            for node in nodes:
                node.input[:] = [renamed.get(edge, edge) for edge in node.input]
            function.ret.update({key: renamed.get(e, e) for key, e in function.ret.items()})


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
    """Copies a computation into the graph being built. Its arguments and results are flat."""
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
        _initialize_before_use(Graph(graph), body.initialize_op)
    return tf.graph_util.import_graph_def(graph, inputs, result_names(body), name=name) or []


def result_names(body: Any) -> list[str]:
    """Returns the tensors that the `tensorflow` field of a serialized computation gives."""
    return list(_bound_names(body.result))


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


def _initialize_before_use(graph: Graph, initialize_op: str) -> None:
    """Makes the users of each resource wait for its initializer.

    TFF runs the initialize op in a call of its own, but a plan's graph gets only one call.
    """

    def needs(name: str) -> set[str]:
        return {node.name for node in graph.dependencies([name])}

    setup = needs(initialize_op)
    initializers = {node_name(node.input[0]): node.name for node in _grouped(graph, initialize_op)}
    for node in graph.nodes.values():
        for handle in [node_name(edge) for edge in node.input]:
            if not _makes_resource(graph.node(handle)):
                continue
            # One resource's initial value may be computed from another resource.
            first = initializers.get(handle) if node.name in setup else node_name(initialize_op)
            if not first or f"^{first}" in node.input:
                continue
            if node.name not in setup or node.name not in needs(first):
                node.input.append(f"^{first}")


def _grouped(graph: Graph, edge: str) -> Iterator[Any]:
    node = graph.node(edge)
    if node.op == "NoOp":
        for member in node.input:
            yield from _grouped(graph, member)
    elif node.input:
        yield node


def _makes_resource(node: tf.compat.v1.NodeDef) -> bool:
    return node.op == "VarHandleOp" or "HashTable" in node.op
