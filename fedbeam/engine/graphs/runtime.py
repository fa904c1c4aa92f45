"""Runs a plan's graphs in TensorFlow."""

import contextlib
import ctypes
import pathlib
import re
import secrets
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam import checkpoints
from fedbeam.checkpoints.tensors import aligned_copy
from fedbeam.compat import tensorflow as compat
from fedbeam.compression import Buffer
from fedbeam.engine.graphs.callbacks import replace_appending_ops
from fedbeam.engine.graphs.child import run_in_child
from fedbeam.engine.graphs.graph import CALL_OPS, Graph, node_name, tensor_name
from fedbeam.engine.graphs.noise import find_noise, seed_random_ops
from fedbeam.engine.graphs.rewrites import (
    avoid_onednn,
    fill_large_constants,
    inline_pure_calls,
    order_reads_first,
)
from fedbeam.engine.graphs.select import SERVE_SLICES, replace_serve_slices
from fedbeam.engine.server_step import Slices
from fedbeam.errors import GraphError, PlanError, StorageError
from fedbeam.privacy.seeds import Seed
from fedbeam.protos.graphs_pb2 import GraphDef, NodeDef
from fedbeam.temporary import private_folder

# A session whose stateful ops are all among these is as good as new once its variables are gone.
_RESETTABLE_OPS = CALL_OPS | {
    *("VarHandleOp", "ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp"),
    *("AssignSubVariableOp", "VarIsInitializedOp", "VariableShape"),
    *("Save", "SaveSlices", "Restore", "RestoreV2", "Assert", "If", "While"),
}
_MOST_BYTES_IN_MEMORY = 32 << 20
# Above this, the seconds that a child takes to import TensorFlow are a small part of a round.
_MOST_BYTES_IN_PROCESS = 1 << 30
_RESET = "fedbeam/reset"
_READ = "fedbeam/read/"
_WRITE = "fedbeam/write/"


class GraphRunner:
    """Opens sessions on a part of a graph, and reuses them where that is safe.

    Args:
        graph: The whole graph.
        roots: The nodes that will be run, fed or fetched.
        onednn: Whether to use oneDNN if the process has it on. Only replays of old rounds do.
        writable: The variables that `GraphSession.write` may assign.
    """

    def __init__(
        self, graph: Graph, roots: Sequence[str], onednn: bool = False, writable: Sequence[str] = ()
    ) -> None:
        nodes = graph.dependencies(roots)
        ops = {node.op for node in graph.with_callees(nodes)}
        if "SaveV2" in ops:
            raise PlanError("it saves with SaveV2, which writes several files in place of one")
        self._selects = SERVE_SLICES in ops
        if self._selects:  # The ops that build slices are named only at run time.
            nodes = list(graph.nodes.values())
        self.noise = find_noise(graph, [node.name for node in nodes])
        self._definition = _prepare(graph, nodes, roots)
        for variable in writable:
            _add_write(self._definition, graph.node(variable))
        self._onednn = onednn
        self._variables = {node.name for node in nodes if node.op == "VarHandleOp"}
        self._reusable = not self._selects and all(
            op in _RESETTABLE_OPS or not compat.op_definition(op).is_stateful for op in ops
        )
        self._pool = SessionPool(self._definition, reset=_RESET, onednn=onednn)

    def variable_tensor(self, variable: str) -> str:
        """Returns the tensor to fetch for a variable's value. Other names come back unchanged."""
        return _READ + node_name(variable) if node_name(variable) in self._variables else variable

    def session(
        self, seed: Seed, file_bytes: int = 0
    ) -> contextlib.AbstractContextManager["GraphSession"]:
        """Lends a session with no state: a new one, or a used one that has been reset.

        Args:
            seed: What its random ops draw from.
            file_bytes: About how large its files will be.
        """
        on_disk = file_bytes > _MOST_BYTES_IN_MEMORY
        if self._reusable and not on_disk:
            return self._pool.session()
        files = DiskFiles() if on_disk else MemoryFiles()
        definition = GraphDef()
        definition.CopyFrom(self._definition)
        if on_disk:
            fill_large_constants(definition)
            inline_pure_calls(definition)
        served_at_ids = replace_serve_slices(definition, files.folder) if self._selects else []
        if self.noise.secret and not self.noise.unseedable:
            seed_random_ops(definition, seed)
        return contextlib.closing(GraphSession(definition, files, served_at_ids, self._onednn))

    def run_once(
        self,
        seed: Seed,
        targets: Sequence[str],
        inputs: dict[str, Buffer],
        outputs: Sequence[str],
        feeds: Mapping[str, Any] | None = None,
        fetches: Sequence[str] = (),
    ) -> tuple[list[bytes | None], list[np.ndarray]]:
        """Runs the targets in one call, and returns the files that they write and the fetches.

        Args:
            seed: What the random ops draw from.
            targets: The ops to run.
            inputs: Each file to read, by the tensor that takes its path. This is emptied before
                the graph runs, so that the files are not in memory twice.
            outputs: For each file to write, the tensor that takes its path.
            feeds: The values of any other tensors.
            fetches: The tensors to return.
        """
        size = max(map(len, inputs.values()))
        with self.session(seed, size) as session:
            files, feeds = session.files, dict(feeds or {})
            for number, tensor in enumerate(list(inputs)):
                feeds[tensor] = files.path(f"input-{number}", inputs.pop(tensor))
            names = [f"output-{number}" for number in range(len(outputs))]
            feeds.update(zip(outputs, map(files.path, names), strict=True))
            values = None
            if size > _MOST_BYTES_IN_PROCESS and compat.uses_onednn():
                call = (list(targets), feeds, fetches)
                values = run_in_child(session.definition, self._onednn, files.folder, *call)
            if values is None:
                values = session.run(targets, feeds, fetches)
            return list(map(files.take, names)), values


