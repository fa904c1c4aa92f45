"""Runs a graph's ops on stand-ins for tensors, to learn what it computes without TensorFlow."""

import abc
import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

import numpy as np

from fedbeam.engine.graphs.graph import (
    ASSIGN_OPS,
    BRANCH_OPS,
    CALL_OPS,
    PASS_THROUGH_OPS,
    VARIABLE_OPS,
    Graph,
    constant_value,
    data_inputs,
    find_restores,
    tensor_name,
)
from fedbeam.errors import DataError
from fedbeam.protos.graphs_pb2 import FunctionDef, NodeDef

_SAVE_OPS = {"SaveSlices": 3, "AppendSlices": 3, "Save": 2}  # Where the tensors start as inputs.
_DIVISIONS = frozenset({"RealDiv", "Div", "DivNoNan", "Xdivy"})
_SHAPES_ONLY = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})

_V = TypeVar("_V")


@dataclasses.dataclass(frozen=True)
class _Handle:
    """Stands for a variable itself, as opposed to its value."""

    variable: str


_Outputs = Mapping[int, _V | _Handle]
"""A node's outputs by index. An output that is not listed has the value of the first."""


class _Walker(abc.ABC, Generic[_V]):
    """Follows values and variables through nodes and calls. A subclass says what the ops do."""

    def __init__(self, graph: Graph, unknown: _V) -> None:
        self._graph, self._unknown = graph, unknown
        self.variables: dict[str, _V] = {}
        """The variables that are written, and with what."""
        self.saved: dict[str, _V] = {}

    @abc.abstractmethod
    def _apply(self, node: NodeDef, inputs: list[_V | _Handle]) -> _Outputs[_V]: ...

    @abc.abstractmethod
    def _read(self, value: _V | _Handle) -> _V: ...

    def _run(
        self, nodes: list[NodeDef], outputs: dict[str, _Outputs[_V]], given: Mapping[str, _V]
    ) -> Callable[[str], _V | _Handle]:
        """Evaluates the nodes into `outputs`, and returns a function that looks up any tensor.

        The tensors in `given` have their values already.
        """

        def value(reference: str) -> _V | _Handle:
            name, _, port = reference.partition(":")
            index = int(port.rpartition(":")[2]) if port else 0
            if (known := f"{name}:{index}") in given:
                return given[known]
            of_node = outputs.get(name, {})
            return of_node.get(index, of_node.get(0, self._unknown))

        for node in nodes:
            if (name := node.name) not in outputs and f"{name}:0" not in given:
                outputs[name] = self._evaluate(node, list(map(value, data_inputs(node))))
        return value

    def _evaluate(self, node: NodeDef, inputs: list[_V | _Handle]) -> _Outputs[_V]:
        if (op := node.op) in VARIABLE_OPS:
            return {0: _Handle(node.name)}
        if op in PASS_THROUGH_OPS or op == "IdentityN":
            return dict(enumerate(inputs))
        if (op in CALL_OPS or op in self._graph.functions) and self._graph.callees(node):
            return self._call(self._graph.callees(node)[0], inputs)
        return self._apply(node, inputs)

    def _call(self, function: FunctionDef, inputs: list[_V | _Handle]) -> _Outputs[_V]:
        names = [argument.name for argument in function.signature.input_arg]
        body = Graph.of_function(function)
        nodes = body.dependencies(body.nodes)
        value = self._run(nodes, {n: {0: v} for n, v in zip(names, inputs, strict=True)}, {})
        return dict(enumerate(value(function.ret[r.name]) for r in function.signature.output_arg))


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
    """The sum of two symbols."""

    operands: frozenset["Symbol"]


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    value: np.ndarray


Symbol = Given | Held | Sum | Constant | None
"""`None` is a value that the trace cannot follow."""


