"""Runs V1 ops on symbols in place of tensors, to learn what each variable ends up holding."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from fedbeam.engine.graphs.graph import (
    ASSIGN_OPS,
    CALL_OPS,
    PASS_THROUGH_OPS,
    VARIABLE_OPS,
    Graph,
    constant_value,
    data_inputs,
    find_restores,
    node_name,
    output_index,
)
from fedbeam.errors import DataError
from fedbeam.protos.graphs_pb2 import FunctionDef, GraphDef, NodeDef


@dataclasses.dataclass(frozen=True)
class Given:
    """The tensor of this name in the file that is restored, or a side channel's total."""

    name: str


@dataclasses.dataclass(frozen=True)
class Held:
    """What this variable held when the trace began."""

    variable: str


@dataclasses.dataclass(frozen=True)
class Sum:
    operands: frozenset["Symbol"]


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    value: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Handle:
    variable: str


Symbol = Given | Held | Sum | Constant | _Handle | None
"""`None` is a value that the trace cannot follow."""

_Outputs = Mapping[int, Symbol]
SAVE_OPS = {"SaveSlices": 3, "Save": 2}  # Where the tensors start among the inputs.


class Trace:
    """What running the ops, one after the other, does. `feeds` names the tensors that are fed."""

    def __init__(self, graph: Graph, ops: Iterable[str], feeds: Mapping[str, str] | None = None):
        self._graph = graph
        self._given = {f"{node_name(t)}:{output_index(t)}": n for t, n in (feeds or {}).items()}
        self.variables: dict[str, Symbol] = {}
        """The variables that are written, and with what."""
        self.saved: dict[str, Symbol] = {}
        self.other_ops: set[str] = set()
        """The kinds of op that it cannot follow."""
        for op in ops:
            nodes = graph.dependencies([op])
            self._given |= {r.output: r.spec.name for r in find_restores(graph, nodes) if not r.box}
            self._run(nodes, {}, self._given)

    def _run(
        self, nodes: list[NodeDef], outputs: dict[str, _Outputs], given: Mapping[str, str]
    ) -> Callable[[str], Symbol]:
        def value(reference: str) -> Symbol:
            name, index = node_name(reference), output_index(reference)
            if (tensor := f"{name}:{index}") in given:
                return Given(given[tensor])
            return outputs.get(name, {}).get(index)

        for node in nodes:
            if node.name not in outputs and f"{node.name}:0" not in given:
                outputs[node.name] = self._evaluate(node, list(map(value, data_inputs(node))))
        return value

    def _evaluate(self, node: NodeDef, inputs: list[Symbol]) -> _Outputs:
        op, values = node.op, list(map(self._read, inputs))
        match inputs:
            case [] if op in VARIABLE_OPS:
                return {0: _Handle(node.name)}
            case [] if op == "Const":
                return {0: _constant(node)}
            case [] if op in ("NoOp", "Placeholder"):
                return {}
            case [only] if op in PASS_THROUGH_OPS:
                return {0: only}
            case [_] if op == "ReadVariableOp":
                return {0: values[0]}
            case [Constant(dims), Constant(filler)] if op == "Fill":
                return {0: Constant(np.broadcast_to(filler, tuple(dims)))}
            case [_, _] if op in ("Add", "AddV2", "AddN"):
                return {0: Sum(frozenset(values))}
            case [_Handle(variable), _] if op in ASSIGN_OPS:
                self.variables[variable] = values[1]
                return {0: values[1]}
            case [_Handle(variable), _] if op in ("AssignAddVariableOp", "AssignAdd"):
                self.variables[variable] = Sum(frozenset(values))
                return {0: self.variables[variable]}
            case [_, Constant(names), *_] if op in SAVE_OPS:
                saved = zip(names, values[SAVE_OPS[op] :], strict=True)
                self.saved |= {name.decode(): symbol for name, symbol in saved}
                return {}
        if op == "IdentityN":
            return dict(enumerate(inputs))
        if (op in CALL_OPS or op in self._graph.functions) and self._graph.callees(node):
            return self._call(self._graph.callees(node)[0], inputs)
        self.other_ops.add(op)
        if op not in ("VarIsInitializedOp", "VariableShape"):
            self.variables |= {s.variable: None for s in inputs if isinstance(s, _Handle)}
        return {}

    def _call(self, function: FunctionDef, inputs: list[Symbol]) -> _Outputs:
        names, nodes = function_body(function)
        arguments: dict[str, _Outputs] = {n: {0: s} for n, s in zip(names, inputs, strict=True)}
        value = self._run(nodes, arguments, {})
        return dict(enumerate(value(function.ret[r.name]) for r in function.signature.output_arg))

    def _read(self, symbol: Symbol) -> Symbol:
        if isinstance(symbol, _Handle):
            return self.variables.get(symbol.variable, Held(symbol.variable))
        return symbol


def function_body(function: FunctionDef) -> tuple[list[str], list[NodeDef]]:
    """Returns the names of a function's arguments, and its nodes, each after its inputs."""
    names = [argument.name for argument in function.signature.input_arg]
    body = Graph(GraphDef(node=[*(NodeDef(name=name) for name in names), *function.node_def]))
    return names, body.dependencies(body.nodes)


def _constant(node: NodeDef) -> Symbol:
    try:
        return Constant(constant_value(node))
    except DataError:  # A dtype that no checkpoint holds, so no accumulator either.
        return None
