"""Runs a plan's graphs in TensorFlow."""

import contextlib
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.compat.tensorflow import op_definition
from fedbeam.engine.graphs.files import DiskFiles, MemoryFiles
from fedbeam.engine.graphs.graph import CALL_OPS, Graph, node_name, output_index
from fedbeam.engine.graphs.noise import find_noise, seed_random_ops
from fedbeam.engine.graphs.races import order_reads_first
from fedbeam.engine.graphs.select import SERVE_SLICES, replace_serve_slices
from fedbeam.errors import GraphError, PlanError
from fedbeam.privacy.seeds import Seed
from fedbeam.protos.graphs_pb2 import GraphDef, NodeDef

# A session whose stateful ops are all among these is as good as new once its variables are gone.
_RESETTABLE_OPS = CALL_OPS | {
    *("VarHandleOp", "ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp"),
    *("AssignSubVariableOp", "VarIsInitializedOp", "VariableShape"),
    *("Save", "SaveSlices", "Restore", "RestoreV2", "Assert", "If", "While"),
}
_MOST_BYTES_IN_MEMORY = 32 << 20
_RESET = "fedbeam/reset"
_READ = "fedbeam/read/"


class GraphRunner:
    """Opens sessions on the part of a graph that the roots need, and keeps them warm."""

    def __init__(self, graph: Graph, roots: Sequence[str]) -> None:
        nodes = graph.under(roots)
        ops = {node.op for node in graph.with_callees(nodes)}
        if "SaveV2" in ops:
            raise PlanError("it saves with SaveV2, which writes several files in place of one")
        self._selects = SERVE_SLICES in ops
        if self._selects:  # The ops that build slices are named only at run time.
            nodes = list(graph.nodes.values())
        self.noise = find_noise(graph, [node.name for node in nodes])
        self._definition = _prepare(graph, nodes, roots)
        self._variables = {node.name for node in nodes if node.op == "VarHandleOp"}
        self._reusable = not self._selects and all(
            node.op in _RESETTABLE_OPS or not op_definition(node.op).stateful
            for node in graph.with_callees(nodes)
        )
        self._idle: list[GraphSession] = []

    def variable_tensor(self, variable: str) -> str:
        """The tensor to fetch for a variable's value. Any other name stands for itself."""
        return _READ + node_name(variable) if node_name(variable) in self._variables else variable

    @contextlib.contextmanager
    def session(self, seed: Seed, file_bytes: int = 0) -> Iterator["GraphSession"]:
        """A session in which nothing has run, as far as the graph can tell.

        `file_bytes` is about how large its files will be.
        """
        on_disk = file_bytes > _MOST_BYTES_IN_MEMORY
        session, reusable = None, self._reusable and not on_disk
        with contextlib.suppress(IndexError):
            session = self._idle.pop() if reusable else None
        session = session or self._open(seed, DiskFiles() if on_disk else MemoryFiles())
        try:
            yield session
            if reusable:
                session.run([_RESET])
        except BaseException:
            session.close()
            raise
        if reusable:
            session.files.clear()
            self._idle.append(session)
        else:
            session.close()

    def _open(self, seed: Seed, files: MemoryFiles) -> "GraphSession":
        definition = GraphDef()
        definition.CopyFrom(self._definition)
        served_at_ids = replace_serve_slices(definition, files.folder) if self._selects else []
        if self.noise.secret and not self.noise.unseedable:
            seed_random_ops(definition, seed)
        return GraphSession(definition, files, served_at_ids)


