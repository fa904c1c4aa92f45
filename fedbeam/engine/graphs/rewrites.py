"""Changes to a graph, made in place. Most make its results the same on every run and machine."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fedbeam.engine.graphs.graph import CALL_OPS, Graph, bodies, node_name, output_index
from fedbeam.protos.graphs_pb2 import AttrValue, FunctionDef, GraphDef, NodeDef
from fedbeam.protos.tensors_pb2 import DT_FLOAT, DT_INT64

# A read that follows one of these may be skipped, and an assignment that waits for it would be too.
_BRANCHING_OPS = frozenset({"Switch", "RefSwitch", "Enter", "RefEnter"})
_LARGE_CONSTANT = 1 << 14


def order_reads_first(graph: Graph, ops: Iterable[str]) -> None:
    """Orders each variable's reads before its assignment.

    Builders leave them unordered, so an op that moves one variable's old value into another may
    read the new one, even on one thread.
    """
    for op in dict.fromkeys(ops):
        reads, assignments = collections.defaultdict(list), []
        for node in graph.dependencies([op]):
            if node.op == "ReadVariableOp":
                reads[graph.source(node.input[0])].append(node)
            elif node.op == "AssignVariableOp":
                assignments.append(node)
        for assignment in assignments:
            for read in reads[graph.source(assignment.input[0])]:
                before = graph.dependencies([read.name])
                if not any(n.name == assignment.name or n.op in _BRANCHING_OPS for n in before):
                    assignment.input.append(f"^{read.name}")


def fill_large_constants(definition: GraphDef) -> None:
    """Turns each large constant that repeats one float, such as a total's zeros, into a `Fill`.

    A session holds a constant for as long as it lives, but frees a result after its last use.
    """
    for node in [node for node in definition.node if node.op == "Const"]:
        tensor = node.attr["value"].tensor
        shape = [dimension.size for dimension in tensor.tensor_shape.dim]
        repeats = tensor.dtype == DT_FLOAT and len(tensor.float_val) <= 1
        if repeats and math.prod(shape) >= _LARGE_CONSTANT and not tensor.tensor_content:
            rank = {"dim": [{"size": len(shape)}]}
            parts = {
                f"{node.name}/fedbeam_shape": {
                    "dtype": DT_INT64,
                    "tensor_shape": rank,
                    "int64_val": shape,
                },
                f"{node.name}/fedbeam_value": {"dtype": DT_FLOAT, "float_val": tensor.float_val},
            }
            for name, part in parts.items():
                attr = {"dtype": AttrValue(type=part["dtype"]), "value": AttrValue(tensor=part)}
                definition.node.add(name=name, op="Const", input=node.input, attr=attr)
            attr = {"T": AttrValue(type=DT_FLOAT), "index_type": AttrValue(type=DT_INT64)}
            node.CopyFrom(NodeDef(name=node.name, op="Fill", input=parts, attr=attr))


def inline_pure_calls(definition: GraphDef) -> None:
    """Has TensorFlow inline each function without state that the graph calls by name.

    Otherwise the savepoint may be written while the call still holds its arguments, which are two
    models. A function with state is left alone, as its copies would not share a random stream.
    """
    from fedbeam.compat.tensorflow import op_definition

    graph = Graph(definition)
    for node in (node for node in definition.node if node.op in graph.functions):
        if not any(op_definition(each.op).is_stateful for each in graph.with_callees([node])):
            node.attr["_lower_as_multi_device_function"].b = True


@dataclasses.dataclass(frozen=True)
class Site:
    """A node, with the graph or function that holds it."""

    node: NodeDef
    scope: GraphDef | FunctionDef
    path: str
    """The calls that lead to it. This is unique, and does not depend on the rest of the graph."""


def separate_sites(definition: GraphDef, wanted: Callable[[NodeDef], bool]) -> list[Site]:
    """Returns every wanted node, once for each way to reach it.

    Each call that leads to one gets its own copy of the function, which can be rewritten alone.
    """
    graph = Graph(definition)
    numbers = itertools.count()

    @functools.cache
    def leads_to_one(function: str) -> bool:
        nodes = graph.functions[function].node_def if function in graph.functions else []
        return any(map(wanted, graph.with_callees(nodes)))

    def copy(function: str) -> FunctionDef:
        clone = definition.library.function.add()
        clone.CopyFrom(graph.functions[function])
        clone.signature.name = f"{function}_site_{next(numbers)}"
        return clone

    def visit(scope: GraphDef | FunctionDef, prefix: str) -> Iterator[Site]:
        for node in list(scope.node if isinstance(scope, GraphDef) else scope.node_def):
            path = f"{prefix}{node.name}"
            if wanted(node):
                yield Site(node, scope, path)
            if not graph.callees(node):
                continue
            if leads_to_one(node.op):
                clone = copy(node.op)
                node.op = clone.signature.name
                yield from visit(clone, f"{path}>")
            for key in sorted(node.attr):
                for index, callee in enumerate([node.attr[key].func, *node.attr[key].list.func]):
                    if leads_to_one(callee.name):
                        clone = copy(callee.name)
                        callee.name = clone.signature.name
                        yield from visit(clone, f"{path}>{key}{index}>")

    return list(visit(definition, ""))


def rename_output(function: FunctionDef, name: str) -> None:
    """Updates the references to a node that was replaced by an op whose output is `output`."""

    def rename(reference: str) -> str:
        is_output = ":" in reference and node_name(reference) == name
        return f"{name}:output:{output_index(reference)}" if is_output else reference

    for node in function.node_def:
        node.input[:] = [rename(reference) for reference in node.input]
    function.ret.update({result: rename(reference) for result, reference in function.ret.items()})


def avoid_onednn(definition: Any) -> None:
    """Keeps oneDNN, whose order of operations depends on the processor, out of a `tf.GraphDef`.

    No session can turn it off. But TensorFlow swaps its kernels in with a pass over the graph,
    and that pass does not enter a function that is called by name and may not be inlined.
    """
    import tensorflow as tf

    from fedbeam.compat.tensorflow import onednn_dtypes, op_definition

    all_nodes = [node for _, nodes in bodies(definition) for node in nodes]
    for number, node in enumerate(all_nodes):
        if node.op in CALL_OPS:  # A call has its own optimizer, which fuses ops into oneDNN's.
            config = tf.compat.v1.ConfigProto.FromString(node.attr["config_proto"].s)
            options = config.graph_options.rewrite_options
            options.remapping = options.OFF
            node.attr["config_proto"].s = config.SerializeToString()
        elif onednn_dtypes(node.op) and not node.op.endswith("Transpose"):  # That one is exact.
            op = op_definition(node.op)
            attrs = {attr.name: attr.default_value for attr in op.attr} | dict(node.attr)
            if attrs["T"].type in onednn_dtypes(node.op):
                function = definition.library.function.add()
                function.signature.name = f"fedbeam_without_onednn_{number}"
                _move_into(function, node, op, attrs)


def _move_into(function: Any, node: Any, op: Any, attrs: dict[str, Any]) -> None:
    """Makes the empty function do what the node does, and makes the node a call of it."""
    function.attr["_noinline"].b = True
    inner = function.node_def.add(name="op", op=node.op, attr=node.attr)
    for arg in op.input_arg:
        for _ in range(attrs[arg.number_attr].i if arg.number_attr else 1):
            inner.input.append(f"input_{len(inner.input)}")
            dtype = arg.type or attrs[arg.type_attr].type
            function.signature.input_arg.add(name=inner.input[-1], type=dtype)
    for arg in op.output_arg:  # Within a function, references to the node use these names.
        function.signature.output_arg.add(name=arg.name, type=arg.type or attrs[arg.type_attr].type)
        function.ret[arg.name] = f"op:{arg.name}:0"
    node.op = function.signature.name
    for name in [name for name in node.attr if not name.startswith("_")]:
        del node.attr[name]
    node.attr["_executor"].s = b"SINGLE_THREADED_EXECUTOR"  # The usual one is slow to start.
