"""TensorFlow Federated, or an error that says how to install it."""

import contextlib
import gc
import signal
import threading
from collections.abc import Iterator

import tensorflow as tf

from fedbeam.errors import MissingTffError

try:
    import tensorflow_federated as tff
    from tensorflow_federated.proto.v0 import computation_pb2
except ImportError as error:
    raise MissingTffError(
        f"Compiling needs TensorFlow Federated (TFF), which is not installed ({error}). "
        "On Linux x86-64 with Python 3.11, run `pip install --no-deps -r requirements.txt` with "
        "fedbeam's requirements.txt: pip cannot resolve tensorflow-federated by itself. "
        "Running a compiled plan needs no TFF."
    ) from None

# Grappler would lower conditionals to Switch and Merge, which TFLite's converter refuses.
# Nothing is lost, as a session optimizes its graph before the first run.
WITHOUT_GRAPPLER = tf.compat.v1.ConfigProto(
    graph_options={"rewrite_options": {"disable_meta_optimizer": True}}
)


@contextlib.contextmanager
def _children_heed_sigint() -> Iterator[None]:
    """TFF stops its worker by SIGINT, and waits for ever if the worker inherited ignoring it.

    A shell's background job ignores SIGINT. A handler that does nothing is not inherited.
    """
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as restore:
        if is_main and signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
            signal.signal(signal.SIGINT, lambda *_: None)
            restore.callback(signal.signal, signal.SIGINT, signal.SIG_IGN)
        yield


@contextlib.contextmanager
def temporary_runtime() -> Iterator[None]:
    """Lets the block call computations, then ends the worker process that TFF starts for them."""
    stack = tff.framework.get_context_stack()
    try:
        with (
            _children_heed_sigint(),
            stack.install(tff.backends.native.create_sync_local_cpp_execution_context()),
        ):
            yield
    finally:
        gc.collect()  # TFF stops its worker in a finalizer, and offers no other way.


__all__ = ["WITHOUT_GRAPPLER", "computation_pb2", "temporary_runtime", "tff"]
