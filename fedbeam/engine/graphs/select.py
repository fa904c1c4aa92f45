"""Federated select, with no compiled op.

Each `ServeSlices` node becomes a constant id, and an op that saves the node's inputs to a file.
Unlike fetching those inputs, this works inside conditionals and functions too.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedbeam import checkpoints
from fedbeam.engine.graphs.call_sites import Site, separate_sites
from fedbeam.engine.graphs.graph import data_inputs, node_name
from fedbeam.protos import tensors_pb2 as pb
from fedbeam.protos.graphs_pb2 import AttrValue, FunctionDef, GraphDef, NodeDef

if TYPE_CHECKING:
    from fedbeam.engine.graphs.runtime import GraphSession

SERVE_SLICES = "ServeSlices"
_STRING = AttrValue(type=pb.DT_STRING)

Slices = dict[str, list[bytes]]
"""For each id that clients are given, the slice of each key."""


def replace_serve_slices(definition: GraphDef, folder: str) -> list[str]:
    """Returns the ids. A node that runs leaves its inputs in `folder`, under its id."""
    sites = separate_sites(definition, lambda node: node.op == SERVE_SLICES)
    ids = [f"slices-{number}" for number in range(len(sites))]
    for site, served_at in zip(sites, ids, strict=True):
        _replace(site, served_at, f"{folder}/{served_at}")
    return ids


def build_slices(session: "GraphSession") -> Slices:
    """Call it once the client init has been saved."""
    slices = {}
    for served_at in session.served_at_ids:
        if (saved := session.files.take(served_at)) is not None:
            inputs = checkpoints.decode(saved)
            slices[served_at] = _build(session, [inputs[str(i)] for i in range(len(inputs))])
    return slices


def _build(session: "GraphSession", inputs: list) -> list[bytes]:
    count = (len(inputs) - 5) // 2
    values, max_key = inputs[:count], inputs[count]
    names = [name.item().decode() for name in inputs[count + 1 :]]
    initialize, *value_names, key_name, file_name, target = names
    slices = []
    for key in range(max_key + 1):
        session.run([initialize])
        feeds = {**dict(zip(value_names, values, strict=True)), key_name: max_key.dtype.type(key)}
        session.run([target], {**feeds, file_name: session.files.path("slice")})
        slices.append(session.files.take("slice") or b"")
    return slices


def _replace(site: Site, served_at: str, path: str) -> None:
    node, scope = site.node, site.scope
    nodes = scope.node_def if isinstance(scope, FunctionDef) else scope.node
    output = ":output:0" if isinstance(scope, FunctionDef) else ""

    def constant(label: str, strings: Sequence[str], shape: Sequence[int]) -> str:
        tensor = pb.TensorProto(
            dtype=pb.DT_STRING,
            tensor_shape={"dim": [{"size": size} for size in shape]},
            string_val=[string.encode() for string in strings],
        )
        attr = {"dtype": _STRING, "value": AttrValue(tensor=tensor)}
        nodes.append(NodeDef(name=f"{node.name}/fedbeam_{label}", op="Const", attr=attr))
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


def rename_output(function: FunctionDef, name: str) -> None:
    """Inside a function, a tensor's name holds the op's own word for its output."""

    def rename(reference: str) -> str:
        return (
            f"{name}:output:0" if ":" in reference and node_name(reference) == name else reference
        )

    for node in function.node_def:
        node.input[:] = [rename(reference) for reference in node.input]
    function.ret.update({result: rename(reference) for result, reference in function.ret.items()})