class GraphSession:
    """A TensorFlow session, with a folder for the files that it reads and writes."""

    def __init__(self, definition: GraphDef, files: MemoryFiles, served_at_ids: Sequence[str] = ()):
        self.files, self.served_at_ids = files, served_at_ids
        for name in served_at_ids:
            files.path(name)  # So that they are cleared too.
        self._callables: dict[tuple[tuple[str, ...], ...], Callable[..., list[np.ndarray]]] = {}
        with tf.Graph().as_default() as graph:
            try:
                parsed = tf.compat.v1.GraphDef.FromString(definition.SerializeToString())
                tf.graph_util.import_graph_def(parsed, name="")
            except (ValueError, tf.errors.OpError) as error:
                cause = str(error).strip().splitlines()[0]
                raise PlanError(
                    f"TensorFlow {tf.__version__} cannot load the plan's graph: {cause}. "
                    "Build the plan again, or use the TensorFlow that it was built for."
                ) from None
        self._session = tf.compat.v1.Session(graph=graph, config=_config())
        # Also at exit, before TensorFlow's own finalizers would find its modules gone.
        self.close = weakref.finalize(self, _close, self._session, self._callables, files)

    def run(
        self,
        targets: Sequence[str],
        feeds: Mapping[str, Any] | None = None,
        fetches: Sequence[str] = (),
    ) -> list[np.ndarray]:
        """Runs the targets, and returns the fetches. Empty target and feed names are skipped."""
        feeds = {name: value for name, value in (feeds or {}).items() if name}
        key = (tuple(filter(None, targets)), tuple(feeds), tuple(fetches))
        if not key[0] and not fetches:
            return []
        try:
            if key not in self._callables:
                self._callables[key] = self._compile(*key)
            return list(map(_as_tensor, self._callables[key](*map(_as_tensor, feeds.values()))))
        except tf.errors.OpError as error:
            raise _failure(type(error).__name__, error.message) from None
        except UnicodeDecodeError as error:  # TensorFlow cannot raise an error that quotes bytes.
            raise _failure("an error", error.object.decode(errors="backslashreplace")) from None

    def _compile(
        self, targets: Sequence[str], feeds: Sequence[str], fetches: Sequence[str]
    ) -> Callable[..., list[np.ndarray]]:
        from tensorflow.core.protobuf.config_pb2 import CallableOptions

        def tensors(names: Sequence[str]) -> list[str]:
            return [f"{node_name(name)}:{output_index(name)}" for name in names]

        # Unlike `Session.run`, this does no work in Python for each tensor that is fed.
        return self._session._make_callable_from_options(
            CallableOptions(
                feed=tensors(feeds), fetch=tensors(fetches), target=map(node_name, targets)
            )
        )


def _close(session: Any, callables: dict, files: MemoryFiles) -> None:
    files.clear()
    callables.clear()
    session.close()


def _prepare(graph: Graph, nodes: list[NodeDef], roots: Sequence[str]) -> GraphDef:
    """A copy with only these nodes, with no races, and with ops to read and drop its variables."""
    definition = GraphDef()
    definition.CopyFrom(graph.definition)
    del definition.node[:]
    definition.node.extend(nodes)
    for node in definition.node:
        if "_class" in node.attr:  # It may name a node that was left out.
            del node.attr["_class"]
    order_reads_first(Graph(definition), roots)
    drops = []
    for node in nodes:
        if node.op == "VarHandleOp":
            read = definition.node.add(
                name=_READ + node.name, op="ReadVariableOp", input=[node.name]
            )
            read.attr["dtype"].CopyFrom(node.attr["dtype"])
            drops.append(f"^{_RESET}/{node.name}")
            definition.node.add(name=drops[-1][1:], op="DestroyResourceOp", input=[node.name])
    definition.node.add(name=_RESET, op="NoOp", input=drops)
    return definition


def _config() -> Any:
    # All on the calling thread. Then no result depends on the number of cores, and subnormal
    # numbers, which TensorFlow's own threads flush to zero, add as they do on the fast path.
    config = tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=-1,
        intra_op_parallelism_threads=1,
        device_count={"GPU": 0},
        allow_soft_placement=True,
    )
    # The optimizer may reorder float arithmetic, and takes longer than these graphs run.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config


def _as_tensor(value: Any) -> np.ndarray:
    if isinstance(value, str | bytes):
        return np.array(value.encode() if isinstance(value, str) else value, object)
    return np.asarray(value)


def _failure(kind: str, text: str) -> GraphError:
    nodes = re.findall(r"\{\{node ([\w./>-]+)\}\}", text)
    where = f" at {nodes[-1]}" if nodes else ""
    return GraphError(f"the plan's graph raised {kind}{where}", text)
