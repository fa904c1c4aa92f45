"""The clients' side of a plan: their datasets of serialized examples, and their graph."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from fedbeam.compat.tensorflow import convert_to_tflite, define_op
from fedbeam.compiler import graphs
from fedbeam.compiler.checks import no_aggregation_error, refusing
from fedbeam.compiler.federated import tff
from fedbeam.compiler.graphs import inline, tensor_message
from fedbeam.compiler.values import leaves, unplaced
from fedbeam.engine.graphs.graph import Graph
from fedbeam.errors import PlanError
from fedbeam.protos import plan_pb2

# A collection URI or an ExampleSelector, or a struct of them in the shape of the client data.
Selectors: TypeAlias = Any

EXAMPLES = tff.SequenceType(np.str_)
_ROOT = "data"
_LOG = logging.getLogger(__name__)
_NO_TFLITE = "The plan has no TFLite graph, so Android devices cannot run it: %s"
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


def as_preprocessing(
    preprocess: tff.Computation | Callable[..., Any], data_type: tff.Type
) -> tff.Computation:
    """Returns the step from serialized examples to next's client data, checked and traced."""
    data_type = unplaced(data_type)
    if not isinstance(preprocess, tff.Computation):
        function = preprocess
        remedy = "Give a function from one tf.data.Dataset of strings to next's client data."
        with refusing("The preprocessing failed on a dataset of serialized examples", remedy):
            preprocess = tff.tensorflow.computation(lambda data: function(data), EXAMPLES)
    signature = preprocess.type_signature
    if signature.parameter is None or not data_type.is_assignable_from(signature.result):
        raise PlanError(
            f"The preprocessing has the type {signature}, but must turn serialized examples "
            f"(str*) into next's client data, {data_type}. Mind the batching and the field order."
        )
    return preprocess


def example_selectors(data_type: tff.Type, selectors: Selectors) -> list[plan_pb2.ExampleSelector]:
    """Returns a selector for each dataset, in TFF's order, by default named after its field."""
    datasets = dict(leaves(data_type, _ROOT))
    for name, dataset in datasets.items():
        if not EXAMPLES.is_equivalent_to(dataset):
            raise PlanError(
                f"The client {name} has the type {dataset}, but devices hold datasets of "
                "serialized tf.Examples (str*). Give a function that parses and batches them as "
                "`preprocess` (--preprocess MODULE:NAME)."
            )
    if selectors is None:
        paths = [name.partition("/")[2] or "examples" for name in datasets]
        return [_as_selector(f"app:/{path}") for path in paths]
    given = _by_name(selectors, _ROOT)
    if given.keys() == datasets.keys():
        return [_as_selector(given[name]) for name in datasets]
    if len(given) == len(datasets) and not _names_fields(selectors):
        return [_as_selector(selector) for selector in given.values()]
    raise PlanError(
        f"The example selectors are for {', '.join(given) or 'nothing'}, but the client datasets "
        f"are {', '.join(datasets)}. Give one selector for each."
    )


def _by_name(selectors: Selectors, prefix: str) -> dict[str, Any]:
    fields: Any
    if isinstance(selectors, Mapping):
        fields = selectors.items()
    elif isinstance(selectors, Sequence) and not isinstance(selectors, str | bytes):
        fields = zip(getattr(selectors, "_fields", range(len(selectors))), selectors, strict=True)
    else:
        return {prefix: selectors}
    return {
        name: selector
        for key, field in fields
        for name, selector in _by_name(field, f"{prefix}/{key}").items()
    }


def _names_fields(selectors: Selectors) -> bool:
    if isinstance(selectors, Mapping) or hasattr(selectors, "_fields"):
        return True
    return isinstance(selectors, list | tuple) and any(map(_names_fields, selectors))


