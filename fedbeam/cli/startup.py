"""Sets up the process for one command. A library call must do none of this."""

import argparse
import atexit
import contextlib
import gc
import importlib.machinery
import logging
import os
import resource
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from fedbeam.cli import user_warnings

# Beam imports these where they are installed, for its cloud connectors.
_UNUSED_BY_DIRECT_JOBS = ("apitools", "azure", "boto3", "google.api_core")
_NAMING_USER_CODE = ("source", "train", "function", "evaluate")
_OPEN_FILES = 65_536


def silence_logs() -> None:
    """Drops the libraries' logs, and the warnings that are for their own developers."""
    user_warnings.show_only_users_warnings()
    logging.getLogger().addHandler(logging.NullHandler())
    # Beam logs a traceback for each error that it also raises.
    logging.getLogger("apache_beam").setLevel(logging.CRITICAL)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def prepare_process(arguments: argparse.Namespace) -> None:
    """Raises the limit on open files, and makes the large imports quiet and quick.

    It imports none of those libraries itself, so a command pays only for the ones that it uses.
    """
    _allow_many_files()
    atexit.register(gc.freeze)  # Collecting TensorFlow's objects would delay the exit by a second.
    # Our sessions do not use oneDNN. Where it is off, they need not rewrite graphs to avoid it.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    runs_user_code = any(getattr(arguments, name, None) for name in _NAMING_USER_CODE)
    flags = getattr(arguments, "beam_options", ())
    is_direct = all(flag.startswith("--direct_") for flag in flags)
    wrappers = {
        "apache_beam": _importing_quickly(_UNUSED_BY_DIRECT_JOBS if is_direct else ()),
        "tensorflow": _importing_tensorflow(() if runs_user_code else ("jax",)),
        "tensorflow_federated": _importing_tff(),
    }
    sys.meta_path.insert(0, _WrappingFinder(wrappers))


@contextlib.contextmanager
def _muted_stderr() -> Iterator[None]:
    """Drops what native code writes to standard error, some of which no log level stops."""
    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


class _WrappingFinder:
    """An import hook that runs the code of some packages within a decorator of ours."""

    def __init__(self, wrappers: Mapping[str, Callable[[Any], Any]]) -> None:
        self._wrappers = wrappers

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._wrappers:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.loader:
            spec.loader.exec_module = self._wrappers[name](spec.loader.exec_module)
        return spec


@contextlib.contextmanager
def _importing_quickly(unused: Iterable[str] = ()) -> Iterator[None]:
    """Pauses the garbage collector, and makes the `unused` modules seem not to be installed.

    Beam and TensorFlow take 2.4 s of CPU to import, 1.7 s with the first, and 1.3 s with both.
    """
    hidden = [name for name in unused if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # The new objects live until the exit, so no collection need scan them.
        if collecting:
            gc.enable()
        for name in hidden:
            del sys.modules[name]


@contextlib.contextmanager
def _importing_tensorflow(unused: Iterable[str]) -> Iterator[None]:
    with _muted_stderr(), _importing_quickly(unused):
        yield
    # It has a handler of its own, and TFF's secure aggregator sets off dozens of its errors.
    logging.getLogger("tensorflow").addFilter(user_warnings.filter_tensorflow_log)


@contextlib.contextmanager
def _importing_tff() -> Iterator[None]:
    with _muted_stderr(), _importing_quickly():
        yield
    atexit.register(_end_tff_runtime)
    converter = sys.modules["tensorflow"].compat.v1.lite.TFLiteConverter
    converter.convert = _muted_stderr()(converter.convert)


def _end_tff_runtime() -> None:
    """Stops TFF's worker. During shutdown, its finalizer would only print an error."""
    sys.modules["tensorflow_federated"].test.set_no_default_context()
    gc.unfreeze()
    gc.collect()


def _allow_many_files() -> None:
    """Raises the limit, often 1,024, as each connection and each waiting upload is an open file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
