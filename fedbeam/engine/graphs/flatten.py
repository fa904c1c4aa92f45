"""Joins a series of calls that pass values in variables into one call that needs none.

TensorFlow takes time for each node that it loads, and again for each call that it compiles. Most
nodes of a V1 graph only move a tensor between variables, so about a tenth of them remain. The ops
that compute keep their names, so they give the same bits and draw the same noise.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping, Sequence

from fedbeam.engine.graphs.graph import NEEDING_IDENTITY, Graph, node_name, output_index
from fedbeam.engine.graphs.noise import is_random
from fedbeam.protos.graphs_pb2 import AttrValue, NodeDef
from fedbeam.protos.tensors_pb2 import DT_STRING

_TARGET = "fedbeam_effects"
_ACCESS = ("ReadVariableOp", "AssignVariableOp")
# Stateful ops that behave the same in any call, provided that no other call uses their variables.
_INDEPENDENT = re.compile(
    r"Save(Slices)?|Restore(V2|Slice)?|Assert|CheckNumerics|PrintV2|Timestamp"
    r"|While|If|Case|StatefulPartitionedCall|\w+VariableOp|Resource(Apply|Gather|Scatter)\w*"
)


@dataclasses.dataclass(frozen=True)
class Call:
    """What one call runs and fetches. `feeds` has the placeholder for each string it feeds."""

    targets: Sequence[str]
    feeds: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fetches: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class FlatGraph:
    """A graph, the op to run in it, and the new name of each tensor that was fetched."""

    graph: Graph
    target: str
    fetches: dict[str, str]


class _CannotFlatten(Exception):
    pass


def flatten(graph: Graph, calls: Iterable[Call], placeholders: Iterable[str]) -> FlatGraph | None:
    """Returns the one call that does what these do in turn.

    `placeholders` names the string inputs of the new graph. The result is None if the calls share
    a variable that one of them uses in any other way than to read it and then assign it, or if
    they use other state, such as a table. Imports TensorFlow.
    """
    flattener = _Flattener(graph, placeholders)
    try:
        for call in calls:
            flattener.add(call)
        return flattener.finish()
    except _CannotFlatten:
        return None


class _Flattener:
    def __init__(self, graph: Graph, placeholders: Iterable[str]) -> None:
        self._graph, self._feeds = graph, list(placeholders)
        placeholder = NodeDef(op="Placeholder", attr={"dtype": AttrValue(type=DT_STRING)})
        self._nodes: dict[str, tuple[NodeDef, list[str]]] = {
            name: (placeholder, []) for name in self._feeds
        }
        """The new graph: by name, a node of the old one and its new inputs."""
        self._targets: dict[str, None] = {}
        self._fetches: dict[str, str] = {}
        self._values: dict[str, str] = {}
        """What each variable holds, as a tensor of the new graph."""
        self._stayed: set[str] = set()
        """The variables that remain variables. Only one call may use each."""

    def add(self, call: Call) -> None:
        scope, assigned = _Scope(), {}
        fed = {node_name(tensor): name for tensor, name in call.feeds.items() if tensor}
        nodes = self._graph.dependencies([*call.targets, *call.fetches])
        rows = [(node, node.name, node.op, node.input[:]) for node in nodes]
        staying = _staying_handles(rows)
        for node, name, op, edges in rows:
            if name in fed:
                scope.aliases[name] = fed[name]
            elif op == "VarHandleOp":
                variable = node.attr["shared_name"].s.decode() or name
                if variable in self._stayed or (name in staying and variable in self._values):
                    raise _CannotFlatten
                if name in staying:
                    self._stayed.add(variable)
                    self._nodes[name], scope.names[name] = (node, scope.edges(edges)), name
                else:
                    scope.variables[name] = variable
            elif op not in _ACCESS or node_name(edges[0]) not in scope.variables:
                self._add_node(node, scope.edges(edges), scope)
            elif op == "ReadVariableOp":
                scope.aliases[name] = self._value(scope.variables[node_name(edges[0])])
            else:
                assigned[scope.variables[node_name(edges[0])]] = scope.edge(edges[1])
        for name in call.fetches:
            variable = scope.variables.get(node_name(name))
            self._fetches[name] = self._value(variable) if variable else scope.edge(name)
        self._values |= assigned

    def finish(self) -> FlatGraph:
        needed = {*self._targets, *self._feeds, *map(node_name, self._fetches.values())}
        for name, (_, edges) in reversed(self._nodes.items()):
            if name in needed:
                needed.update(map(node_name, edges))
        definition = self._graph.without_nodes()
        for name, (node, edges) in self._nodes.items():
            if name in needed:
                copy = definition.node.add()
                copy.CopyFrom(node)
                copy.name, copy.input[:] = name, edges
        definition.node.add(name=_TARGET, op="NoOp", input=[f"^{each}" for each in self._targets])
        if not any(map(self._graph.callees, definition.node)):  # Functions take long to load.
            definition.ClearField("library")
        return FlatGraph(Graph(definition), _TARGET, self._fetches)

    def _add_node(self, node: NodeDef, edges: list[str], scope: "_Scope") -> None:
        name, op = node.name, node.op
        if op == "NoOp" and not edges:
            return
        source = node_name(edges[0]) if op == "Identity" else ""
        if source and len(edges) == 1 and self._nodes[source][0].op not in NEEDING_IDENTITY:
            scope.aliases[name] = edges[0]
            return
        has_effect = source in self._targets or self._is_effect(node)
        if name in self._nodes:
            if has_effect:  # A copy of a random op would repeat its numbers.
                raise _CannotFlatten
            name = f"{name}/again_{len(self._nodes)}"
        self._nodes[name], scope.names[node.name] = (node, edges), name
        if has_effect:
            self._targets[name] = None

    def _is_effect(self, node: NodeDef) -> bool:
        """Whether the node must run even if nothing uses its result."""
        if not self._graph.callees(node):
            return _has_effect(node.op)
        ops = {each.op for each in self._graph.with_callees([node])} - self._graph.functions.keys()
        return True in set(map(_has_effect, ops))  # Each is asked, as it may rule out flattening.

    def _value(self, variable: str) -> str:
        if variable not in self._values:
            raise _CannotFlatten
        return self._values[variable]


@dataclasses.dataclass
class _Scope:
    """What became of the nodes of one call. A node in none of these mappings was dropped."""

    names: dict[str, str] = dataclasses.field(default_factory=dict)
    """Each node that was copied, with its new name."""
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    """Each node that only passed a tensor on, with that tensor."""
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    """Each handle that was removed, with its variable."""

    def edge(self, edge: str) -> str:
        name = node_name(edge)
        if name in self.aliases:
            return self.aliases[name]
        if name not in self.names:  # It comes from a loop's previous iteration.
            raise _CannotFlatten
        return f"{self.names[name]}:{output_index(edge)}"

    def edges(self, edges: list[str]) -> list[str]:
        data = [self.edge(edge) for edge in edges if edge[0] != "^"]
        awaited = (self.names.get(e[1:]) or self.aliases.get(e[1:]) for e in edges[len(data) :])
        return [*data, *dict.fromkeys(f"^{node_name(each)}" for each in awaited if each)]


def _staying_handles(rows: Sequence[tuple[NodeDef, str, str, list[str]]]) -> set[str]:
    """Returns the variables that a call uses in any other way than to read and then assign."""
    handles = {name for _, name, op, _ in rows if op == "VarHandleOp"}
    staying, assigned, after_assignment = set[str](), set[str](), set[str]()
    for _, name, op, edges in rows:
        inputs = list(map(node_name, edges))
        if op == "AssignVariableOp" or not after_assignment.isdisjoint(inputs):
            after_assignment.add(name)
        if op not in _ACCESS:
            staying |= handles.intersection(inputs)
        elif inputs[0] in assigned if op == "AssignVariableOp" else name in after_assignment:
            staying.add(inputs[0])
        elif op == "AssignVariableOp":
            assigned.add(inputs[0])
    return staying


@functools.cache
def _has_effect(op: str) -> bool:
    """Whether an op is stateful. Raises _CannotFlatten if its state may outlast a call."""
    from fedbeam.compat.tensorflow import op_definition

    definition = op_definition(op)
    is_known = _INDEPENDENT.fullmatch(op) or is_random(op) or not definition.is_stateful
    if not (definition.name and is_known):
        raise _CannotFlatten
    return definition.is_stateful