class SessionPool:
    """The idle sessions of one graph, for any thread. The op `reset` runs after each use."""

    def __init__(self, definition: GraphDef, reset: str = "", onednn: bool = False) -> None:
        self._definition, self._reset, self._onednn = definition, reset, onednn
        self._idle: list[GraphSession] = []

    @contextlib.contextmanager
    def session(self) -> Iterator["GraphSession"]:
        try:
            session = self._idle.pop()
        except IndexError:
            session = GraphSession(self._definition, onednn=self._onednn)
        try:
            yield session
        finally:
            session.files.clear()
            session.run([self._reset])
            self._idle.append(session)


class GraphSession:
    """A TensorFlow session, with a folder for the files that it reads and writes."""

    def __init__(
        self,
        definition: GraphDef,
        files: "MemoryFiles | None" = None,
        served_at_ids: Sequence[str] = (),
        onednn: bool = False,
    ) -> None:
        self.definition, self.files = definition, files or MemoryFiles()
        self._served_at_ids = served_at_ids
        for name in served_at_ids:
            self.files.path(name)  # So that they are cleared too.
        self._callables: dict[tuple[tuple[str, ...], ...], Callable[..., list[np.ndarray]]] = {}
        graph = _load(definition, onednn)
        with compat.own_threads():
            self._session = tf.compat.v1.Session(graph=graph, config=_config())
        # Also at exit, before TensorFlow's own finalizers would find its modules gone.
        self.close = weakref.finalize(self, _close, self._session, self._callables, self.files)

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
            values = map(_as_tensor, feeds.values())
            if key in self._callables:
                return list(map(_as_tensor, self._callables[key](*values)))
            with compat.own_threads():  # The first run compiles the functions that it calls.
                self._callables[key] = self._compile(*key)
                return list(map(_as_tensor, self._callables[key](*values)))
        except tf.errors.OpError as error:
            is_full = isinstance(error, tf.errors.ResourceExhaustedError)
            if is_full and self.files.folder in error.message:
                raise _cannot_write(self.files.folder, "the disk is full") from None
            raise _failure(type(error).__name__, error.message) from None
        except UnicodeDecodeError as error:  # TensorFlow cannot raise an error that quotes bytes.
            raise _failure("an error", error.object.decode(errors="backslashreplace")) from None

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        """Assigns variables that the session's `GraphRunner` made writable."""
        feeds = {f"{_WRITE}{name}/value": aligned_copy(value) for name, value in values.items()}
        self.run([_WRITE + name for name in values], feeds)

    def _compile(
        self, targets: Sequence[str], feeds: Sequence[str], fetches: Sequence[str]
    ) -> Callable[..., list[np.ndarray]]:
        names = (map(tensor_name, feeds), map(tensor_name, fetches), map(node_name, targets))
        return compat.make_callable(self._session, *map(list, names))

    def build_slices(self) -> Slices:
        """Returns the slices of federated select. Call it once the client init has been saved."""
        slices = {}
        for served_at in self._served_at_ids:
            saved = self.files.take(served_at)
            if saved is not None:
                inputs = checkpoints.decode(saved)
                slices[served_at] = self._slices([inputs[str(i)] for i in range(len(inputs))])
        return slices

    def _slices(self, inputs: list) -> list[bytes]:
        """Returns the slice of each key, given the inputs of a `ServeSlices` node."""
        count = (len(inputs) - 5) // 2
        values, max_key = inputs[:count], inputs[count]
        names = [name.item().decode() for name in inputs[count + 1 :]]
        initialize, *value_names, key_name, file_name, target = names
        feeds = {**dict(zip(value_names, values, strict=True)), file_name: self.files.path("slice")}
        slices = []
        for key in range(max_key + 1):
            self.run([initialize])
            self.run([target], {**feeds, key_name: max_key.dtype.type(key)})
            slices.append(self.files.take("slice") or b"")
        return slices


