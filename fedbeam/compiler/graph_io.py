"""The ops by which a graph that runs in one call takes paths, reads, writes and gives outputs."""

from collections.abc import Mapping

import tensorflow as tf
from google.protobuf import any_pb2

from fedbeam.compiler.plan_parts import packed
from fedbeam.engine.graphs.graph import node_name
from fedbeam.protos import plan_pb2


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
    """Gives the targets that write the file: none if there is nothing to write."""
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


def packed_for(graph: tf.Graph, spec: plan_pb2.TensorflowSpec) -> any_pb2.Any:
    """The part of the graph that the spec's call needs."""
    tensors = [tensor.name for tensor in [*spec.input_tensor_specs, *spec.output_tensor_specs]]
    needed = [spec.dataset_token_tensor_name, *tensors, *spec.target_node_names]
    return packed(
        tf.compat.v1.graph_util.extract_sub_graph(
            graph.as_graph_def(), [node_name(name) for name in needed if name]
        )
    )
