"""Shows the warnings that concern the user's own code, and none of the libraries' others."""

import functools
import logging
import re
import sys
import traceback
import warnings

from fedbeam.cli.printing import note
from fedbeam.user_code import is_own_file

_FOR_DEVELOPERS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning, ResourceWarning)
_ABOUT_TENSORFLOW_ITSELF = re.compile(r"deprecated|AutoGraph could not transform <(?!function)")


def show_only_users_warnings() -> None:
    """Takes over Python's warnings, unless the interpreter was given -W."""
    if not sys.warnoptions:
        warnings.filterwarnings("default", category=DeprecationWarning)
        warnings.showwarning = _show_warning


def filter_tensorflow_log(record: logging.LogRecord) -> bool:
    """Drops a record of TensorFlow's log, after showing it if it warns of the user's code."""
    caller = _users_call() if record.levelno == logging.WARNING else None
    if caller and not _ABOUT_TENSORFLOW_ITSELF.search(text := record.getMessage()):
        _show_once(caller, text.partition("\n")[0])
    return False


def _show_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: object = None,
    line: object = None,
) -> None:
    if is_own_file(filename):
        _show_once(f"{filename}, line {lineno}", str(message))
    elif not issubclass(category, _FOR_DEVELOPERS) and (caller := _users_call()):
        _show_once(caller, str(message))


def _users_call() -> str | None:
    """Returns the user's line that is running, unless all that it does is to import a library."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "__main__":  # The command's own script.
            break
        if is_own_file(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}, line {line}"
        if frame.f_code.co_name == "<module>":
            break
    return None


@functools.lru_cache(maxsize=1024)
def _show_once(place: str, text: str) -> None:
    note(f"Warning from {place}: {text}")
