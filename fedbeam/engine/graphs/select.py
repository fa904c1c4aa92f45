"""Federated select, with no compiled op.

Each `ServeSlices` node becomes a constant id, and an op that saves the node's inputs to a file.
Unlike fetching those inputs, this works inside conditionals and functions too.
"""

from collections.abc import Sequence

from fedbeam.engine.graphs.graph import data_inputs, string_constant
from fedbeam.engine.graphs.rewrites import Site, rename_output, separate_sites
from fedbeam.protos import tensors_pb2 as pb
from fedbeam.protos.graphs_pb2 import AttrValue, FunctionDef, GraphDef, NodeDef

SERVE_SLICES = "ServeSlices"
_STRING = AttrValue(type=pb.DT_STRING)


def replace_serve_slices(definition: GraphDef, folder: str) -> list[str]:
    """Rewrites the graph, and returns each node's id, which also names its file in `folder`."""
    sites = separate_sites(definition, lambda node: node.op == SERVE_SLICES)
    ids = [f"slices-{number}" for number in range(len(sites))]
    for site, served_at in zip(sites, ids, strict=True):
        _replace(site, served_at, f"{folder}/{served_at}")
    return ids


def _replace(site: Site, served_at: str, path: str) -> None:
    node, scope = site.node, site.scope
    nodes = scope.node_def if isinstance(scope, FunctionDef) else scope.node
    output = ":output:0" if isinstance(scope, FunctionDef) else ""

    def constant(label: str, strings: Sequence[str], shape: Sequence[int]) -> str:
        nodes.append(string_constant(f"{node.name}/fedbeam_{label}", strings, shape))
        return f"{node.name}/fedbeam_{label}{output}"

    _token, *inputs = data_inputs(node)
    dtypes = [*node.attr["ServerValType"].list.type, pb.DT_INT32]
    dtypes += [pb.DT_STRING] * (len(inputs) - len(dtypes))
    save = NodeDef(
        name=f"{node.name}/fedbeam_save",
        op="SaveSlices",
        input=[
            constant("path", [path], []),
            constant("names", [str(index) for index in range(len(inputs))], [len(inputs)]),
            constant("slicings", [""] * len(inputs), [len(inputs)]),
            *node.input[1:],
        ],
        attr={"T": AttrValue(list={"type": dtypes})},
    )
    nodes.append(save)
    inputs = [constant("id", [served_at], []), f"^{save.name}"]
    node.CopyFrom(NodeDef(name=node.name, op="Identity", input=inputs, attr={"T": _STRING}))
    if isinstance(scope, FunctionDef):
        rename_output(scope, node.name)
