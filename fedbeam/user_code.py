"""Runs and pickles the user's own Python code, and reports its failures in one line."""

import contextlib
import functools
import inspect
import io
import marshal
import sysconfig
import textwrap
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fedbeam.errors import FedbeamError, UsageError

_INSTALLED = map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
_LIBRARIES = ("<", *_INSTALLED, f"{Path(__file__).parent}/")
_CACHED: Any = type(functools.cache(print))

ONE_AT_A_TIME = threading.Lock()
"""Held while a job's worker calls a user's function, which may keep its model in a global."""


def is_own_file(filename: str) -> bool:
    """Whether code from this file is the user's: no library's, and none that AutoGraph wrote."""
    return not filename.startswith(_LIBRARIES) and "__autograph_generated" not in filename


def summarize_error(error: BaseException) -> str:
    """Returns the error on one line of bounded length."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 600).rstrip(".:")


def explain_error(error: BaseException, remedy: str) -> str:
    """Returns the error's summary and the remedy. One obscure TensorFlow error is reworded."""
    if "capture an EagerTensor" in str(error):
        return (
            "TensorFlow cannot put into a graph a lookup table, variable or Keras layer that was "
            "made outside it. Make it inside the function that uses it."
        )
    return f"{summarize_error(error)}. {remedy}"


@contextlib.contextmanager
def running_user_code(what: str, raises: type[FedbeamError] = FedbeamError) -> Iterator[None]:
    """Reports a failure in the block as one of `what`, at the last line that is the user's own."""
    try:
        yield
    except FedbeamError:
        raise
    except (Exception, SystemExit) as error:  # A script's exit would pass for success.
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise raises(f"{what} failed{place}: {explain_error(error, 'Mend that code.')}") from None


def pickle_function(function: Callable, with_its_module: bool = False) -> bytes:
    """Returns a function, even a lambda or a notebook's, as another process can load it.

    With `with_its_module`, the parts of the user's file that the function uses are included, for a
    machine that does not have that file.
    """
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            # cloudpickle would drop the file's name, and with it the lines of a traceback.
            if isinstance(value, types.CodeType):
                return marshal.loads, (marshal.dumps(value),)
            # It would also send a script's cached function as a name, which leads nowhere.
            by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
            if isinstance(value, _CACHED) and (
                value.__module__ in by_value or "<locals>" in value.__qualname__
            ):
                return _cache, (value.__wrapped__, value.cache_parameters())
            return super().reducer_override(value)

    module = inspect.getmodule(getattr(function, "func", function))
    is_own = not getattr(module, "__file__", "<").startswith(_LIBRARIES)
    with contextlib.ExitStack() as stack:
        if (
            with_its_module
            and module
            and is_own
            and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        ):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            Pickler(pickled := io.BytesIO()).dump(function)
            return pickled.getvalue()
        except Exception as error:  # Any object's own code may refuse.
            raise UsageError(
                f"The function cannot be sent to other processes: {summarize_error(error)}. Make "
                "that object inside the function, or define the function in a file of its own."
            ) from None


def _cache(function: Callable, parameters: dict[str, Any]) -> Callable:
    return functools.lru_cache(**parameters)(function)
