"""TensorFlow, imported quietly and set up to repeat its results. Import it from here only."""

import contextlib
import ctypes
import logging
import os
import pathlib

from fedbeam.compat.imports import HIDDEN_FROM_TENSORFLOW, hiding, muted_stderr, paused_collector

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# oneDNN picks its order of operations by processor, which would tie a replay to one machine.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
# Otherwise the first session's thread count would hold for every other one in the process.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "true")


with muted_stderr(), paused_collector(), hiding(HIDDEN_FROM_TENSORFLOW):
    import tensorflow as tf

tf.get_logger().setLevel(logging.ERROR)


def _give_each_session_its_own_threads() -> None:
    """Does what the variable above does, in a process where TensorFlow has already read it."""
    switch = "_ZN10tensorflow11LocalDevice22use_global_threadpool_E"
    for library in pathlib.Path(tf.sysconfig.get_lib()).glob("libtensorflow_*.so.2"):
        with contextlib.suppress(ValueError):  # Which of them has it varies.
            ctypes.c_bool.in_dll(ctypes.CDLL(str(library)), switch).value = False


def uses_onednn() -> bool:
    """It may, if the process imported TensorFlow before we did. No session can then opt out."""
    from tensorflow.python.util import _pywrap_util_port

    return _pywrap_util_port.IsMklEnabled()


_give_each_session_its_own_threads()

__all__ = ["tf", "uses_onednn"]
