"""Ways to import a large library quietly and quickly."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterable, Iterator

HIDDEN_FROM_TENSORFLOW: list[str] = []
"""Optional libraries that it need not load. Only whoever owns the process may add any."""


@contextlib.contextmanager
def hiding(modules: Iterable[str]) -> Iterator[None]:
    """Meanwhile, those that are not yet imported seem not to be installed."""
    hidden = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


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
