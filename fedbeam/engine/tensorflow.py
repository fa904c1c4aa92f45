"""TensorFlow, imported quietly and set up to repeat its results. Import it from here only."""

import contextlib
import gc
import logging
import os
from collections.abc import Iterator

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# oneDNN picks its order of operations by processor, which would tie a replay to one machine.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
# Otherwise the first session's thread count would hold for every other one in the process.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "true")


@contextlib.contextmanager
def muted_stderr() -> Iterator[None]:
    """Drops what native code writes to standard error, some of which no log level stops."""
    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """The garbage collector takes a quarter of the time of a large import, and frees nothing."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # This makes the new objects old, where each younger generation would scan them once.
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()


with muted_stderr(), paused_collector():
    import tensorflow as tf

tf.get_logger().setLevel(logging.ERROR)

__all__ = ["muted_stderr", "paused_collector", "tf"]
