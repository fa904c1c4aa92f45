"""Loads and runs the user's Python code."""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from fedbeam.compiler.federated import temporary_runtime
from fedbeam.errors import FedbeamError, PlanError, UsageError

_LIBRARIES = (
    "<",
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    str(Path(__file__).parent),
)


def summary(error: BaseException) -> str:
    """The error on one line of bounded length."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 600).rstrip(".:")


@contextlib.contextmanager
def user_code(what: str) -> Iterator[None]:
    """Reports a failure by the user's own last line, and leaves no TFF worker running."""
    failure = None
    with temporary_runtime():
        try:
            yield
        except FedbeamError:
            raise
        except (Exception, SystemExit) as error:  # A script's exit would pass for success.
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
            place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
            failure = f"{what} failed{place}: {summary(error)}. Mend that code."
    if failure:
        raise PlanError(failure)


def load(reference: str) -> Any:
    """The object named by `package.module:NAME` or `path/file.py:NAME`."""
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise UsageError(f"{reference!r} names no object. Write MODULE:NAME or file.py:NAME.")
    module = _import(location)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [key for key in vars(module) if not key.startswith("_")]
        raise UsageError(
            f"{location} has no {name}. Name one of: {', '.join(public) or '(it defines nothing)'}."
        ) from None


def _import(location: str) -> ModuleType:
    # As with `python -m`, modules in the working folder can be named and imported.
    _search_first(Path.cwd())
    if location.lower().endswith(".py") or "/" in location:
        return _import_file(Path(location).expanduser().resolve())
    with user_code(f"Importing {location}"):
        try:
            return importlib.import_module(location)
        except ModuleNotFoundError as error:
            if not f"{location}.".startswith(f"{error.name}."):
                raise
            raise UsageError(
                f"There is no module {location}. Run this in its folder, or write file.py:NAME."
            ) from None


@functools.cache
def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Check the part before the colon.")
    _search_first(path.parent)
    # The file's own name could be taken, or be no valid module name.
    name = f"fedbeam_source_{len(sys.modules)}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
    spec.has_location = True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with user_code(f"Importing {path.name}"):
        loader.exec_module(module)
    return module


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
