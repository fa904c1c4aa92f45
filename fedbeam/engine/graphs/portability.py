"""Finds the ops that would work only in the process, or on the machine, that built a graph."""

import re
from collections.abc import Iterator

from fedbeam.engine.graphs.graph import Graph
from fedbeam.errors import PlanError
from fedbeam.protos.graphs_pb2 import NodeDef

_CALLS_PYTHON = re.compile(r"(Eager)?PyFunc(Stateless)?")
_KEEPS_DATASET = re.compile(r"(Cache|Snapshot|Save)Dataset(V2)?")
# For each op, which of its inputs is the path.
_READS_FILE = {
    **dict.fromkeys(["InitializeTableFromTextFile", "InitializeTableFromTextFileV2"], 1),
    **dict.fromkeys(["ReadFile", "RestoreV2", "MatchingFiles", "MatchingFilesDataset"], 0),
    **dict.fromkeys(["TextLineDataset", "CSVDataset", "CSVDatasetV2", "LoadDataset"], 0),
    **dict.fromkeys(["TFRecordDataset", "TFRecordDatasetV2", "FixedLengthRecordDatasetV2"], 0),
}


def require_portable(graph: Graph, name: str) -> None:
    """Raises a PlanError, which starts with `name`, if the graph works only where it was built."""
    if not any(_CALLS_PYTHON.fullmatch(op) or _KEEPS_DATASET.fullmatch(op) for op in graph.ops):
        return
    for scope, node in _nodes(graph):
        if _CALLS_PYTHON.fullmatch(node.op):
            raise PlanError(
                f"{name} calls Python at {node.name}, through tf.numpy_function, tf.py_function or "
                "Dataset.from_generator, and a plan holds no Python code. Write that step with "
                "TensorFlow's ops, and compile again."
            )
        if _KEEPS_DATASET.fullmatch(node.op) and scope.strings(node.input[1]) != [""]:
            raise PlanError(
                f"{name} keeps a dataset in a file ({node.op}), so a later client or round would "
                "read an earlier one's examples. Call .cache() with no path, or leave that step "
                "out, and compile again."
            )


def require_no_own_files(graph: Graph, name: str) -> None:
    """Raises a PlanError, which starts with `name`, if the graph reads a file of a fixed name."""
    for scope, node in _nodes(graph):
        if node.op in _READS_FILE:
            sources = scope.dependencies([node.input[_READS_FILE[node.op]]])
            if all(each.input or each.op == "Const" for each in sources):
                raise PlanError(
                    f"{name} reads a file ({node.op}) that is not a part of the plan, so devices "
                    "do not have it. Read it in Python and make its content a constant, as "
                    "tf.lookup.KeyValueTensorInitializer does for a vocabulary."
                )


def _nodes(graph: Graph) -> Iterator[tuple[Graph, NodeDef]]:
    """Yields each node that can run, with the graph or the function's body that holds it."""
    everything = graph.with_callees(graph.nodes.values())
    called = {each.signature.name: each for node in everything for each in graph.callees(node)}
    for scope in [graph, *map(Graph.of_function, called.values())]:
        for node in scope.nodes.values():
            yield scope, node
