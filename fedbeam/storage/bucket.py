"""What GCS and S3 share: one request for each question, and downloads that stop at a bound."""

import abc
import asyncio
import contextlib
import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, ClassVar, Self

import cachetools

from fedbeam.compression import NO_LIMIT
from fedbeam.errors import StorageError, TooLargeError, UnreadableError
from fedbeam.storage.downloader import Download, Downloader, NotDownloaded, works_here
from fedbeam.storage.folder import Content, Folder, Kept, Listing, retried
from fedbeam.storage.listing import Entry, list_all
from fedbeam.storage.readahead import read_ahead

Page = tuple[list[Entry], Any]
"""Some entries, and the token for the next ones if there are more."""

_buckets_seen: set[str] = set()
# A downloader's credentials are fixed, and those that the libraries give last five minutes or more.
_downloaders: cachetools.TTLCache = cachetools.TTLCache(maxsize=8, ttl=120)
_lock = threading.Lock()


async def collect(chunks: AsyncIterator[bytes], encoding: str | None, most: int) -> Download | None:
    """Returns a reply's body, or `None` as soon as it has over `most` bytes."""
    parts, size = [], 0
    async for chunk in chunks:
        if (size := size + len(chunk)) > most:
            return None
        parts.append(chunk)
    return Download(b"".join(parts), encoding)


