"""Orders each variable's reads before its assignment.

Builders leave them unordered, so an op that moves one variable's old value into another may read
the new one, even on one thread.
"""

import collections
from collections.abc import Iterable

from fedbeam.engine.graphs.graph import Graph

# A node behind one of these may not run at all, and would keep the assignment from running too.
_BRANCHING_OPS = frozenset({"Switch", "RefSwitch", "Enter", "RefEnter"})


def order_reads_first(graph: Graph, ops: Iterable[str]) -> None:
    """Changes the graph in place."""
    for op in dict.fromkeys(ops):
        reads, assignments = collections.defaultdict(list), []
        for node in graph.under([op]):
            if node.op == "ReadVariableOp":
                reads[graph.source(node.input[0])].append(node)
            elif node.op == "AssignVariableOp":
                assignments.append(node)
        for assignment in assignments:
            for read in reads[graph.source(assignment.input[0])]:
                before = graph.under([read.name])
                if not any(n.name == assignment.name or n.op in _BRANCHING_OPS for n in before):
                    assignment.input.append(f"^{read.name}")
