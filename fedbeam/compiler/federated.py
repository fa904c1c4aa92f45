"""TensorFlow Federated, imported quietly. Import it from here only."""

import atexit
import contextlib
import gc
from collections.abc import Iterator

from fedbeam.compat.imports import muted_stderr, paused_collector
from fedbeam.compat.tensorflow import tf
from fedbeam.errors import MissingTffError

try:
    with muted_stderr(), paused_collector():
        import tensorflow_federated as tff
        from tensorflow_federated.proto.v0 import computation_pb2
except ImportError as error:
    raise MissingTffError(
        f"Compiling needs TensorFlow Federated (TFF), which is not installed ({error}). "
        "On Linux x86-64 with Python 3.11, run `pip install --no-deps -r requirements.txt` with "
        "fedbeam's requirements.txt: pip cannot resolve tensorflow-federated by itself. "
        "Running a compiled plan needs no TFF."
    ) from None

# TFF's secure aggregator sets off this report of TensorFlow's dozens of times.
tf.get_logger().addFilter(lambda record: "Object was never used" not in record.getMessage())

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


@atexit.register
def _end_default_runtime() -> None:
    """Left to the interpreter's shutdown, that finalizer prints an error and stops nothing."""
    tff.test.set_no_default_context()
    gc.collect()


__all__ = ["WITHOUT_GRAPPLER", "MissingTffError", "computation_pb2", "temporary_runtime", "tff"]
