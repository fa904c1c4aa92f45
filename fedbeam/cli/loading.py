"""Loads the Python objects that a command line names. This changes `sys.path`."""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from fedbeam.errors import UsageError
from fedbeam.user_code import running_user_code


def load(reference: str) -> Any:
    """Returns the object named by `package.module:NAME` or `path/file.py:NAME`.

    Raises:
        UsageError: There is no such module, file or name.
        FedbeamError: The module failed as it was imported.
    """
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
    with running_user_code(f"Importing {location}"):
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
    with running_user_code(f"Importing {path.name}"):
        loader.exec_module(module)
    return module


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
