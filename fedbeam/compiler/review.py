"""Checks a finished plan for things that work in the compiler's process but not on devices."""

import logging
import re

from fedbeam.engine.graphs.graph import Graph
from fedbeam.engine.graphs.portability import require_no_own_files, require_portable
from fedbeam.engine.plans import open_plan
from fedbeam.protos import plan_pb2
from fedbeam.protos.graphs_pb2 import GraphDef

_LOG = logging.getLogger(__name__)
# Keras's names for the ops by which batch normalization updates its statistics.
_MOVING_AVERAGE = re.compile(r"(^|/)Assign(MovingAvg|NewValue)")


def review(plan: plan_pb2.Plan) -> None:
    """Raises a PlanError for a graph that cannot be right, and warns of one that may not be."""
    client, *servers = (
        Graph(GraphDef.FromString(graph.value))
        for graph in (
            plan.client_graph_bytes,
            plan.server_graph_bytes,
            plan.server_graph_prepare_bytes,
            plan.server_graph_result_bytes,
        )
    )
    require_portable(client, "The clients' work")
    require_no_own_files(client, "The clients' work")
    for graph in servers:
        require_portable(graph, "The server's work")
    if _loses_statistics(plan, client):
        _LOG.warning(
            "The model has batch normalization, and this process never sends the server its "
            "statistics. They keep their initial values, so the trained model will predict badly "
            "although its training loss falls. Use GroupNormalization or LayerNormalization, or "
            "train it in a model run (`fedbeam init --model`), which averages the statistics."
        )


def _loses_statistics(plan: plan_pb2.Plan, client: Graph) -> bool:
    """Whether clients update moving averages, and no aggregate reaches the non-trainable state."""
    nodes = client.with_callees(client.nodes.values())
    if not any(_MOVING_AVERAGE.search(node.name) for node in nodes):
        return False
    opened = open_plan(plan.SerializeToString())
    statistics = [name for name in opened.state if "/non_trainable/" in name]
    sources = opened.server_influence().sources(statistics)
    return bool(statistics) and not any(name.startswith("intermediate_update/") for name in sources)
