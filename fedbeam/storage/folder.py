"""A folder in any storage that fsspec opens."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import operator
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar, cast
from urllib.parse import quote

import fsspec

from fedbeam.compression import NO_LIMIT, Buffer
from fedbeam.errors import FedbeamError, MissingFileError, StorageError, UnreadableError
from fedbeam.storage.readahead import read_ahead

Listing = dict[str, int | None]
"""Paths below a folder, with their sizes where listing them gives those at no cost."""

Content = bytes | memoryview | UnreadableError | None
"""A file's bytes, the reason why it can never be read, or `None` if it is over the limit."""

Kept = dict[str, str | None]
"""Places that still hold deleted data, each with the time when that ends, if there is one."""

_MAX_REQUESTS = 64
_DELETES_AT_A_TIME = 10_000
_VERSION_FIELDS = ("size", "version", "ETag", "mtime", "created")
_LONGEST_PAUSE = 8
_LASTING_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)
_SECRET_KEY = re.compile("key|secret|token|pass|authorization", re.IGNORECASE)
# What gcsfs takes as a `token` to name a way of finding credentials.
_SIGN_IN_METHODS = ("anon", "browser", "cache", "cloud", "google_default")

# The module's own generator would move the caller's seeded stream on.
_jitter = random.SystemRandom()

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_on_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int = _MAX_REQUESTS
) -> list[_Result]:
    """Returns the results in order. An error is raised once the calls under way have ended.

    Unlike an executor's threads, these do not hold up the exit of an interrupted process.
    """
    waiting = collections.deque(enumerate(items))
    results: list[Any] = [None] * len(waiting)
    errors: dict[int, BaseException] = {}

    def work() -> None:
        while not errors:
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[position] = function(item)
            except BaseException as error:
                errors[position] = error
                if isinstance(error, KeyboardInterrupt):
                    raise

    count = min(threads, len(waiting)) - 1
    others = [threading.Thread(target=work, daemon=True) for _ in range(count)]
    for thread in others:
        thread.start()
    try:
        work()
        for thread in others:
            thread.join()
    finally:
        waiting.clear()
    if errors:
        raise errors[min(errors)]
    return results


def retried(method: _Method) -> _Method:
    """Retries a folder's method, which must take a path first and be safe to repeat."""

    @functools.wraps(method)
    def call(folder: "Folder", path: str = "", *args: Any, **kwargs: Any) -> Any:
        attempt = 0
        while True:
            try:
                return method(folder, path, *args, **kwargs)
            except Exception as error:  # Each backend has error types of its own.
                attempt += 1
                time.sleep(folder.pause_after(error, path, attempt))

    return cast(_Method, call)


