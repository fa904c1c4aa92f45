"""Keeps BLAS to one thread while a runner's own threads or processes already fill the cores.

Its idle threads spin, which made Krum four times as slow.
"""

import contextlib
import threading
from collections.abc import Iterator

import threadpoolctl

_lock = threading.Lock()
_limits: list[threadpoolctl.threadpool_limits] = []


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Sets the limit, which holds for the whole process, until the last such block has ended."""
    with _lock:
        _limits.append(threadpoolctl.threadpool_limits(1, "blas"))
    try:
        yield
    finally:
        with _lock:
            _limits.pop().restore_original_limits()
