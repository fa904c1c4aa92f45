"""The parts of TensorFlow that have no public name."""

import contextlib
import ctypes
import functools
import pathlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

# `LocalDevice::use_global_threadpool_`. While it is on, all sessions share the first one's threads.
_SHARED_THREADS = "_ZN10tensorflow11LocalDevice22use_global_threadpool_E"
_lock = threading.Lock()
_switches_before: list[list[bool]] = []
"""The values that each open `own_threads` block found. The first are the caller's."""


@functools.cache
def arithmetic_settings(onednn: bool = False) -> dict[str, str]:
    """Returns what the bits of our sessions' results depend on, for a commit to record.

    Args:
        onednn: Whether the sessions were asked to use oneDNN, which only the process can turn on.
    """
    settings = {
        "tensorflow": tf.__version__,
        "TF_ENABLE_ONEDNN_OPTS": str(int(onednn and uses_onednn())),
        # Within a call, TensorFlow's optimizer cannot simplify the ops that we hide from oneDNN.
        "oneDNN": "on" if uses_onednn() else "off",
    }
    if not _shared_threads_switches():
        settings["intra_op_threads"] = str(tf.config.threading.get_intra_op_parallelism_threads())
    return settings


def uses_onednn() -> bool:
    """Returns whether oneDNN is on. TensorFlow decides that once, when it is imported."""
    from tensorflow.python.util import _pywrap_util_port

    return _pywrap_util_port.IsMklEnabled()


@functools.lru_cache(maxsize=4096)
def onednn_dtypes(op: str) -> frozenset[int]:
    """Returns the values of an op's attribute `T` for which oneDNN would replace its kernel."""
    from tensorflow.python.framework import kernels

    return frozenset(
        dtype
        for prefix in ("_Mkl", "_MklNative")
        for kernel in kernels.get_registered_kernels_for_op(prefix + op.lstrip("_")).kernel
        if kernel.label != "MklLayoutDependentOp"  # TensorFlow no longer picks these.
        for constraint in kernel.constraint
        if constraint.name == "T"
        for dtype in constraint.allowed_values.list.type
    )


@functools.lru_cache(maxsize=4096)
def op_definition(op: str) -> Any:
    """Returns the `OpDef` of an op, which is empty if this TensorFlow does not know it."""
    from tensorflow.core.framework.op_def_pb2 import OpDef
    from tensorflow.python.framework import op_def_registry

    return op_def_registry.get(op) or OpDef()


def define_op(op: str, definition: str) -> None:
    """Registers a custom op from its `OpDef` as text, unless TensorFlow knows it already."""
    from tensorflow.lite.python.convert import register_custom_opdefs
    from tensorflow.python.framework import op_def_registry

    if op_def_registry.get(op) is None:
        register_custom_opdefs([definition])


@contextlib.contextmanager
def own_threads() -> Iterator[None]:
    """Within this block, new devices neither use nor size the process's pool of intra-op threads.

    TensorFlow makes devices for a session, and whenever it compiles a graph or a function.
    """
    switches = _shared_threads_switches()
    with _lock:
        _switches_before.append([switch.value for switch in switches])
        for switch in switches:
            switch.value = False
    try:
        yield
    finally:
        with _lock:
            for switch, value in zip(switches, _switches_before.pop(), strict=True):
                switch.value = value


@functools.cache
def _shared_threads_switches() -> list[ctypes.c_bool]:
    switches = []
    for library in pathlib.Path(tf.sysconfig.get_lib()).glob("libtensorflow_*.2*"):
        with contextlib.suppress(ValueError, OSError):  # Which of them has it varies.
            switches.append(ctypes.c_bool.in_dll(ctypes.CDLL(str(library)), _SHARED_THREADS))
    return switches


def load_graph(definition: bytes) -> tf.Graph:
    """Returns a serialized `GraphDef` as a graph on which only `make_callable` works.

    Unlike `import_graph_def`, it makes no Python object for each op, which takes most of the time.
    """
    from tensorflow.python.client import pywrap_tf_session as c_api
    from tensorflow.python.framework import c_api_util

    graph, options = tf.Graph(), c_api_util.ScopedTFImportGraphDefOptions()
    with graph._c_graph.get() as own, c_api_util.tf_buffer(definition) as buffer:
        results = c_api.TF_GraphImportGraphDefWithResults(own, buffer, options.options)
    c_api.TF_DeleteImportGraphDefResults(results)
    return graph


def make_callable(
    session: tf.compat.v1.Session,
    feeds: Sequence[str],
    fetches: Sequence[str],
    targets: Sequence[str],
) -> Callable[..., list[Any]]:
    """Returns a function from the feeds to the fetches, which runs on the calling thread.

    Unlike `Session.run`, it does no work in Python for each tensor that is fed.
    """
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    options = CallableOptions(feed=feeds, fetch=fetches, target=targets)
    options.run_options.inter_op_thread_pool = -1
    return session._make_callable_from_options(options)


def serialize_dataset_options(options: tf.data.Options) -> bytes:
    """Returns the options as the op `OptionsDataset` takes them."""
    return options._to_proto().SerializeToString()


def convert_to_tflite(converter: Any, targets: Sequence[str]) -> bytes:
    """Returns a TFLite model that keeps a client graph's targets, assertions and TensorFlow ops.

    Raises:
        ValueError: The converter refuses the graph.
    """
    from tensorflow.lite.python.convert_phase import ConverterError

    converter._control_output_arrays = list(targets)
    converter._experimental_allow_all_select_tf_ops = True
    converter._experimental_lower_tensor_list_ops = False
    converter._experimental_preserve_assert_op = True
    converter._experimental_unfold_large_splat_constant = True
    try:
        return converter.convert()
    except ConverterError as error:
        raise ValueError(str(error)) from None
