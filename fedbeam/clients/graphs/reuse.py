"""Rewrites a client graph so that work which is the same for every client is done only once.

For a small model, that work takes many times longer than a client's training.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedbeam.compat.tensorflow import op_definition, serialize_dataset_options
from fedbeam.engine.graphs.graph import Graph, bodies, node_name
from fedbeam.engine.graphs.rewrites import rename_output
from fedbeam.engine.graphs.runtime import GraphSession
from fedbeam.protos.graphs_pb2 import GraphDef

_CALLER = "_caller"
_REDUCE = "ReduceDataset"
_BOOL, _VARIANT, _RESOURCE = (each.as_datatype_enum for each in (tf.bool, tf.variant, tf.resource))
_ANY_SHAPE = tf.TensorShape(None).as_proto()
_STARTS_A_PASS = (_REDUCE, "MakeIterator", "DatasetToSingleElement")


def for_many_clients(definition: GraphDef) -> GraphDef:
    graph = tf.compat.v1.GraphDef.FromString(definition.SerializeToString())
    for function, nodes in bodies(graph):
        _skip_dataset_optimizer(nodes, "" if function is None else ":handle:0")
    _reduce_in_loops(graph)
    _keep_dataset_functions(graph)
    _fold_initial_values(graph)
    return GraphDef.FromString(graph.SerializeToString())


def _reduce_in_loops(definition: Any) -> None:
    """Turns each `ReduceDataset` into a loop over an iterator that the session keeps.

    That op compiles its function, the training step, again for each client. A loop does it once.
    """
    graph, numbers = Graph(definition), itertools.count()
    nodes = [node for _, body in bodies(definition) for node in body]
    # Several calls of these may be under way at once, and would share the iterator.
    stages = [node for node in nodes if "Dataset" in node.op and node.op != _REDUCE]
    mapped = {f.signature.name for node in graph.with_callees(stages) for f in graph.callees(node)}
    for function, body in bodies(definition):
        if function is not None and function.signature.name in mapped:
            continue
        for node in [node for node in body if node.op == _REDUCE]:
            step = graph.functions[node.attr["f"].func.name]
            if not step.signature.attr:
                name = f"fedbeam_loop_{next(numbers)}"
                _make_loop(definition.library, body, node, step, name, function is not None)
                if function is not None:
                    rename_output(function, node.name)


def _make_loop(library: Any, nodes: Any, node: Any, step: Any, name: str, inner: bool) -> None:
    """Makes the node a `While` over: the state, the step's captures, an element, the iterator."""
    state, captured = node.attr["Tstate"].list.type, node.attr["Targuments"].list.type
    held = [f"in_{index}" for index in range(len(state) + len(captured))]
    types = [*state, *captured, _VARIANT, _RESOURCE]
    element = [each.type for each in step.signature.input_arg][len(state) :]
    element = element[: len(element) - len(captured)]
    optional, iterator = f"in_{len(held)}", f"in_{len(held) + 1}"

    def typed(added: Any) -> Any:
        added.attr["output_types"].list.type.extend(element)
        added.attr["output_shapes"].list.shape.extend([_ANY_SHAPE] * len(element))
        return added

    for role, inputs in {"first": [_RESOURCE, _VARIANT], "next": [_RESOURCE]}.items():
        function = _add_function(library, f"{name}_{role}", inputs, {"get:optional:0": _VARIANT})
        function.attr["_noinline"].b = True
        get = typed(function.node_def.add(name="get", op="IteratorGetNextAsOptional"))
        get.input.append("in_0")
        if role == "first":
            function.node_def.add(name="start", op="MakeIterator", input=["in_1", "in_0"])
            get.input.append("^start")

    def advance(into: Any, label: str, role: str, inputs: Sequence[str]) -> Any:
        call = into.add(name=label, op=f"{name}_{role}", input=inputs)
        # The usual executor would hand each of the iterator's ops to another thread, and wait.
        call.attr["_executor"].s = b"SINGLE_THREADED_EXECUTOR"
        return call

    goes_on = _add_function(library, f"{name}_cond", types, {"has:has_value:0": _BOOL})
    goes_on.node_def.add(name="has", op="OptionalHasValue", input=[optional])
    results = [f"step:{result.name}:0" for result in step.signature.output_arg]
    results += [*held[len(state) :], "next:out_0:0", iterator]
    body = _add_function(library, f"{name}_body", types, dict(zip(results, types, strict=True)))
    typed(body.node_def.add(name="element", op="OptionalGetValue", input=[optional]))
    parts = [f"element:components:{index}" for index in range(len(element))]
    arguments = [*held[: len(state)], *parts, *held[len(state) :]]
    body.node_def.add(name="step", op=step.signature.name, input=arguments)
    advance(body.node_def, "next", "next", [iterator, "^step"])

    kept = typed(nodes.add(name=f"{node.name}/iterator", op="IteratorV2"))
    kept.attr["shared_name"].s, kept.attr["container"].s = name.encode(), b""
    handle = kept.name + (":handle:0" if inner else "")
    dataset, *given = node.input[: 1 + len(held)]
    awaited = node.input[1 + len(held) :]
    first = advance(nodes, f"{node.name}/first", "first", [handle, dataset, *awaited])
    node.op, node.input[:] = "While", [*given, first.name + (":out_0:0" if inner else ""), handle]
    node.ClearField("attr")
    node.attr["T"].list.type.extend(types)
    node.attr["cond"].func.name = goes_on.signature.name
    node.attr["body"].func.name = body.signature.name


def _add_function(library: Any, name: str, inputs: Sequence[int], results: dict[str, int]) -> Any:
    """Adds a function with no nodes yet, whose arguments are `in_0`, ... and `out_0`, ..."""
    function = library.function.add(signature={"name": name, "is_stateful": True})
    for index, dtype in enumerate(inputs):
        function.signature.input_arg.add(name=f"in_{index}", type=dtype)
    for index, (result, dtype) in enumerate(results.items()):
        function.signature.output_arg.add(name=f"out_{index}", type=dtype)
        function.ret[f"out_{index}"] = result
    return function


def _keep_dataset_functions(graph: Any) -> None:
    """Makes dataset ops call their functions by name, so that a pass does not compile them anew."""
    functions = {function.signature.name: function for function in graph.library.function}
    nodes = [node for _, body in bodies(graph) for node in body]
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
