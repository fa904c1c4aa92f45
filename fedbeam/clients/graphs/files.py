"""Finds where a client graph reads its client init and writes its update.

Feeding and fetching those tensors is several times faster than TensorFlow's checkpoint ops.
"""

from fedbeam.engine.graphs.graph import Graph, Restore, find_restores, node_name
from fedbeam.errors import DataError, PlanError
from fedbeam.protos.graphs_pb2 import NodeDef


def plain_restores(graph: Graph, nodes: list[NodeDef], path: str) -> list[Restore] | None:
    """Returns the restores from `path`, or `None` unless whole tensors are all that is read."""
    users = _users(nodes, path)
    if any(node.op != "RestoreV2" for node in users):
        return None
    try:
        restores = find_restores(graph, users)
    except (PlanError, DataError):
        return None
    awaited = {edge for node in nodes for edge in node.input if edge.startswith("^")}
    if any(f"^{node.name}" in awaited for node in users) or any(each.box for each in restores):
        return None
    return restores


def plain_save(graph: Graph, nodes: list[NodeDef], path: str) -> tuple[str, dict[str, str]] | None:
    """Returns the one op that writes `path` in whole tensors, and what it saves by name."""
    users = _users(nodes, path)
    if len(users) != 1 or users[0].op != "SaveSlices" or _users(nodes, users[0].name):
        return None
    _, names, slicings, *tensors = users[0].input
    saved, boxes = graph.strings(names), graph.strings(slicings)
    if saved is None or boxes is None or any(boxes) or len(saved) != len(tensors):
        return None
    return users[0].name, dict(zip(saved, tensors, strict=True))


def _users(nodes: list[NodeDef], tensor: str) -> list[NodeDef]:
    return [node for node in nodes if node_name(tensor) in map(node_name, node.input)]
