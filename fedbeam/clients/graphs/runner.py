"""Runs a plan's client graph, as a device would."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError, Message

from fedbeam import checkpoints
from fedbeam.checkpoints import Tensors
from fedbeam.checkpoints.tensors import aligned_copy
from fedbeam.clients.graphs import ops
from fedbeam.clients.graphs.reuse import for_many_clients
from fedbeam.engine.graphs.graph import Graph, Restore, constant_value, find_restores, node_name
from fedbeam.engine.graphs.portability import require_portable
from fedbeam.engine.graphs.runtime import GraphSession, SessionPool
from fedbeam.errors import DataError, GraphError, PlanError
from fedbeam.protos import plan_pb2
from fedbeam.protos.graphs_pb2 import GraphDef, NodeDef

_LONGEST_CAUSE = 300

Examples = Callable[[str], Sequence[bytes]]
"""Gives the serialized examples of a collection URI."""

SliceSource = Callable[[str, int], bytes]
"""Gives the slice of a served-at id and a key."""


@dataclasses.dataclass(frozen=True)
class Update:
    plain: Tensors
    secure: Tensors  # By the names of the client graph's outputs, which end in ":0".


class ClientRunner:
    """A client graph with warm sessions. Keep one for many clients; threads may share it."""

    def __init__(self, client_plan: bytes) -> None:
        try:
            plan = plan_pb2.ClientOnlyPlan.FromString(client_plan)
            self._definition = GraphDef.FromString(plan.graph)
        except DecodeError:
            raise PlanError("This is not a ClientOnlyPlan. Give a run's clients/plan.pb.") from None
        if not self._definition.node:
            raise PlanError(
                "The plan has no TensorFlow client graph, so only real devices can be its "
                "clients. Use a plan from `fedbeam compile`."
            )
        spec, self._router = plan.phase.tensorflow_spec, plan.phase.federated_compute
        self._token = spec.dataset_token_tensor_name
        self._constants = {name: _as_array(value) for name, value in spec.constant_inputs.items()}
        self._secure = [output.name for output in spec.output_tensor_specs]
        graph = Graph(self._definition)
        require_portable(graph, "The plan's client graph")
        nodes = graph.dependencies([*spec.target_node_names, *self._secure])
        self.collections = _collections(graph)
        # Feeding and fetching tensors is several times faster than TensorFlow's checkpoint ops.
        self._restores = _plain_restores(graph, nodes, self._router.input_filepath_tensor_name)
        save = _plain_save(graph, nodes, self._router.output_filepath_tensor_name)
        saver, self._saved = save or ("", {})
        self._targets = [target for target in spec.target_node_names if target != saver]
        # A table that one client fills must not reach the next.
        self._reusable = not any("Mutable" in node.op for node in graph.with_callees(nodes))
        self._decode = functools.lru_cache(maxsize=1)(_decode)
        ops.replace_custom_ops(self._definition)
        self._definition = for_many_clients(self._definition)
        self._pool = SessionPool(self._definition)

    def run(
        self, examples: Examples, client_init: bytes | None, slices: SliceSource | None = None
    ) -> Update:
        """Returns one client's update, or raises a GraphError that quotes TensorFlow."""
        with self._session() as session:
            datasets = functools.partial(_dataset, session, examples, slices)
            fetches = [*self._saved.values(), *self._secure]
            with ops.serving(datasets) as token, _explained():
                feeds = {self._token: token, **self._constants, **self._files(session, client_init)}
                values = session.run(self._targets, feeds, fetches)
            written = None if self._saved else session.files.take("update")
        plain = dict(zip(self._saved, values, strict=False))
        secure = dict(zip(self._secure, values[len(plain) :], strict=True))
        return Update(checkpoints.decode(written) if written else plain, secure)

    def _files(self, session: GraphSession, client_init: bytes | None) -> dict[str, object]:
        feeds: dict[str, object] = {}
        if not self._saved:
            feeds[self._router.output_filepath_tensor_name] = session.files.path("update")
        if self._restores is None:
            feeds[self._router.input_filepath_tensor_name] = session.files.path("init", client_init)
        elif self._restores:
            tensors = self._decode(client_init or b"")
            for restore in self._restores:
                found = tensors.get(restore.spec.name)
                if found is None or found.dtype != restore.spec.dtype:
                    raise PlanError(
                        f"The client init has no {restore.spec.name} of type {restore.spec.type}. "
                        "Use the client init that was made for this plan."
                    )
                feeds[restore.output] = found
        return feeds

    def _session(self) -> contextlib.AbstractContextManager[GraphSession]:
        if self._reusable:
            return self._pool.session()
        return contextlib.closing(GraphSession(self._definition))


def _dataset(
    session: GraphSession,
    examples: Examples,
    slices: SliceSource | None,
    selector: plan_pb2.ExampleSelector,
) -> Sequence[bytes]:
    if selector.collection_uri != ops.SLICES_COLLECTION:
        return examples(selector.collection_uri)
    if slices is None:
        raise PlanError("The plan uses federated select. Give its client a source of slices.")
    wanted = plan_pb2.SlicesSelector.FromString(selector.criteria.value)
    paths = {
        key: session.files.path(
            f"slice-{wanted.served_at_id.encode().hex()}-{key}", slices(wanted.served_at_id, key)
        )
        for key in set(wanted.keys)
    }
    return [paths[key].encode() for key in wanted.keys]


def _plain_restores(graph: Graph, nodes: list[NodeDef], path: str) -> list[Restore] | None:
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


def _plain_save(graph: Graph, nodes: list[NodeDef], path: str) -> tuple[str, dict[str, str]] | None:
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


def _collections(graph: Graph) -> list[str]:
    """Returns the URIs of the example selectors that are constants."""
    datasets = (node for node in graph.nodes.values() if node.op == ops.EXTERNAL_DATASET)
    selectors = (graph.node(graph.source(node.input[1])) for node in datasets)
    values = (constant_value(node).item() or b"" for node in selectors if node.op == "Const")
    return sorted({plan_pb2.ExampleSelector.FromString(value).collection_uri for value in values})


def _decode(client_init: bytes) -> Tensors:
    tensors = checkpoints.decode(client_init) if client_init else {}
    return {name: aligned_copy(tensor) for name, tensor in tensors.items()}


def _as_array(tensor: Message) -> np.ndarray:
    message = tf.make_tensor_proto(0)
    message.ParseFromString(tensor.SerializeToString())
    return tf.make_ndarray(message)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Adds TensorFlow's text to a GraphError. A client may see it, as the data is its own."""
    try:
        yield
    except GraphError as error:
        line = re.sub(r"\{\{.*?\}\}", "", error.quoted).strip().partition("\n")[0]
        raise GraphError(f"{error}: {line[:_LONGEST_CAUSE]}".removesuffix(": ")) from None
