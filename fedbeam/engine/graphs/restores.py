"""Finds which tensors a graph restores from a file, and what it takes them to be."""

import dataclasses
from collections.abc import Iterable

from fedbeam.checkpoints import TensorSpec
from fedbeam.engine.graphs.graph import ASSIGN_OPS, Graph, variable_spec
from fedbeam.errors import PlanError
from fedbeam.protos.graphs_pb2 import NodeDef


@dataclasses.dataclass(frozen=True)
class Restore:
    """The graph tensor `output` takes the part `box` of a stored tensor; `()` is all of it."""

    output: str
    spec: TensorSpec
    box: tuple  # Of slices, which NumPy's stubs refuse before an Ellipsis.


def find_restores(graph: Graph, nodes: list[NodeDef]) -> list[Restore]:
    """A restore op declares no shapes, so they come from the nodes that take its outputs."""
    takers: dict[str, NodeDef | None] = {}
    for node in nodes:
        if node.op in ASSIGN_OPS:
            takers[graph.source(node.input[1])] = graph.variable(node.input[0])
        elif node.op == "EnsureShape":
            takers.setdefault(graph.source(node.input[0]), node)
    restores = []
    for node in nodes:
        for index, (name, slicing, dtype) in enumerate(_requests(graph, node)):
            output = f"{node.name}:{index}"
            # A V2 graph assigns nothing, but declares a variable of each tensor's name.
            taker = takers.get(output) or (graph.variable(name) if name in graph.nodes else None)
            spec = TensorSpec.from_proto(name, dtype, None)
            box: tuple[slice, ...] = ()
            if slicing:
                *sizes, extents = slicing.split()
                spec = dataclasses.replace(spec, shape=tuple(map(int, sizes)))
                box = tuple(map(_parse_extent, extents.split(":")))
            elif taker is not None and taker.op == "EnsureShape":
                spec = TensorSpec.from_proto(name, dtype, taker.attr["shape"].shape)
            elif taker is not None:
                spec = dataclasses.replace(spec, shape=variable_spec(taker).shape)
            restores.append(Restore(output, spec, box))
    return restores


def _requests(graph: Graph, node: NodeDef) -> Iterable[tuple[str, str, int]]:
    """The name, slicing and dtype of each output of a restore op."""
    if node.op not in ("RestoreV2", "Restore", "RestoreSlice"):
        return []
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
