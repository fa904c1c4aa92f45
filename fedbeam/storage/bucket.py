"""What GCS and S3 share: one request for each question, and downloads that stop at a bound."""

import abc
import asyncio
import dataclasses
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from typing import Any, ClassVar

from fedbeam.compression import NO_LIMIT, gunzip
from fedbeam.errors import DataError, StorageError, TooLargeError
from fedbeam.storage.folder import Folder, Listing, retried
from fedbeam.storage.readahead import read_ahead

# Some systems allow a process only 256 open files.
CONNECTIONS = 192

Page = dict[str, Any]

_buckets_seen: set[str] = set()


@dataclasses.dataclass(frozen=True)
class Download:
    """An object as it is stored."""

    data: bytes
    encoding: str | None

    @classmethod
    async def collect(
        cls, chunks: AsyncIterator[bytes], encoding: str | None, most: int
    ) -> "Download | None":
        parts, size = [], 0
        async for chunk in chunks:
            if (size := size + len(chunk)) > most:
                return None
            parts.append(chunk)
        return cls(b"".join(parts), encoding)

    def content(self, limit: int = NO_LIMIT) -> bytes:
        """Undoes `Content-Encoding: gzip`. Raises `TooLargeError` past `limit` bytes."""
        if (self.encoding or "").lower() != "gzip":
            return self.data
        try:
            return bytes(gunzip(self.data, limit, layers=1))
        except TooLargeError:
            raise
        except DataError:  # A device chose that label. Its bytes are for the reader to judge.
            return self.data


@dataclasses.dataclass(frozen=True)
class BucketFolder(Folder, abc.ABC):
    """A folder exists only through the files in it."""

    # A busy bucket refuses requests as a matter of course, and a round may make millions.
    attempts: ClassVar[int] = 9
    page_size: ClassVar[int]
    sign_in: ClassVar[str]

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
        assert download is not None
        return download.content()

    def read_each(self, files: Listing, limit: int) -> Iterator[bytes | memoryview | None]:
        for download in read_ahead(files, limit, self._start_download):
            try:
                content = download.content(limit) if download else None
            except TooLargeError:
                content = None
            yield content

    @retried
    def list(self, path: str = "") -> Listing:
        return {name: info["size"] for name, info in self._entries(path, "")}

    @retried
    def children(self, path: str = "") -> set[str]:
        return {name.removesuffix("/") for name, _ in self._entries(path, "/")} - {""}

    def _find(self, path: str) -> dict[str, dict[str, Any]]:
        return dict(self._entries(path, ""))

    def _entries(self, path: str, delimiter: str) -> Iterator[tuple[str, dict[str, Any]]]:
        prefix = f"{self._name(path)}/".removeprefix("/")
        return ((name[len(prefix) :], info) for name, info in self._list_objects(prefix, delimiter))

    def _pages(self, page: Callable[[str | None], Page], token_field: str) -> Iterator[Page]:
        """Each is retried alone, or a long listing from a busy bucket would never end."""
        ask = retried(lambda _folder, _path, token: _unless_missing(page, token))
        token = None
        while (found := ask(self, "", token)) is not None:
            yield found
            if not (token := found.get(token_field)):
                return
        raise StorageError(
            f"The bucket {self.bucket} of {self} does not exist. Check its name, or create it."
        )

    def _start_download(self, path: str, most: int) -> Future[Download | None]:
        fs = self._connected(path)

        async def download() -> Download | None:
            attempt = 0
            while True:
                try:
                    return await self._download(fs, self._name(path), most)
                except Exception as error:
                    attempt += 1
                    await asyncio.sleep(self.pause_after(error, path, attempt))

        return asyncio.run_coroutine_threadsafe(download(), fs.loop)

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
    def _has_object(self, name: str) -> bool: ...

    @abc.abstractmethod
    def _list_objects(self, prefix: str, delimiter: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Names, with sizes and versions. A name that the delimiter cut short has neither."""

    @abc.abstractmethod
    async def _download(self, fs: Any, name: str, most: int) -> Download | None: ...


def _unless_missing(page: Callable[[str | None], Page], token: str | None) -> Page | None:
    try:
        return page(token)
    except FileNotFoundError:
        return None
