"""Asks storage again after a failure, then reports it as fedbeam's own error."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fedbeam.errors import FedbeamError, MissingFileError, StorageError

_ATTEMPTS = 4
_FINAL = (FedbeamError, FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)

_Method = TypeVar("_Method", bound=Callable[..., Any])


def retried(method: _Method) -> _Method:
    """For a folder's methods that take a path first, and that are safe to repeat."""

    @functools.wraps(method)
    def call(folder: Any, path: str = "", *args: Any, **kwargs: Any) -> Any:
        try:
            try:
                return method(folder, path, *args, **kwargs)
            except _FINAL:
                raise
            except Exception:
                # Set up only now: it costs more than reading a small upload does.
                return _retrying()(method, folder, path, *args, **kwargs)
        except FedbeamError:
            raise
        except FileNotFoundError:
            raise MissingFileError(f"{folder.locate(path)} does not exist.") from None
        except Exception as error:  # Each backend has error types of its own.
            cause = " ".join(str(getattr(error, "strerror", None) or error).split())
            raise StorageError(
                f"Storage failed on {folder.locate(path)}: {cause or type(error).__name__}. "
                "Check the path, the permissions and the connection, then run the command again."
            ) from error

    return cast(_Method, call)


def _retrying() -> Callable[..., Any]:
    import tenacity

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Exception)
        & tenacity.retry_if_not_exception_type(_FINAL),
        stop=tenacity.stop_after_attempt(_ATTEMPTS - 1),
        wait=tenacity.wait_random_exponential(multiplier=0.2),
        reraise=True,
    )
