"""Rewrites a client graph so that work which is the same for every client is done only once.

For a small model, that work takes many times longer than a client's training.
"""

import contextlib
from typing import Any

import tensorflow as tf

from fedbeam.compat.tensorflow import op_definition, serialize_dataset_options
from fedbeam.engine.graphs.graph import Graph, node_name
from fedbeam.engine.graphs.runtime import GraphSession
from fedbeam.protos.graphs_pb2 import GraphDef

_CALLER = "_caller"
_STARTS_A_PASS = ("ReduceDataset", "MakeIterator", "DatasetToSingleElement")


def for_many_clients(definition: GraphDef) -> GraphDef:
    graph = tf.compat.v1.GraphDef.FromString(definition.SerializeToString())
    _keep_dataset_functions(graph)
    _skip_dataset_optimizer(graph.node, "")
    for function in graph.library.function:
        _skip_dataset_optimizer(function.node_def, ":handle:0")
    _fold_initial_values(graph)
    return GraphDef.FromString(graph.SerializeToString())


def _keep_dataset_functions(graph: Any) -> None:
    """Makes dataset ops call their functions by name, so that a pass does not compile them anew."""
    functions = {function.signature.name: function for function in graph.library.function}
    nodes = [*graph.node, *(node for function in functions.values() for node in function.node_def)]
    called = set()
    for node in nodes:
        if "Dataset" in node.op and node.op not in functions:
            for attribute in node.attr.values():
                callee = functions.get(attribute.func.name)
                if callee is not None and not callee.signature.attr:
                    called.add(attribute.func.name)
                    attribute.func.name += _CALLER
    for name in sorted(called):
        _add_caller(graph.library, functions[name])


def _add_caller(library: Any, function: Any) -> None:
    signature = function.signature
    caller = library.function.add(signature=signature)
    caller.signature.name += _CALLER
    # The one attribute that spares a function the optimizer. On a CPU it means nothing else.
    caller.attr["experimental_ints_on_device"].b = True
    call = caller.node_def.add(name="fedbeam/call", op=signature.name)
    call.input.extend(argument.name for argument in signature.input_arg)
    caller.ret.update({out.name: f"{call.name}:{out.name}:0" for out in signature.output_arg})
    caller.signature.control_output[:] = ["called"]
    caller.control_ret["called"] = call.name
    function.attr["_noinline"].b = True


def _skip_dataset_optimizer(nodes: Any, output: str) -> None:
    """Stops tf.data from rewriting and tuning the input pipeline before each pass."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    for node in [node for node in nodes if node.op in _STARTS_A_PASS]:
        plain = nodes.add(name=f"{node.name}/plain", op="OptionsDataset", input=node.input[:1])
        plain.attr["serialized_options"].s = serialize_dataset_options(options)
        # The op needs these two, but takes the element type from its input.
        plain.attr["output_types"].list.type.append(tf.string.as_datatype_enum)
        plain.attr["output_shapes"].list.shape.add()
        node.input[0] = plain.name + output


def _fold_initial_values(definition: Any) -> None:
    """Makes constants of the initial weights, which Keras would draw again for each client."""
    graph = Graph(definition)
    values = {node_name(node.input[1]) for node in definition.node if node.op == "AssignVariableOp"}
    fixed = sorted(name for name in values if _is_fixed_draw(graph, name))
    if not fixed:
        return
    part = tf.compat.v1.GraphDef(node=graph.dependencies(fixed), versions=definition.versions)
    for node in part.node:
        node.attr.pop("_class", None)  # It names the variable, which is left out.
    with contextlib.closing(GraphSession(part)) as session, tf.Graph().as_default():
        for name, value in zip(fixed, session.run([], fetches=fixed), strict=True):
            graph.nodes[name].CopyFrom(tf.constant(value).op.node_def)
            graph.nodes[name].name = name


def _is_fixed_draw(graph: Graph, name: str) -> bool:
    outputs = op_definition(graph.node(name).op).output_arg
    if len(outputs) != 1 or outputs[0].number_attr or outputs[0].type_list_attr:
        return False
    nodes = graph.dependencies([name])
    return any(node.op.startswith("StatelessRandom") for node in nodes) and all(
        op_definition(node.op).name
        and not op_definition(node.op).is_stateful
        and not node.op.startswith("Placeholder")
        and not graph.callees(node)
        for node in nodes
    )