def _as_selector(selector: Any) -> plan_pb2.ExampleSelector:
    if isinstance(selector, str) and selector:
        return plan_pb2.ExampleSelector(collection_uri=selector)
    if hasattr(selector, "collection_uri"):  # Also the same message from another package.
        return plan_pb2.ExampleSelector.FromString(selector.SerializeToString())
    raise PlanError(
        f"{selector!r} is not an example selector. Give a collection URI, such as app:/examples, "
        "or an ExampleSelector."
    )


def add_client(
    plan: plan_pb2.Plan, work: ClientWork, selectors: Sequence[plan_pb2.ExampleSelector]
) -> None:
    """Adds the client phase and its graph to the plan."""
    if not work.update:
        raise no_aggregation_error()
    phase = plan.phase[0].client_phase
    spec, router = phase.tensorflow_spec, phase.federated_compute
    with tf.Graph().as_default() as graph:
        token = graphs.string_input("data_token")
        spec.dataset_token_tensor_name = token.name
        arguments = [_dataset(token, selector, index) for index, selector in enumerate(selectors)]
        if work.client_init:
            path = graphs.string_input("input_filepath")
            spec.input_tensor_specs.append(tensor_message(path))
            router.input_filepath_tensor_name = path.name
            arguments += graphs.restore(path, work.client_init)
        results = inline(work.computation, arguments, "work", token)
        update = dict(zip(work.update, results, strict=True))
        for name in work.secure:
            tensor = graphs.output(update.pop(name), name)
            spec.output_tensor_specs.append(tensor_message(tensor, work.update[name].shape))
            router.aggregations[tensor.name].secure_aggregation.SetInParent()
        if update:
            path = graphs.string_input("output_filepath")
            spec.input_tensor_specs.append(tensor_message(path))
            router.output_filepath_tensor_name = path.name
            spec.target_node_names.extend(graphs.save(path, update, "save_client_update_tensors"))
    plan.client_graph_bytes.Pack(graphs.needed_part(graph, spec), deterministic=True)


def _dataset(token: tf.Tensor, selector: plan_pb2.ExampleSelector, index: int) -> tf.Tensor:
    define_op("ExternalDataset", _EXTERNAL_DATASET)  # Only devices have its kernel.
    with tf.name_scope(f"data_{index}"):
        serialized = tf.constant(selector.SerializeToString(), name="selector")
        operation = token.graph.create_op("ExternalDataset", [token, serialized], [tf.variant])
    return operation.outputs[0]


def add_tflite_graph(plan: plan_pb2.Plan) -> None:
    """Adds the client graph for the TFLite interpreter, which Android devices run.

    Warns, and leaves the plan as it is, if the converter refuses. Only Android needs the graph.
    """
    graph = tf.compat.v1.GraphDef.FromString(plan.client_graph_bytes.value)
    spec = plan.phase[0].client_phase.tensorflow_spec
    inputs = [spec.dataset_token_tensor_name, *(tensor.name for tensor in spec.input_tensor_specs)]
    if "XlaCallModule" in Graph(graph).ops:
        _LOG.warning(_NO_TFLITE, "its clients run JAX, which needs a TensorFlow that has XLA.")
        return
    # A device finds each tensor by its name in the plan, ":0" included.
    converter = tf.compat.v1.lite.TFLiteConverter(
        graph,
        input_tensors=None,
        output_tensors=None,
        input_arrays_with_shape=[(name, []) for name in inputs],
        output_arrays=[tensor.name for tensor in spec.output_tensor_specs],
    )
    converter.target_spec.supported_ops = {
        tf.lite.OpsSet.TFLITE_BUILTINS,
        tf.lite.OpsSet.SELECT_TF_OPS,
    }
    converter.experimental_enable_resource_variables = True
    try:
        plan.client_tflite_graph_bytes = convert_to_tflite(converter, spec.target_node_names)
    except ValueError as error:
        reason = str(error).strip().partition("\n")[0]
        if any(node.op == "Switch" for node in graph.node):
            reason = (
                "Grappler has lowered the form's conditionals to Switch and Merge. Compile the "
                "process itself, or make the form with Grappler's function_optimization off."
            )
        _LOG.warning(_NO_TFLITE, reason)
