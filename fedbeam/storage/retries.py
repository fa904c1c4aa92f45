"""Asks storage again after a failure, then reports it as fedbeam's own error."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast
from urllib.parse import quote

from fedbeam.errors import FedbeamError, MissingFileError, StorageError
from fedbeam.storage.credentials import secrets_in

FINAL = (FedbeamError, FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)

_LONGEST_WAIT = 8

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Result = TypeVar("_Result")


def retried(method: _Method) -> _Method:
    """For a folder's methods that take a path first, and that are safe to repeat."""

    @functools.wraps(method)
    def call(folder: Any, path: str = "", *args: Any, **kwargs: Any) -> Any:
        try:
            try:
                return method(folder, path, *args, **kwargs)
            except Exception as error:
                if not folder.may_pass(error):
                    raise
                # Set up only now: it costs more than reading a small upload does.
                import tenacity

                return tenacity.Retrying(**_policy(folder))(method, folder, path, *args, **kwargs)
        except FedbeamError:
            raise
        except Exception as error:  # Each backend has error types of its own.
            raise _explain(folder, path, error) from None

    return cast(_Method, call)


async def retried_async(folder: Any, path: str, ask: Callable[[], Awaitable[_Result]]) -> _Result:
    try:
        try:
            return await ask()
        except Exception as error:
            if not folder.may_pass(error):
                raise
            import tenacity

            return await tenacity.AsyncRetrying(**_policy(folder))(ask)
    except Exception as error:
        raise _explain(folder, path, error) from None


def _policy(folder: Any) -> dict[str, Any]:
    import tenacity

    return {
        "retry": tenacity.retry_if_exception(
            lambda error: isinstance(error, Exception) and folder.may_pass(error)
        ),
        "stop": tenacity.stop_after_attempt(folder.attempts - 1),
        "wait": tenacity.wait_random_exponential(multiplier=0.2, max=_LONGEST_WAIT),
        "reraise": True,
    }


def _explain(folder: Any, path: str, error: Exception) -> FedbeamError:
    """The library's own error is not chained to it, as that may quote a secret."""
    if isinstance(error, FileNotFoundError):
        return MissingFileError(f"{folder.locate(path)} does not exist.")
    cause = str(getattr(error, "strerror", None) or error)
    for secret in secrets_in(folder.options):
        cause = cause.replace(secret, "***").replace(quote(secret), "***")
    cause = " ".join(cause.split()).removesuffix(".") or type(error).__name__
    return StorageError(f"Storage failed on {folder.locate(path)}: {cause}. {folder.remedy(error)}")
