"""Follows the edges among the nodes of a graph or of a library function."""

from collections.abc import Iterable, Mapping

import tensorflow as tf

from fedbeam.engine.graphs.graph import node_name

Nodes = Mapping[str, tf.compat.v1.NodeDef]


def ancestors(nodes: Nodes, starts: Iterable[str]) -> set[str]:
    """The given nodes and every node that they depend on."""
    found: set[str] = set()
    pending = [node_name(start) for start in starts]
    while pending:
        name = pending.pop()
        if name in nodes and name not in found:
            found.add(name)
            pending.extend(map(node_name, nodes[name].input))
    return found