class MemoryFiles:
    """A small model's files, in TensorFlow's in-memory file system."""

    def __init__(self) -> None:
        self.folder = f"ram://fedbeam-{secrets.token_hex(8)}"
        self._names: set[str] = set()

    def path(self, name: str, content: Buffer | None = None) -> str:
        """Returns the graph's path for the file `name`, and writes any content there."""
        self._names.add(name)
        if content is not None:
            self.delete(name)  # Writing to a file in memory appends.
            self._write(f"{self.folder}/{name}", content)
        return f"{self.folder}/{name}"

    def take(self, name: str) -> bytes | None:
        """Reads and deletes a file, if the graph wrote it."""
        if not tf.io.gfile.exists(path := self.path(name)):
            return None
        content = self._read(path)
        self.delete(name)
        return content

    def delete(self, name: str) -> None:
        with contextlib.suppress(tf.errors.NotFoundError):
            tf.io.gfile.remove(f"{self.folder}/{name}")

    def clear(self) -> None:
        while self._names:
            self.delete(self._names.pop())

    def _write(self, path: str, content: Buffer) -> None:
        with tf.io.gfile.GFile(path, "wb") as file:
            file.write(bytes(content))

    def _read(self, path: str) -> bytes:
        with tf.io.gfile.GFile(path, "rb") as file:
            return file.read()


class DiskFiles(MemoryFiles):
    """A large model's files, in a private temporary folder that `clear` deletes."""

    def __init__(self) -> None:
        super().__init__()
        self._cleanup = contextlib.ExitStack()
        self.folder = self._cleanup.enter_context(private_folder())

    def clear(self) -> None:
        self._cleanup.close()

    def _write(self, path: str, content: Buffer) -> None:
        try:
            pathlib.Path(path).write_bytes(content)
        except OSError as error:
            raise _cannot_write(self.folder, str(error.strerror).lower()) from None

    def _read(self, path: str) -> bytes:
        _return_freed_memory()
        return pathlib.Path(path).read_bytes()


def _cannot_write(folder: str, cause: str) -> StorageError:
    return StorageError(
        f"Cannot write to {folder}: {cause}. Set TMPDIR to a folder with room for three times "
        "the model."
    )


def _return_freed_memory() -> None:
    """Hands the graph's freed tensors back to the system. glibc keeps those under 32 MB."""
    with contextlib.suppress(AttributeError):  # Other C libraries have no such call.
        ctypes.CDLL(None).malloc_trim(0)


def _load(definition: GraphDef, onednn: bool) -> tf.Graph:
    serialized = definition.SerializeToString()
    if compat.uses_onednn() and not onednn:
        parsed = tf.compat.v1.GraphDef.FromString(serialized)
        avoid_onednn(parsed)
        serialized = parsed.SerializeToString()
    try:
        return compat.load_graph(serialized)
    except tf.errors.OpError as error:
        cause = str(error).strip().splitlines()[0]
        raise PlanError(
            f"TensorFlow {tf.__version__} cannot load the plan's graph: {cause}. "
            "Build the plan again, or use the TensorFlow that it was built for."
        ) from None


def _close(session: Any, callables: dict, files: MemoryFiles) -> None:
    files.clear()
    callables.clear()
    session.close()


def _prepare(graph: Graph, nodes: list[NodeDef], roots: Sequence[str]) -> GraphDef:
    """Returns a graph of these nodes, free of races, with ops that read and drop its variables."""
    definition = graph.without_nodes()
    definition.node.extend(nodes)
    for node in definition.node:
        if "_class" in node.attr:  # It may name a node that was left out.
            del node.attr["_class"]
    order_reads_first(Graph(definition), roots)
    replace_appending_ops(definition)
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


def _add_write(definition: GraphDef, variable: NodeDef) -> None:
    name, attr = _WRITE + variable.name, {"dtype": variable.attr["dtype"]}
    definition.node.add(name=f"{name}/value", op="Placeholder", attr=attr)
    inputs = [variable.name, f"{name}/value"]
    definition.node.add(name=name, op="AssignVariableOp", input=inputs, attr=attr)


def _config() -> Any:
    # All on the calling thread. Then no result depends on the number of cores, and subnormal
    # numbers, which TensorFlow's own threads flush to zero, add as they do on the fast path.
    config = tf.compat.v1.ConfigProto(
        # Without a pool of its own, the first session would size the whole process's.
        session_inter_op_thread_pool=[{"num_threads": 1, "global_name": "fedbeam"}],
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