class Trace(_Walker[Symbol]):
    """Finds, as symbols, what a series of ops leaves in each variable and saves in its file.

    `feeds` has the name to give each tensor that is fed.
    """

    def __init__(self, graph: Graph, ops: Iterable[str], feeds: Mapping[str, str] | None = None):
        super().__init__(graph, None)
        self.other_ops: set[str] = set()
        """The kinds of op that it cannot follow."""
        given = {tensor_name(t): Given(n) for t, n in (feeds or {}).items()}
        for op in ops:
            nodes = graph.dependencies([op])
            given |= {
                r.output: Given(r.spec.name) for r in find_restores(graph, nodes) if not r.box
            }
            self._run(nodes, {}, given)

    def _apply(self, node: NodeDef, inputs: list[Symbol | _Handle]) -> _Outputs[Symbol]:
        op, values = node.op, list(map(self._read, inputs))
        match inputs:
            case [] if op == "Const":
                return {0: _constant(node)}
            case [] if op in ("NoOp", "Placeholder"):
                return {}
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
            case [_, Constant(names), *_] if op in _SAVE_OPS:
                saved = zip(names, values[_SAVE_OPS[op] :], strict=True)
                self.saved |= {name.decode(): symbol for name, symbol in saved}
                return {}
        self.other_ops.add(op)
        if op not in ("VarIsInitializedOp", "VariableShape"):
            self.variables |= {s.variable: None for s in inputs if isinstance(s, _Handle)}
        return {}

    def _read(self, value: Symbol | _Handle) -> Symbol:
        if isinstance(value, _Handle):
            return self.variables.get(value.variable, Held(value.variable))
        return value


def _constant(node: NodeDef) -> Symbol:
    try:
        return Constant(constant_value(node))
    except DataError:  # A dtype that no checkpoint holds, so no accumulator either.
        return None


class Influence(_Walker[int]):
    """Finds which restored tensors each saved tensor, and each division, depends on.

    It runs the steps in turn, each a list of ops. A value is a set of restored tensors, as bits.
    """

    def __init__(self, graph: Graph, steps: Iterable[Iterable[str]]) -> None:
        super().__init__(graph, 0)
        self._bits: dict[str, int] = {}
        self._divisions: dict[int, int] = collections.defaultdict(int)
        for step in steps:
            nodes = graph.dependencies(step)
            restored = {
                each.output: self._bits.setdefault(each.spec.name, 1 << len(self._bits))
                for each in find_restores(graph, nodes)
            }
            self._run(nodes, {}, restored)

    def sources(self, saved: Iterable[str]) -> set[str]:
        """Returns the restored tensors that any of these saved ones depends on."""
        return self._names(_union(self.saved.get(name, 0) for name in saved))

    def divisors(self, among: Iterable[str]) -> dict[str, set[str]]:
        """Returns the tensors that are used as divisors, each with the tensors that it divides.

        Only tensors in `among` count, and only divisors that depend on exactly one of them.
        """
        names = {self._bits[name]: name for name in among if name in self._bits}
        wanted = _union(names)
        found: dict[str, set[str]] = collections.defaultdict(set)
        for divisor, dividends in self._divisions.items():
            if divisor & wanted in names and dividends & wanted & ~divisor:
                found[names[divisor & wanted]] |= self._names(dividends & wanted & ~divisor)
        return found

    def _names(self, bits: int) -> set[str]:
        return {name for name, bit in self._bits.items() if bits & bit}

    def _apply(self, node: NodeDef, inputs: list[int | _Handle]) -> _Outputs[int]:
        op, values = node.op, list(map(self._read, inputs))
        if op in BRANCH_OPS:
            results = [self._call(branch, inputs[1:]) for branch in self._graph.callees(node)]
            return {
                n: _union([values[0], *(self._read(each[n]) for each in results)])
                for n in results[0]
            }
        if op in _SAVE_OPS:
            names = self._graph.strings(node.input[1]) if node.name in self._graph.nodes else None
            self.saved.update(zip(names or (), values[_SAVE_OPS[op] :], strict=False))
        elif op in _DIVISIONS:
            self._divisions[values[1]] |= values[0]
        elif op.startswith(("Assign", "Resource", "Scatter")) and isinstance(inputs[0], _Handle):
            self.variables[inputs[0].variable] = _union(values[1:] if op in ASSIGN_OPS else values)
        return {0: 0 if op in _SHAPES_ONLY else _union(values)}

    def _read(self, value: int | _Handle) -> int:
        return self.variables.get(value.variable, 0) if isinstance(value, _Handle) else value


def _union(bits: Iterable[int]) -> int:
    return functools.reduce(operator.or_, bits, 0)
