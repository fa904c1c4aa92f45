"""Tells whether two plans came from the same computation.

Their bytes cannot: each time Keras builds a model, it draws new seeds for initial weights that the
state then replaces, and the names in a graph depend on what the process traced before.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from fedbeam.engine.graphs.graph import node_name
from fedbeam.protos import Plan

_GRAPHS = (
    "client_graph_bytes",
    "server_graph_bytes",
    "server_graph_prepare_bytes",
    "server_graph_result_bytes",
)
# These hold names or drawn seeds.
_UNSTABLE_ATTRIBUTES = ("seed", "seed2", "shared_name", "container", "debug_name", "metadata")


def fingerprint(plan: Plan) -> collections.Counter:
    """Counts each operation with its attributes and with those of its inputs."""
    parts: collections.Counter = collections.Counter()
    for field in _GRAPHS:
        graph = tf.compat.v1.GraphDef.FromString(getattr(plan, field).value)
        for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
            parts.update((field, step) for step in _steps(nodes))
    aggregations = plan.phase[0].server_phase_v2.aggregations
    parts.update(each.SerializeToString(deterministic=True) for each in aggregations)
    return parts


def _steps(nodes: Sequence[Any]) -> Iterator[tuple]:
    described = {node.name: hash((node.op, *_attributes(node))) for node in nodes}
    for node in nodes:
        inputs = (node_name(edge) for edge in node.input if not edge.startswith("^"))
        yield described[node.name], *map(described.get, inputs)


def _attributes(node: Any) -> Iterator[tuple[str, bytes]]:
    if node.op == "Const" and node.name.endswith("StatelessRandomGetKeyCounter/seed"):
        return
    for name, value in sorted(node.attr.items()):
        names_function = value.HasField("func") or value.list.func
        if not (name.startswith("_") or name in _UNSTABLE_ATTRIBUTES or names_function):
            yield name, value.SerializeToString(deterministic=True)
