"""Gives each call of a function its own copy, so that one call's nodes can be rewritten alone."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

from fedbeam.engine.graphs.graph import Graph
from fedbeam.protos.graphs_pb2 import FunctionDef, GraphDef, NodeDef


@dataclasses.dataclass(frozen=True)
class Site:
    """A node, with the graph or function that holds it."""

    node: NodeDef
    scope: GraphDef | FunctionDef
    path: str
    """Unique, and the same whatever else the graph holds."""


def separate_sites(definition: GraphDef, wanted: Callable[[NodeDef], bool]) -> list[Site]:
    """Returns every wanted node, once for each way to reach it. Changes the graph in place."""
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
