"""Finds which restored tensors each value of a graph depends on, without running the graph."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Mapping

from fedbeam.engine.graphs.graph import (
    ASSIGN_OPS,
    CALL_OPS,
    PASS_THROUGH_OPS,
    VARIABLE_OPS,
    Graph,
    data_inputs,
    find_restores,
    node_name,
    output_index,
)
from fedbeam.engine.graphs.tracing import SAVE_OPS, function_body
from fedbeam.protos.graphs_pb2 import FunctionDef, NodeDef

_Value = int | str
"""A bit for each restored tensor that a value depends on; or, for a handle, its variable."""
_Outputs = Mapping[int, _Value]

_DIVISIONS = frozenset({"RealDiv", "Div", "DivNoNan", "Xdivy"})
_BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
_SHAPES_ONLY = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})


class Influence:
    """What running these steps in turn saves and divides. Each step is a list of ops."""

    def __init__(self, graph: Graph, steps: Iterable[Iterable[str]]) -> None:
        self._graph = graph
        self._bits: dict[str, int] = {}
        self._variables: dict[str, int] = collections.defaultdict(int)
        self._saved: dict[str, int] = {}
        self._divisions: dict[int, int] = collections.defaultdict(int)
        for step in steps:
            nodes = graph.dependencies(step)
            restored = {
                each.output: self._bits.setdefault(each.spec.name, 1 << len(self._bits))
                for each in find_restores(graph, nodes)
            }
            self._run(nodes, {}, restored)

    @property
    def saved(self) -> list[str]:
        return list(self._saved)

    def sources(self, saved: Iterable[str]) -> set[str]:
        """Returns the restored tensors that any of these saved ones depends on."""
        return self._names(_union(self._saved.get(name, 0) for name in saved))

    def divisors(self, among: Iterable[str]) -> dict[str, set[str]]:
        """Returns those of the tensors that alone make a divisor, each with what it divides."""
        names = {self._bits[name]: name for name in among if name in self._bits}
        wanted = _union(names)
        found: dict[str, set[str]] = collections.defaultdict(set)
        for divisor, dividends in self._divisions.items():
            if divisor & wanted in names and dividends & wanted & ~divisor:
                found[names[divisor & wanted]] |= self._names(dividends & wanted & ~divisor)
        return found

    def _names(self, bits: int) -> set[str]:
        return {name for name, bit in self._bits.items() if bits & bit}

    def _run(
        self, nodes: list[NodeDef], outputs: dict[str, _Outputs], restored: Mapping[str, int]
    ) -> Callable[[str], _Value]:
        def value(reference: str) -> _Value:
            name, index = node_name(reference), output_index(reference)
            of_node = outputs.get(name, {})
            return restored.get(f"{name}:{index}") or of_node.get(index, of_node.get(0, 0))

        for node in nodes:
            if node.name not in outputs:
                outputs[node.name] = self._evaluate(node, list(map(value, data_inputs(node))))
        return value

    def _evaluate(self, node: NodeDef, inputs: list[_Value]) -> _Outputs:
        """Returns a node's outputs. One that is not listed is like the first."""
        op, values = node.op, list(map(self._read, inputs))
        if op in VARIABLE_OPS:
            return {0: node.name}
        if op in PASS_THROUGH_OPS or op == "IdentityN":
            return dict(enumerate(inputs))
        if op in CALL_OPS or op in self._graph.functions:
            return self._call(self._graph.callees(node)[0], inputs)
        if op in _BRANCHES:
            results = [self._call(branch, inputs[1:]) for branch in self._graph.callees(node)]
            return {
                n: _union([values[0], *(self._read(each[n]) for each in results)])
                for n in results[0]
            }
        if op in SAVE_OPS:
            names = self._graph.strings(node.input[1]) if node.name in self._graph.nodes else None
            self._saved.update(zip(names or (), values[SAVE_OPS[op] :], strict=False))
        elif op in _DIVISIONS:
            self._divisions[values[1]] |= values[0]
        elif op.startswith(("Assign", "Resource", "Scatter")) and isinstance(inputs[0], str):
            self._variables[inputs[0]] = _union(values[1:] if op in ASSIGN_OPS else values)
        return {0: 0 if op in _SHAPES_ONLY else _union(values)}

    def _call(self, function: FunctionDef, inputs: list[_Value]) -> _Outputs:
        names, nodes = function_body(function)
        value = self._run(nodes, {n: {0: v} for n, v in zip(names, inputs, strict=True)}, {})
        return dict(enumerate(value(function.ret[r.name]) for r in function.signature.output_arg))

    def _read(self, value: _Value) -> int:
        return self._variables[value] if isinstance(value, str) else value


def _union(bits: Iterable[int]) -> int:
    return functools.reduce(operator.or_, bits, 0)
