"""TensorFlow, imported quietly and set up to repeat its results. Import it from here only."""

import logging
import os

from fedbeam.engine.imports import HIDDEN_FROM_TENSORFLOW, hiding, muted_stderr, paused_collector

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# oneDNN picks its order of operations by processor, which would tie a replay to one machine.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
# Otherwise the first session's thread count would hold for every other one in the process.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "true")


with muted_stderr(), paused_collector(), hiding(HIDDEN_FROM_TENSORFLOW):
    import tensorflow as tf

tf.get_logger().setLevel(logging.ERROR)

__all__ = ["tf"]
