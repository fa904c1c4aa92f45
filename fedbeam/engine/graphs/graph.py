"""Finds things in a TensorFlow graph, without TensorFlow."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from fedbeam.checkpoints import TensorSpec
from fedbeam.checkpoints.table import field
from fedbeam.checkpoints.tensors import VALUE_FIELD_NAMES
from fedbeam.errors import PlanError
from fedbeam.protos.graphs_pb2 import FunctionDef, GraphDef, NodeDef
from fedbeam.protos.tensors_pb2 import DT_STRING, TensorProto

VARIABLE_OPS = frozenset({"VarHandleOp", "VariableV2", "Variable"})
ASSIGN_OPS = frozenset({"AssignVariableOp", "Assign"})
PASS_THROUGH_OPS = frozenset({"Identity", "PlaceholderWithDefault", "EnsureShape"})
CALL_OPS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
BRANCH_OPS = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
NEEDING_IDENTITY = frozenset({"Switch", "If", "Case", "While"})
"""The `Identity` after one of these must stay: a control edge from it waits for that branch."""
# The commonest ops, whose attributes are not worth searching for functions.
_CALLING_NOTHING = frozenset(
    {*VARIABLE_OPS, *ASSIGN_OPS, *PASS_THROUGH_OPS, "ReadVariableOp", "Const", "NoOp"}
    | {"AddV2", "Sub", "Mul", "RealDiv", "Cast", "IsFinite", "All", "Any", "LogicalNot"}
)
_RESTORE_OPS = frozenset({"RestoreV2", "Restore", "RestoreSlice"})
_LISTED_AS = {"float16": "uint16", "complex64": "float32", "complex128": "float64"}


def node_name(reference: str) -> str:
    """Returns the name in a reference such as `node`, `node:1` or `^node`."""
    return reference.lstrip("^").partition(":")[0]


def output_index(reference: str) -> int:
    return int(reference.rpartition(":")[2]) if ":" in reference else 0


def tensor_name(reference: str) -> str:
    """Returns a reference in the one spelling `node:index`."""
    return f"{node_name(reference)}:{output_index(reference)}"


def data_inputs(node: NodeDef) -> list[str]:
    return [reference for reference in node.input[:] if reference[0] != "^"]


def constant_value(node: NodeDef) -> np.ndarray:
    """The value of a `Const` node. One repeated number takes no memory."""
    tensor = node.attr["value"].tensor
    spec = TensorSpec.from_proto(node.name, tensor.dtype, tensor.tensor_shape)
    shape, size = spec.known_shape or (), spec.size or 0
    if content := tensor.tensor_content:
        return np.frombuffer(content, spec.dtype).reshape(shape)
    listed = list(getattr(tensor, VALUE_FIELD_NAMES[spec.dtype]))
    stored_as = _LISTED_AS.get(spec.dtype.name, spec.dtype)
    values = np.array(listed, stored_as).view(spec.dtype) if listed else np.zeros(1, spec.dtype)
    if len(values) == 1:
        return np.broadcast_to(values.reshape(()), shape)
    return np.pad(values, (0, size - len(values)), "edge").reshape(shape)


def string_constant(name: str, strings: Sequence[str], shape: Sequence[int]) -> NodeDef:
    tensor = TensorProto(
        dtype=DT_STRING,
        tensor_shape={"dim": [{"size": size} for size in shape]},
        string_val=[string.encode() for string in strings],
    )
    node = NodeDef(name=name, op="Const")
    node.attr["dtype"].type = DT_STRING
    node.attr["value"].tensor.CopyFrom(tensor)
    return node


def bodies(definition: Any) -> list[tuple[Any, Any]]:
    """Returns `None` with the graph's own nodes, then each function with its nodes."""
    return [(None, definition.node), *((f, f.node_def) for f in definition.library.function)]


