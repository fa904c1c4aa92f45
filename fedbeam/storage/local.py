"""Local disk, where fsspec's writes are not atomic and its reads and listings are slow."""

import contextlib
import dataclasses
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, cast

from fsspec.implementations.local import LocalFileSystem

from fedbeam.storage.folder import Folder, Listing, OpenFile, retried


@dataclasses.dataclass(frozen=True)
class LocalFolder(Folder):
    """`url` is an absolute path. What is written below `private` is for its owner alone."""

    private: str | None = dataclasses.field(default=None, compare=False)

    is_local: ClassVar[bool] = True

    @property
    def _fs(self) -> LocalFileSystem:
        return LocalFileSystem()  # The options are for whatever other storage the command uses.

    def read_each(self, files: Listing, limit: int) -> Iterator[bytes | memoryview | None]:
        return cast(Iterator[memoryview | None], self.open_each(files, limit, None))

    def open_each(
        self, files: Listing, limit: int, wants_open: Callable[[int], bool] | None
    ) -> Iterator[bytes | memoryview | OpenFile | None]:
        buffer = _Buffer()
        return (self._open(path, limit, buffer, wants_open) for path in files)

    @retried
    def _open(
        self, path: str, limit: int, buffer: "_Buffer", wants_open: Callable[[int], bool] | None
    ) -> memoryview | OpenFile | None:
        handle, left_open = os.open(f"{self.url}/{path}", os.O_RDONLY), False
        try:
            if (size := os.lseek(handle, 0, os.SEEK_END)) > limit:
                return None
            if left_open := bool(wants_open and wants_open(size)):
                return _LocalFile(self, path, handle, size)
            content, done = buffer.take(size), 0
            while done < size and (count := os.preadv(handle, [content[done:]], done)):
                done += count
            return content[:done]
        finally:
            if not left_open:
                os.close(handle)

    @retried
    def _read_into(self, path: str, handle: int, parts: Sequence[memoryview], offset: int) -> int:
        return os.preadv(handle, parts, offset)

    @retried
    def write(
        self, path: str, data: bytes, *, durable: bool = True, temp_dir: str | None = None
    ) -> None:
        with self._staged(path, data, temp_dir, durable) as temporary:
            os.replace(temporary, self.locate(path))

    def _create(self, path: str, data: bytes, temp_dir: str | None) -> None:
        with self._staged(path, data, temp_dir, durable=True) as temporary:
            os.link(temporary, self.locate(path))

    @retried
    def list(self, path: str = "") -> Listing:
        return dict.fromkeys(_walk(self.locate(path), "", set()))

    @retried
    def delete(self, path: str, names: Iterable[str] | None = None) -> None:
        for target in [path] if names is None else [f"{path}/{name}" for name in names]:
            target = self.locate(target)
            # A link may lead out of this folder, and what lies there is not ours to delete.
            parent = os.path.realpath(os.path.dirname(target))
            if not f"{parent}/".startswith(f"{os.path.realpath(self.url)}/"):
                continue
            if os.path.isdir(target) and not os.path.islink(target):
                shutil.rmtree(target, onerror=_raise_unless_raced)
            else:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(target)

    def _find(self, path: str) -> dict[str, dict[str, Any]]:
        found = {}
        for name in self.list(path):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(f"{self.locate(path)}/{name}")
                found[name] = {"size": status.st_size, "mtime": status.st_mtime_ns}
        return found

    @contextlib.contextmanager
    def _staged(self, path: str, data: bytes, temp_dir: str | None, durable: bool) -> Iterator[str]:
        """Yields a temporary file that holds `data`, for the caller to put in place."""
        parent = os.path.dirname(self.locate(path))
        temp_folder = parent if temp_dir is None else self.locate(temp_dir)
        temporary = f"{temp_folder}/.{secrets.token_hex(8)}.tmp"
        mode = 0o600 if self._is_private(parent) else 0o666
        try:
            for folder in {parent, temp_folder}:
                self._make_folder(folder, durable)
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            yield temporary
            if durable:
                _sync_folder(parent)
        finally:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(temporary)

    def _make_folder(self, folder: str, durable: bool) -> None:
        if os.path.isdir(folder):
            return
        self._make_folder(os.path.dirname(folder), durable)
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700 if self._is_private(folder) else 0o777)
        if durable:
            _sync_folder(os.path.dirname(folder))

    def _is_private(self, folder: str) -> bool:
        return self.private is not None and f"{folder}/".startswith(f"{self.private}/")


@dataclasses.dataclass
class _LocalFile:
    folder: LocalFolder
    path: str
    handle: int
    size: int

    def read_into(self, parts: Sequence[memoryview], offset: int) -> int:
        return self.folder._read_into(self.path, self.handle, parts, offset)

    def close(self) -> None:
        os.close(self.handle)


class _Buffer:
    """One for all files stays in the processor's cache, and costs no page faults."""

    def __init__(self) -> None:
        self._memory = memoryview(b"")

    def take(self, size: int) -> memoryview:
        if size > len(self._memory):
            import numpy as np  # It asks for huge pages, and does not fill them first.

            self._memory = np.empty(size + size // 16, np.uint8).data
        return self._memory[:size]


def _walk(folder: str, prefix: str, above: set[str]) -> list[str]:
    """Follows links, except back into a folder `above`. Pipes and broken links are no files."""
    real = os.path.realpath(folder)
    names: list[str] = []
    if real not in above:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(real) as found:
            for entry in found:
                if entry.is_symlink() and not os.path.exists(entry.path):
                    continue
                if entry.is_file():
                    names.append(prefix + entry.name)
                elif entry.is_dir():
                    names += _walk(entry.path, f"{prefix}{entry.name}/", {*above, real})
    return names


def _sync_folder(folder: str) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def _raise_unless_raced(_function: object, _path: str, failure: tuple[Any, ...]) -> None:
    if not isinstance(failure[1], FileNotFoundError):
        raise failure[1]
