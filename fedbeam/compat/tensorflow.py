"""The parts of TensorFlow that have no public name."""

import contextlib
import ctypes
import dataclasses
import functools
import pathlib

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class OpDefinition:
    known: bool = False
    stateful: bool = False
    attributes: frozenset[str] = frozenset()


@functools.lru_cache(maxsize=4096)
def op_definition(op: str) -> OpDefinition:
    """Returns what the installed TensorFlow knows about an op."""
    from tensorflow.python.framework import op_def_registry

    found = op_def_registry.get(op)
    if found is None:
        return OpDefinition()
    return OpDefinition(True, found.is_stateful, frozenset(attr.name for attr in found.attr))


def uses_onednn() -> bool:
    """Returns whether oneDNN is on. TensorFlow decides that once, when it is imported."""
    from tensorflow.python.util import _pywrap_util_port

    return _pywrap_util_port.IsMklEnabled()


@functools.cache
def arithmetic_settings() -> dict[str, str]:
    """Returns what the bits of our sessions' results depend on, for a commit to record."""
    return {"tensorflow": tf.__version__, "TF_ENABLE_ONEDNN_OPTS": str(int(uses_onednn()))}


def _give_each_session_its_own_threads() -> None:
    switch = "_ZN10tensorflow11LocalDevice22use_global_threadpool_E"
    for library in pathlib.Path(tf.sysconfig.get_lib()).glob("libtensorflow_*.so.2"):
        with contextlib.suppress(ValueError):  # Which of them has it varies.
            ctypes.c_bool.in_dll(ctypes.CDLL(str(library)), switch).value = False


_give_each_session_its_own_threads()
