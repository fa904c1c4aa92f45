"""Finds things in a TensorFlow graph, without TensorFlow."""

from collections.abc import Iterable, Iterator

import numpy as np

from fedbeam.checkpoints import TensorSpec
from fedbeam.checkpoints.tensors import VALUE_FIELD_NAMES
from fedbeam.errors import PlanError
from fedbeam.protos.graphs_pb2 import FunctionDef, GraphDef, NodeDef

VARIABLE_OPS = frozenset({"VarHandleOp", "VariableV2", "Variable"})
ASSIGN_OPS = frozenset({"AssignVariableOp", "Assign"})
PASS_THROUGH_OPS = frozenset({"Identity", "PlaceholderWithDefault", "EnsureShape"})
CALL_OPS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_LISTED_AS = {"float16": "uint16", "complex64": "float32", "complex128": "float64"}


def node_name(reference: str) -> str:
    """The node in `node`, `node:1` or `^node`."""
    return reference.lstrip("^").partition(":")[0]


def output_index(reference: str) -> int:
    return int(reference.rpartition(":")[2]) if ":" in reference else 0


def data_inputs(node: NodeDef) -> list[str]:
    return [reference for reference in node.input if not reference.startswith("^")]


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


class Graph:
    def __init__(self, definition: GraphDef) -> None:
        self.definition = definition
        self.nodes = {node.name: node for node in definition.node}
        self.functions = {f.signature.name: f for f in definition.library.function}

    def node(self, reference: str) -> NodeDef:
        if (node := self.nodes.get(node_name(reference))) is None:
            raise PlanError(f"it names the op {reference}, which is not in its graph")
        return node

    def under(self, roots: Iterable[str]) -> list[NodeDef]:
        """The nodes that the roots need, each after its inputs. Empty names are skipped."""
        ordered, seen = [], set()
        stack = [(node_name(root), False) for root in reversed(list(roots)) if root]
        while stack:
            name, inputs_done = stack.pop()
            if inputs_done:
                ordered.append(self.nodes[name])
            elif name not in seen:
                seen.add(name)
                stack.append((name, True))
                stack += [(node_name(reference), False) for reference in self.node(name).input]
        return ordered

    def source(self, reference: str) -> str:
        """Follows a tensor back through the nodes that only pass it on."""
        while (node := self.node(reference)).op in PASS_THROUGH_OPS:
            reference = node.input[0]
        return f"{node.name}:{output_index(reference)}"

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
        if not self.functions:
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


def variable_spec(variable: NodeDef, name: str | None = None) -> TensorSpec:
    shape = variable.attr["shape"].shape if "shape" in variable.attr else None
    return TensorSpec.from_proto(name or variable.name, variable.attr["dtype"].type, shape)
