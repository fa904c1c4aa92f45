"""TensorFlow Federated, or an error that says how to install it."""

import contextlib
import gc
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
def temporary_runtime() -> Iterator[None]:
    """Lets the block call computations, then ends the worker process that TFF starts for them."""
    stack = tff.framework.get_context_stack()
    try:
        with stack.install(tff.backends.native.create_sync_local_cpp_execution_context()):
            yield
    finally:
        gc.collect()  # TFF stops its worker in a finalizer, and offers no other way.


__all__ = ["WITHOUT_GRAPPLER", "MissingTffError", "computation_pb2", "temporary_runtime", "tff"]