class Graph:
    """A graph definition, with its nodes and functions indexed by name."""

    def __init__(self, definition: GraphDef) -> None:
        self.definition = definition
        self.nodes = {node.name: node for node in definition.node}
        self.functions = {f.signature.name: f for f in definition.library.function}

    @classmethod
    def of_function(cls, function: FunctionDef) -> "Graph":
        """Returns a copy of a function's body, in which each argument is a node with no op."""
        arguments = (NodeDef(name=argument.name) for argument in function.signature.input_arg)
        return cls(GraphDef(node=[*arguments, *function.node_def]))

    @functools.cached_property
    def ops(self) -> set[str]:
        """The kinds of op in the graph and in its functions, whether or not they run."""
        return {node.op for _, nodes in bodies(self.definition) for node in nodes}

    def without_nodes(self) -> GraphDef:
        """Returns a definition with only this one's functions, and its version."""
        definition = GraphDef(library=self.definition.library)
        for unknown in UnknownFieldSet(self.definition):
            if isinstance(unknown.data, bytes):
                definition.MergeFromString(b"".join(field(unknown.field_number, unknown.data)))
        return definition

    def node(self, reference: str) -> NodeDef:
        if (node := self.nodes.get(node_name(reference))) is None:
            raise PlanError(f"it names the op {reference}, which is not in its graph")
        return node

    def dependencies(self, roots: Iterable[str]) -> list[NodeDef]:
        """Returns the nodes that the roots need, each after its inputs. Skips empty names."""
        ordered, seen = [], set()
        stack: list[Any] = [node_name(root) for root in reversed(list(roots)) if root]
        while stack:
            top = stack.pop()
            if not isinstance(top, str):  # A node whose inputs are done.
                ordered.append(top)
            elif top not in seen:
                seen.add(top)
                stack.append(node := self.nodes.get(top) or self.node(top))
                stack += map(node_name, node.input[:])  # A slice is quicker than an iterator.
        return ordered

    def source(self, reference: str) -> str:
        """Returns where a tensor comes from, past the nodes that only pass it on."""
        while (node := self.node(reference)).op in PASS_THROUGH_OPS:
            reference = node.input[0]
        return tensor_name(reference)

    def strings(self, reference: str) -> list[str] | None:
        """The strings in a tensor, if it is a constant."""
        node = self.node(self.source(reference))
        if node.op != "Const":
            return None
        return [(value or b"").decode() for value in constant_value(node).ravel()]

    def variable(self, reference: str) -> NodeDef | None:
        node = self.node(self.source(reference))
        return node if node.op in VARIABLE_OPS else None

    def callees(self, node: NodeDef) -> list[FunctionDef]:
        if not self.functions or node.op in _CALLING_NOTHING:
            return []
        names = [node.op]
        for _, attr in sorted(node.attr.items()):
            names += [attr.func.name, *(function.name for function in attr.list.func)]
        return [self.functions[name] for name in names if name in self.functions]

    def with_callees(self, nodes: Iterable[NodeDef]) -> Iterator[NodeDef]:
        """The nodes, and those of every function that they call."""
        pending, seen = list(nodes), set()
        while pending:
            yield (node := pending.pop())
            for function in self.callees(node):
                if function.signature.name not in seen:
                    seen.add(function.signature.name)
                    pending += function.node_def


def variable_spec(variable: NodeDef) -> TensorSpec:
    shape = variable.attr["shape"].shape if "shape" in variable.attr else None
    return TensorSpec.from_proto(variable.name, variable.attr["dtype"].type, shape)


@dataclasses.dataclass(frozen=True)
class Restore:
    """One output of a restore op, and the stored tensor that it reads."""

    output: str
    spec: TensorSpec
    box: tuple
    """A slice for each axis if it reads only a part. Empty if it reads the whole tensor."""


def find_restores(graph: Graph, nodes: list[NodeDef]) -> list[Restore]:
    """Returns what the nodes restore. The shapes come from consumers, as restore ops have none."""
    consumers: dict[str, NodeDef | None] = {}
    restore_nodes = [node for node in nodes if node.op in _RESTORE_OPS]
    for node in nodes if restore_nodes else ():
        if node.op in ASSIGN_OPS:
            consumers[graph.source(node.input[1])] = graph.variable(node.input[0])
        elif node.op == "EnsureShape":
            consumers.setdefault(graph.source(node.input[0]), node)
    restores = []
    for node in restore_nodes:
        for index, (name, slicing, dtype) in enumerate(_requests(graph, node)):
            output = f"{node.name}:{index}"
            # A V2 graph assigns nothing, but declares a variable of each tensor's name.
            consumer = consumers.get(output) or (
                graph.variable(name) if name in graph.nodes else None
            )
            spec = TensorSpec.from_proto(name, dtype, None)
            box: tuple[slice, ...] = ()
            if slicing:
                *sizes, extents = slicing.split()
                spec = dataclasses.replace(spec, shape=tuple(map(int, sizes)))
                box = tuple(map(_parse_extent, extents.split(":")))
            elif consumer is not None and consumer.op == "EnsureShape":
                spec = TensorSpec.from_proto(name, dtype, consumer.attr["shape"].shape)
            elif consumer is not None:
                spec = dataclasses.replace(spec, shape=variable_spec(consumer).shape)
            restores.append(Restore(output, spec, box))
    return restores


def _requests(graph: Graph, node: NodeDef) -> Iterable[tuple[str, str, int]]:
    """The name, slicing and dtype of each output of a restore op."""
    names = graph.strings(node.input[1])
    slicings = [""] if node.op == "Restore" else graph.strings(node.input[2])
    if names is None or slicings is None:
        raise PlanError(f"its op {node.name} restores tensors whose names are not constants")
    dtypes = node.attr["dtypes"].list.type if node.op == "RestoreV2" else [node.attr["dt"].type]
    return zip(names, slicings, dtypes, strict=True)


def _parse_extent(extent: str) -> slice:
    if extent == "-":
        return slice(None)
    start, length = map(int, extent.split(","))
    return slice(start, start + length)
