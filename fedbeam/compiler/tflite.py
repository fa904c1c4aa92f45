"""Converts a plan's client graph for the TFLite interpreter, which Android devices run."""

import logging

import tensorflow as tf

from fedbeam.compat.tensorflow import convert_to_tflite
from fedbeam.engine.graphs.graph import node_name
from fedbeam.protos import plan_pb2

_LOG = logging.getLogger(__name__)


def add_tflite_graph(plan: plan_pb2.Plan) -> None:
    """Warns, and leaves the plan as it is, if the converter refuses: other clients need none."""
    graph = tf.compat.v1.GraphDef.FromString(plan.client_graph_bytes.value)
    phase = plan.phase[0].client_phase
    converter, targets = _converter(graph, phase), phase.tensorflow_spec.target_node_names
    try:
        plan.client_tflite_graph_bytes = convert_to_tflite(converter, targets)
    except ValueError as error:
        _LOG.warning(
            "The plan has no TFLite graph, so Android devices cannot run it: %s",
            _reason(graph, error),
        )


def _converter(
    graph: tf.compat.v1.GraphDef, phase: plan_pb2.ClientPhase
) -> tf.lite.TFLiteConverter:
    spec = phase.tensorflow_spec
    inputs = [spec.dataset_token_tensor_name, *(tensor.name for tensor in spec.input_tensor_specs)]
    converter = tf.compat.v1.lite.TFLiteConverter(
        graph,
        input_tensors=None,
        output_tensors=None,
        input_arrays_with_shape=[(node_name(name), []) for name in inputs],
        output_arrays=[node_name(tensor.name) for tensor in spec.output_tensor_specs],
    )
    converter.target_spec.supported_ops = {
        tf.lite.OpsSet.TFLITE_BUILTINS,
        tf.lite.OpsSet.SELECT_TF_OPS,
    }
    converter.experimental_enable_resource_variables = True
    return converter


def _reason(graph: tf.compat.v1.GraphDef, error: Exception) -> str:
    if any(node.op == "Switch" for node in graph.node):
        return (
            "Grappler has lowered the form's conditionals to Switch and Merge. Compile the "
            "process itself, or make the form with Grappler's function_optimization off."
        )
    return str(error).strip().partition("\n")[0]
