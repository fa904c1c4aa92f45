"""Builds the graph that a device runs."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from fedbeam.compiler import graph_io
from fedbeam.compiler.checks import no_aggregation_error
from fedbeam.compiler.federated import tff
from fedbeam.compiler.inlining import inline
from fedbeam.compiler.plan_parts import tensor_message
from fedbeam.protos import plan_pb2

_EXTERNAL_DATASET = """
    name: 'ExternalDataset'
    input_arg { name: 'token' type: DT_STRING }
    input_arg { name: 'selector' type: DT_STRING }
    output_arg { name: 'handle' type: DT_VARIANT }
    is_stateful: true
"""


@dataclasses.dataclass(frozen=True)
class ClientWork:
    """A TensorFlow computation from (datasets, client init) to the update, with their names."""

    computation: tff.Computation
    client_init: Mapping[str, tf.TensorSpec]
    update: Mapping[str, tf.TensorSpec]
    secure: Collection[str]


def add_client(
    plan: plan_pb2.Plan, work: ClientWork, selectors: Sequence[plan_pb2.ExampleSelector]
) -> None:
    if not work.update:
        raise no_aggregation_error()
    phase = plan.phase[0].client_phase
    spec, router = phase.tensorflow_spec, phase.federated_compute
    with tf.Graph().as_default() as graph:
        token = graph_io.string_input("data_token")
        spec.dataset_token_tensor_name = token.name
        arguments = [_dataset(token, selector, index) for index, selector in enumerate(selectors)]
        if work.client_init:
            path = graph_io.string_input("input_filepath")
            spec.input_tensor_specs.append(tensor_message(path))
            router.input_filepath_tensor_name = path.name
            arguments += graph_io.restore(path, work.client_init)
        results = inline(work.computation, arguments, "work", token)
        update = dict(zip(work.update, results, strict=True))
        for name in work.secure:
            tensor = graph_io.output(update.pop(name), name)
            spec.output_tensor_specs.append(tensor_message(tensor, work.update[name].shape))
            router.aggregations[tensor.name].secure_aggregation.SetInParent()
        if update:
            path = graph_io.string_input("output_filepath")
            spec.input_tensor_specs.append(tensor_message(path))
            router.output_filepath_tensor_name = path.name
            spec.target_node_names.extend(graph_io.save(path, update, "save_client_update_tensors"))
    plan.client_graph_bytes.CopyFrom(graph_io.packed_for(graph, spec))


def _dataset(token: tf.Tensor, selector: plan_pb2.ExampleSelector, index: int) -> tf.Tensor:
    _register_external_dataset()
    with tf.name_scope(f"data_{index}"):
        serialized = tf.constant(selector.SerializeToString(), name="selector")
        operation = token.graph.create_op("ExternalDataset", [token, serialized], [tf.variant])
    return operation.outputs[0]


@functools.cache
def _register_external_dataset() -> None:
    """Only devices have this op's kernel. Building a graph needs just its definition."""
    from tensorflow.lite.python.convert import register_custom_opdefs
    from tensorflow.python.framework import op_def_registry

    if op_def_registry.get("ExternalDataset") is None:
        register_custom_opdefs([_EXTERNAL_DATASET])
