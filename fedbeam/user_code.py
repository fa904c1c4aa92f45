"""Turns failures in other people's Python code into errors of one line."""

import contextlib
import sysconfig
import textwrap
import traceback
from collections.abc import Iterator
from pathlib import Path

from fedbeam.errors import FedbeamError

_LIBRARIES = ("<", *map(sysconfig.get_path, ("stdlib", "purelib")), f"{Path(__file__).parent}/")


def summarize_error(error: BaseException) -> str:
    """Returns the error on one line of bounded length."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 600).rstrip(".:")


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
        raise raises(f"{what} failed{place}: {summarize_error(error)}. Mend that code.") from None