@dataclasses.dataclass(frozen=True)
class BucketFolder(Folder, abc.ABC):
    """A folder exists only through the files in it."""

    old_versions: bool = dataclasses.field(default=False, compare=False)
    """Whether listings have an entry for each version, of deleted objects too."""

    # A busy bucket refuses requests as a matter of course, and a round may make millions.
    attempts: ClassVar[int] = 9
    page_size: ClassVar[int]
    start_parameter: ClassVar[str]
    """What tells a listing where to start."""
    sign_in: ClassVar[str]
    variables: ClassVar[tuple[str, ...]]
    """How the environment variables that give its address and credentials begin."""

    @property
    def bucket(self) -> str:
        return self.url.split("/")[2]

    def is_transient(self, error: Exception) -> bool:
        return super().is_transient(error) and not isinstance(error, ValueError | TypeError)

    def remedy(self, error: Exception) -> str:
        if isinstance(error, PermissionError):
            return f"Check the bucket's name and your permissions. To sign in, {self.sign_in}."
        if isinstance(error, ValueError | TypeError):
            return "Check the URL and each --storage-option."
        return super().remedy(error)

    @retried
    def exists(self, path: str) -> bool:
        found = bool(self._name(path)) and self._has_object(self._name(path))
        if not found and self.bucket not in _buckets_seen:
            next(self._entries(path, "/"), None)  # Only a listing tells of a missing bucket.
        _buckets_seen.add(self.bucket)
        return found

    def read(self, path: str) -> bytes:
        download = self._start_download(path, NO_LIMIT).result()
        if not isinstance(download, Download):
            raise StorageError(f"{self.locate(path)} is {download}. Store it again, or restore it.")
        return bytes(download.content())

    def read_each(self, files: Listing, limit: int) -> Iterator[Content]:
        def read(downloader: Downloader, path: str, most: int) -> Download | UnreadableError | None:
            try:
                return downloader.get(self._name(path), most)
            except NotDownloaded:
                return self._start_download(path, most).result()

        def start(path: str, most: int) -> Future[Download | UnreadableError | None]:
            if downloader := self._downloader():
                return downloader.threads.submit(read, downloader, path, most)
            return self._start_download(path, most)

        for download in read_ahead(files, limit, start):
            try:
                content = download.content(limit) if isinstance(download, Download) else download
            except TooLargeError:
                content = None
            yield content

    def _read_range(self, path: str, offset: int, size: int) -> bytes | memoryview:
        if downloader := self._downloader():
            with contextlib.suppress(NotDownloaded):
                if part := downloader.get(self._name(path), NO_LIMIT, (offset, offset + size)):
                    return part.data
        return super()._read_range(path, offset, size)

    @retried
    def list(self, path: str = "") -> Listing:
        if self.old_versions:  # Such a listing cannot start after a name.
            return {name: info.get("size") for name, info in self._entries(path, "")}
        return list_all(functools.partial(self._pages, path, ""))

    @retried
    def children(self, path: str = "") -> set[str]:
        return {name.removesuffix("/") for name, _ in self._entries(path, "/")} - {""}

    def with_old_versions(self) -> Self | None:
        view = dataclasses.replace(self, old_versions=True)
        return view if view._may_list("") else None

    def erase(self, path: str, names: Iterable[str] | None = None) -> Kept:
        if not self.old_versions:
            return super().erase(path, names)
        wanted = None if names is None else set(names)

        def versions() -> list[Entry]:
            found = self._entries(path, "")
            return [(f"{path}/{n}", info) for n, info in found if wanted is None or n in wanted]

        self._for_each(self._erase_version, [each for each in versions() if "size" in each[1]])
        left = versions()
        locked = [(name, info) for name, info in left if "size" in info]
        # A delete marker goes only once it hides nothing.
        hiding = {name for name, _ in locked}
        self._for_each(self._erase_version, [each for each in left if each[0] not in hiding])
        ends = [self._locked_until(name, info) for name, info in locked]
        ends += self._soft_deleted_until(path)
        if not ends:
            return {}
        return {self.locate(path): None if None in ends else max(map(str, ends))}

    @retried
    def _may_list(self, path: str) -> bool:
        try:
            self._list_page(f"{self._name(path)}/".removeprefix("/"), "/", None)
        except Exception as error:
            if self._is_refusal(error):
                return False
            raise
        return True

    @retried
    def _erase_version(self, path: str, info: dict[str, Any]) -> None:
        try:
            self._delete_version(self._name(path), info["version"])
        except FileNotFoundError:
            pass
        except Exception as error:
            if not self._is_refusal(error):
                raise
            if info["is_live"]:  # That may be allowed, and leaves it as an old version.
                self._remove(path)

    def _find(self, path: str) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for name, info in self._entries(path, ""):
            if "size" in info:
                found[name] = {**info, "size": info["size"] + found.get(name, {}).get("size", 0)}
        return found

    def _entries(self, path: str, delimiter: str) -> Iterator[Entry]:
        return itertools.chain.from_iterable(self._pages(path, delimiter))

    def _pages(self, path: str, delimiter: str, after: str = "") -> Iterator[Sequence[Entry]]:
        prefix = f"{self._name(path)}/".removeprefix("/")
        token = {self.start_parameter: prefix + after} if after else None
        while True:
            entries, token = self._page(path, prefix, delimiter, token)
            named = ((name[len(prefix) :], info) for name, info in entries)
            # GCS starts at the name, and S3 after it.
            yield [entry for entry in named if not after or entry[0] != after]
            if not token:
                return

    @retried
    def _page(self, path: str, prefix: str, delimiter: str, token: Any) -> Page:
        """Each is retried alone, or a long listing from a busy bucket would never end."""
        try:
            return self._list_page(prefix, delimiter, token)
        except FileNotFoundError:
            raise StorageError(
                f"The bucket {self.bucket} of {self} does not exist. Check its name, or create it."
            ) from None

    def _start_download(self, path: str, most: int) -> Future[Download | UnreadableError | None]:
        fs = self._connected(path)

        async def download() -> Download | UnreadableError | None:
            attempt = 0
            while True:
                try:
                    return await self._download(fs, self._name(path), most)
                except UnreadableError as error:
                    return error
                except Exception as error:
                    attempt += 1
                    await asyncio.sleep(self.pause_after(error, path, attempt))

        return asyncio.run_coroutine_threadsafe(download(), fs.loop)

    def _downloader(self) -> Downloader | None:
        """Returns this process's, unless the options hold something that only fsspec knows."""
        if not works_here():
            return None
        with _lock:
            if (found := _downloaders.get(self._service, False)) is False:
                fs, found = self._connected(""), None
                with contextlib.suppress(Exception):  # fsspec will meet it too, and explain it.
                    found = self._make_downloader(fs)
                _downloaders[self._service] = found
            return found

    @functools.cached_property
    def _service(self) -> str:
        """Differs for another bucket, and for other options or variables that lead to it."""
        variables = [each for each in os.environ.items() if each[0].startswith(self.variables)]
        return repr((type(self), self.bucket, self.options, variables))

    @retried
    def _connected(self, path: str) -> Any:
        """Looking for credentials may block, so it must not happen in the event loop."""
        return self._fs

    def _key(self, path: str) -> str:
        return self.locate(path).partition("://")[2]

    def _name(self, path: str) -> str:
        """The object's name within the bucket."""
        return self._key(path).partition("/")[2]

    @abc.abstractmethod
    def _make_downloader(self, fs: Any) -> Downloader | None: ...

    @abc.abstractmethod
    def _has_object(self, name: str) -> bool: ...

    @abc.abstractmethod
    def _list_page(self, prefix: str, delimiter: str, token: Any) -> Page: ...

    @abc.abstractmethod
    async def _download(self, fs: Any, name: str, most: int) -> Download | None:
        """Raises `UnreadableError` only if the reply blames the object, and not us or the store."""

    @abc.abstractmethod
    def _delete_version(self, name: str, version: str) -> None: ...

    @abc.abstractmethod
    def _is_refusal(self, error: Exception) -> bool:
        """Whether the store understood a request, and will not do it for us."""

    def _locked_until(self, path: str, info: dict[str, Any]) -> str | None:
        """Returns when a version that could not be deleted can be, if the store tells."""
        return None

    def _soft_deleted_until(self, path: str) -> Iterable[str]:
        """Returns when the store will drop each deleted object that it can still restore."""
        return ()