@dataclasses.dataclass(frozen=True)
class Folder:
    """A picklable description, made by `open_folder`. Paths are relative to it, joined by `/`.

    No reader ever sees a half-written file. Where a backend needs a temporary one for that, it lies
    in `temp_dir`, or else beside the file. Failures are retried, then raise `StorageError`.
    """

    url: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    is_local: ClassVar[bool] = False
    attempts: ClassVar[int] = 4
    least_read: ClassVar[int] = 256 << 10
    """The fewest bytes that are worth a request."""

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, path: str) -> Self:
        return dataclasses.replace(self, url=self.locate(path))

    def locate(self, path: str) -> str:
        return f"{self.url.removesuffix('/')}/{path}" if path else self.url

    def relative_path(self, other: "Folder") -> str | None:
        """The path of `other` within this folder, if it lies there."""
        inside = f"{other.url}/".startswith(f"{self.url}/")
        return other.url[len(self.url) + 1 :] if inside else None

    def avoiding(self, folder: "Folder", paths: Iterable[str]) -> "Folder":
        """Returns this folder, with listings that follow no link to these paths of another."""
        return self

    def link_targets(self, paths: Iterable[str]) -> set[str]:
        """Returns the folders in which these files really lie, where the storage has links."""
        return set()

    @property
    def secrets(self) -> set[str]:
        """The values of those storage options that look like credentials."""
        return set(_secrets_in(self.options))

    def pause_after(self, error: Exception, path: str, attempt: int) -> float:
        """Returns the seconds to wait before asking for `path` again, or raises `StorageError`.

        The library's own error is not chained to ours, as it may quote a secret.
        """
        if isinstance(error, FedbeamError):
            raise error
        if attempt < self.attempts and self.is_transient(error):
            return 0 if attempt == 1 else _jitter.uniform(0, min(0.05 * 2**attempt, _LONGEST_PAUSE))
        if isinstance(error, FileNotFoundError):
            raise MissingFileError(f"{self.locate(path)} does not exist.") from None
        cause = str(getattr(error, "strerror", None) or error)
        for secret in self.secrets:
            cause = cause.replace(secret, "***").replace(quote(secret), "***")
        cause = " ".join(cause.split()).removesuffix(".") or type(error).__name__
        raise StorageError(
            f"Storage failed on {self.locate(path)}: {cause}. {self.remedy(error)}"
        ) from None

    def is_transient(self, error: Exception) -> bool:
        """Returns whether asking again could help."""
        return not isinstance(error, _LASTING_ERRORS)

    def remedy(self, error: Exception) -> str:
        return "Check the path, the permissions and the connection, then run the command again."

    @retried
    def exists(self, path: str) -> bool:
        # fsspec's own `exists` takes any failure for a no.
        try:
            self._fs.info(self._key(path))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    @retried
    def read(self, path: str) -> bytes:
        return self._fs.cat_file(self._key(path))

    def read_each(self, files: Listing, limit: int) -> Iterator[Content]:
        """Yields each file in order, valid until the next. No more than `limit` bytes are read."""

        def read(path: str, most: int) -> bytes | None:
            return data if len(data := self.read(path)) <= most else None

        pool = concurrent.futures.ThreadPoolExecutor(_MAX_REQUESTS)
        try:
            yield from read_ahead(files, limit, lambda path, most: pool.submit(read, path, most))
        finally:
            pool.shutdown(cancel_futures=True)

    def open_each(
        self, files: Listing, limit: int, wants_open: Callable[[int], bool] | None
    ) -> Iterator[Any]:
        """Like `read_each`, but local disk yields a file open and unread if its size is wanted."""
        return self.read_each(files, limit)

    def read_ranges(self, ranges: Iterable[tuple[str, int, int]]) -> Iterator[Buffer]:
        """Yields, for each path, offset and size, as many of those bytes as the file has.

        Each is valid until the next.
        """
        sizes = {(number, *each): each[2] for number, each in enumerate(ranges)}
        pool = concurrent.futures.ThreadPoolExecutor(_MAX_REQUESTS)
        try:
            for data in read_ahead(
                sizes, NO_LIMIT, lambda each, _: pool.submit(self._read_range, *each[1:])
            ):
                yield data or b""
        finally:
            pool.shutdown(cancel_futures=True)

    @retried
    def _read_range(self, path: str, offset: int, size: int) -> bytes | memoryview:
        try:
            return (
                self._fs.cat_file(self._key(path), start=offset, end=offset + size) if size else b""
            )
        except Exception:
            # A store refuses a range that starts past the end.
            if self._fs.size(self._key(path)) <= offset:
                return b""
            raise

    @retried
    def write(
        self, path: str, data: Buffer, *, durable: bool = True, temp_dir: str | None = None
    ) -> None:
        """Replaces any file at `path`. One that need not outlast a power cut is not `durable`."""
        self._fs.pipe_file(self._key(path), bytes(data))

    def write_all(self, files: Mapping[str, Buffer], *, temp_dir: str | None = None) -> None:
        map_on_threads(lambda path: self.write(path, files[path], temp_dir=temp_dir), files)

    def together(self, *requests: Callable[[], Any]) -> Sequence[Any]:
        """Makes requests that do not depend on each other at once, and returns their results."""
        return map_on_threads(operator.call, requests, 1 if self.is_local else _MAX_REQUESTS)

    @retried
    def create(self, path: str, data: bytes, *, temp_dir: str | None = None) -> bool:
        """Writes a file unless there is one, and says whether `path` now holds `data`."""
        try:
            self._create(path, data, temp_dir)
        except FileExistsError:
            # After a lost reply, the file in the way is our own.
            return self.read(path) == data
        return True

    @retried
    def list(self, path: str = "") -> Listing:
        """Every file below `path`, at any depth, in no set order."""
        return {name: info["size"] for name, info in self._find(path).items()}

    @retried
    def versions(self, path: str = "") -> dict[str, tuple[Any, ...]]:
        """Every file below `path`, with its size and then marks that change when it does."""
        return {
            name: tuple(map(info.get, _VERSION_FIELDS)) for name, info in self._find(path).items()
        }

    @retried
    def children(self, path: str = "") -> set[str]:
        """The names of the files and folders directly in `path`."""
        try:
            names = self._fs.ls(self._key(path), detail=False)
        except FileNotFoundError:
            return set()
        prefix = f"{self._key(path)}/"
        return {name.removeprefix(prefix).strip("/") for name in names if prefix in name} - {""}

    @retried
    def delete(self, path: str, names: Iterable[str] | None = None) -> None:
        """Deletes the files `names` below `path`; by default, all that is there."""
        prefix = f"{path}/" if path else ""
        found = self._find(path) if names is None else names
        self._for_each(self._remove, ((prefix + name,) for name in found))

    def with_old_versions(self) -> "Self | None":
        """Returns a view that lists what versioning keeps too, or `None` if we may not see that."""
        return self

    def erase(self, path: str, names: Iterable[str] | None = None) -> Kept:
        """Deletes as `delete` does, with the old versions if this view has them.

        Returns:
            What the storage still holds of them.
        """
        self.delete(path, names)
        return {}

    def _for_each(self, request: Callable[..., None], arguments: Iterable[tuple]) -> None:
        remaining = iter(arguments)
        while batch := list(itertools.islice(remaining, _DELETES_AT_A_TIME)):
            map_on_threads(lambda each: request(*each), batch)

    @retried
    def _remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._key(path))  # Not `rm`, which takes a name for a glob.

    @property
    def _fs(self) -> fsspec.AbstractFileSystem:
        # fsspec keeps one instance for each process and set of options. A listing cache would hide
        # what other processes write.
        protocol = fsspec.core.split_protocol(self.url)[0]
        return fsspec.filesystem(
            protocol or "file", **{**self.options, "use_listings_cache": False}
        )

    def _key(self, path: str) -> str:
        return f"{fsspec.core.strip_protocol(self.url).rstrip('/')}/{path}".removesuffix("/")

    def _find(self, path: str) -> dict[str, dict[str, Any]]:
        prefix = f"{self._key(path)}/"
        try:
            found = self._fs.find(self._key(path), detail=True)
        except FileNotFoundError:
            return {}
        return {
            name[len(prefix) :]: info for name, info in found.items() if name.startswith(prefix)
        }

    def _create(self, path: str, data: bytes, temp_dir: str | None) -> None:
        self._fs.pipe_file(self._key(path), data, mode="create")


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif value and value not in _SIGN_IN_METHODS and _SECRET_KEY.search(str(key)):
            yield str(value)
