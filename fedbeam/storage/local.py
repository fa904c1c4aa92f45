"""Local disk, where fsspec's writes are not atomic and its reads and listings are slow."""

import contextlib
import dataclasses
import errno
import functools
import heapq
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, cast

from fsspec.implementations.local import LocalFileSystem

from fedbeam.compression import Buffer
from fedbeam.errors import UnreadableError
from fedbeam.storage.folder import Content, Folder, Kept, Listing, retried

# Those that one file or subfolder can cause, in a folder that is sound.
_ENTRY_ERRORS = (errno.EACCES, errno.EPERM, errno.ENAMETOOLONG, errno.ELOOP, errno.EISDIR)
_FOLDER, _LINKED_FOLDER, _LINKED_FILE = range(3)
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


@dataclasses.dataclass(frozen=True)
class LocalFolder(Folder):
    """A folder on local disk, whose `url` is an absolute path."""

    private: str | None = dataclasses.field(default=None, compare=False)
    """What is written below this path is for its owner alone."""
    reserved: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """A listing follows no link into these paths, or above them."""

    is_local: ClassVar[bool] = True
    least_read: ClassVar[int] = 4 << 10

    @property
    def _fs(self) -> LocalFileSystem:
        return LocalFileSystem()  # The options are for whatever other storage the command uses.

    def avoiding(self, folder: Folder, paths: Iterable[str]) -> "LocalFolder":
        return dataclasses.replace(self, reserved=tuple(map(folder.locate, paths)))

    def link_targets(self, paths: Iterable[str]) -> set[str]:
        files = map(self.locate, paths)
        folders = {os.path.dirname(os.path.realpath(f) if os.path.islink(f) else f) for f in files}
        return set(map(os.path.realpath, folders))

    def read_each(self, files: Listing, limit: int) -> Iterator[Content]:
        return cast(Iterator[Content], self.open_each(files, limit, None))

    def open_each(
        self, files: Listing, limit: int, wants_open: Callable[[int], bool] | None
    ) -> Iterator["Content | _LocalFile"]:
        buffer = _Buffer()
        return (self._open(path, limit, buffer, wants_open) for path in files)

    @retried
    def _open(
        self, path: str, limit: int, buffer: "_Buffer", wants_open: Callable[[int], bool] | None
    ) -> "Content | _LocalFile":
        try:
            handle, left_open = os.open(f"{self.url}/{path}", os.O_RDONLY), False
        except OSError as error:
            if error.errno in _ENTRY_ERRORS and os.access(self.url, os.X_OK):
                return UnreadableError(f"unreadable: {str(error.strerror).lower()}")
            raise
        try:
            if (size := os.lseek(handle, 0, os.SEEK_END)) > limit:
                return None
            if left_open := bool(wants_open and wants_open(size)):
                return _LocalFile(self, path, handle, size)
            return _fill(buffer.take(size), handle, 0)
        finally:
            if not left_open:
                os.close(handle)

    def read_ranges(self, ranges: Iterable[tuple[str, int, int]]) -> Iterator[Buffer]:
        buffer = _Buffer()
        return (self._read_at(path, offset, buffer.take(size)) for path, offset, size in ranges)

    @retried
    def _read_at(self, path: str, offset: int, into: memoryview) -> memoryview:
        handle = os.open(f"{self.url}/{path}", os.O_RDONLY)
        try:
            return _fill(into, handle, offset)
        finally:
            os.close(handle)

    @retried
    def _read_into(self, path: str, handle: int, parts: Sequence[memoryview], offset: int) -> int:
        if len(parts) == 1:  # It may be longer than the 2 GB that one call reads.
            return len(_fill(parts[0], handle, offset))
        return os.preadv(handle, parts, offset)

    @retried
    def write(
        self, path: str, data: Buffer, *, durable: bool = True, temp_dir: str | None = None
    ) -> None:
        with self._staged(path, data, temp_dir, durable) as temporary:
            os.replace(temporary, self.locate(path))

    def _create(self, path: str, data: bytes, temp_dir: str | None) -> None:
        with self._staged(path, data, temp_dir, durable=True) as temporary:
            os.link(temporary, self.locate(path))

    @retried
    def list(self, path: str = "") -> Listing:
        return dict.fromkeys(_list_files(self.locate(path), self.reserved))

    @retried
    def delete(self, path: str, names: Iterable[str] | None = None) -> None:
        if self.erase(path, names):
            raise OSError("some of it cannot be deleted")

    @retried
    def erase(self, path: str, names: Iterable[str] | None = None) -> Kept:
        """Goes on past what others have put below `path`, and we may not delete."""
        kept: Kept = {}
        for name in [path] if names is None else [f"{path}/{name}" for name in names]:
            target = self.locate(name)
            # A link may lead out of this folder, and what lies there is not ours to delete.
            parent = os.path.realpath(os.path.dirname(target))
            if not f"{parent}/".startswith(f"{os.path.realpath(self.url)}/"):
                continue
            try:
                if os.path.islink(target) or not os.path.isdir(target):
                    os.unlink(target)
                elif not _delete_tree(target):
                    kept[target] = None
            except FileNotFoundError:
                pass
            except OSError as error:
                if error.errno not in _ENTRY_ERRORS or names is None:
                    raise
                kept[target] = None
        return kept

    def _find(self, path: str) -> dict[str, dict[str, Any]]:
        found = {}
        for name in self.list(path):
            try:
                status = os.stat(f"{self.locate(path)}/{name}")
                found[name] = {"size": status.st_size, "mtime": status.st_mtime_ns}
            except FileNotFoundError:
                pass
            except OSError as error:
                if error.errno not in _ENTRY_ERRORS:
                    raise
                found[name] = {"size": 0}
        return found

    @contextlib.contextmanager
    def _staged(
        self, path: str, data: Buffer, temp_dir: str | None, durable: bool
    ) -> Iterator[str]:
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
    """A file that is open and not yet read."""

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


def _fill(memory: memoryview, handle: int, offset: int) -> memoryview:
    """Returns as much of the memory as the file fills, from `offset` on."""
    done = 0
    while done < len(memory) and (count := os.preadv(handle, [memory[done:]], offset + done)):
        done += count
    return memory[:done]


def _sync_folder(folder: str) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def _list_files(top: str, reserved: Sequence[str] = ()) -> list[str]:
    """Returns the paths of the files below `top`, with each real file once.

    A file's name is the first that leads to it: visible before hidden, real before linked, and then
    in sorted order. Hard links are separate files, as copies are. Pipes, broken links and
    subfolders that cannot be read hold no files.

    Args:
        top: The folder, which may be a link.
        reserved: Paths that no link may lead into or above, unless it stays within `top`.
    """
    links = _Links(top, reserved)
    if os.path.islink(top) and not links.allows_top():
        return []
    names: list[str] = []
    folders_seen, files_seen = set(), set()
    pending = [(False, _FOLDER, "", links.real_top)]
    while pending:
        hidden, kind, name, real = heapq.heappop(pending)
        if kind == _LINKED_FILE:
            folder, base = os.path.split(real)
            if real not in files_seen and (folder not in folders_seen or base.startswith(".")):
                files_seen.add(real)
                names.append(name)
        elif real not in folders_seen:
            folders_seen.add(real)
            for entry in _entries(real, is_top=not name):
                path = name + entry.name
                if entry.is_file(follow_symlinks=False):
                    if not files_seen or entry.path not in files_seen:
                        names.append(path)
                    continue
                is_hidden = hidden or entry.name.startswith(".")
                if entry.is_dir(follow_symlinks=False):
                    heapq.heappush(pending, (is_hidden, kind, f"{path}/", entry.path))
                elif target := links.follow(entry):
                    if os.path.isdir(target):
                        heapq.heappush(pending, (is_hidden, _LINKED_FOLDER, f"{path}/", target))
                    elif os.path.isfile(target):
                        heapq.heappush(pending, (is_hidden, _LINKED_FILE, path, target))
    return names


def _entries(folder: str, is_top: bool) -> Iterator[os.DirEntry]:
    try:
        with os.scandir(folder) as entries:
            yield from entries
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        if is_top or error.errno not in _ENTRY_ERRORS:
            raise


class _Links:
    """Decides which links the listing of one folder follows."""

    def __init__(self, top: str, reserved: Sequence[str]) -> None:
        self._top, self._reserved = top, reserved
        self.real_top = os.path.realpath(top)

    def allows_top(self) -> bool:
        """Whether the folder, itself a link, leads to nothing that is reserved or taken before."""
        taken = (real for path, real in self._places.items() if path < self._top)
        places = [*map(os.path.realpath, self._reserved), *taken]
        return self._top in self._reserved or not any(_overlap(self.real_top, p) for p in places)

    def follow(self, entry: os.DirEntry) -> str | None:
        """Returns the real path that an entry leads to, if it is a link that may be followed."""
        if not (entry.is_symlink() and os.path.exists(entry.path)):
            return None
        real = os.path.realpath(entry.path)
        if _holds(real, entry.path) or _holds(real, self.real_top):
            return None
        # It may also pass through a reserved folder, by a link that lies there.
        first = os.path.normpath(os.path.join(os.path.dirname(entry.path), os.readlink(entry.path)))
        for path in (real, first):
            is_inside = _holds(self.real_top, path) or _holds(self._top, path)
            if not is_inside and (path in self._above or self._lies_in_a_place(path)):
                return None
        return real

    def _lies_in_a_place(self, path: str) -> bool:
        return not self._real_places.isdisjoint(_path_and_parents(path))

    @functools.cached_property
    def _places(self) -> dict[str, str]:
        """Where each reserved path, and each link directly in one, really is."""
        paths = list(self._reserved)
        for folder in self._reserved:
            paths += [each.path for each in _entries(folder, is_top=False) if each.is_symlink()]
        return {path: os.path.realpath(path) for path in paths}

    @functools.cached_property
    def _real_places(self) -> set[str]:
        return {*self._reserved, *self._places.values()}

    @functools.cached_property
    def _above(self) -> set[str]:
        return {parent for place in self._real_places for parent in _path_and_parents(place)}


def _path_and_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


def _holds(folder: str, path: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _overlap(one: str, other: str) -> bool:
    return _holds(one, other) or _holds(other, one)


def _delete_tree(top: str) -> bool:
    """Deletes all that it may of a folder, and returns whether that was everything.

    It follows no link. Unlike `shutil.rmtree`, it needs no stack frame or open file for each level.
    """
    handle = os.open(top, _OPEN_FOLDER)
    above: list[tuple[os.stat_result, list[str]]] = []

    def move_to(name: str) -> None:
        nonlocal handle
        left, handle = handle, os.open(name, _OPEN_FOLDER, dir_fd=handle)
        os.close(left)

    def delete_files() -> list[str]:
        with os.scandir(handle) as entries:
            is_folder = {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
        for name in is_folder:
            if not is_folder[name]:
                with _unless_refused():
                    os.unlink(name, dir_fd=handle)
        return [name for name in is_folder if is_folder[name]]

    try:
        subfolders = delete_files()
        while subfolders or above:
            if subfolders:
                here, entered = os.fstat(handle), False
                with _unless_refused():
                    os.stat(f"{subfolders[-1]}/..", dir_fd=handle)  # There must be a way back.
                    move_to(subfolders[-1])
                    entered = True
                if entered:
                    above.append((here, subfolders))
                    subfolders = delete_files()
                    continue
            else:
                parent, subfolders = above.pop()
                move_to("..")
                if not os.path.samestat(parent, os.fstat(handle)):  # It was moved meanwhile.
                    return False
            with _unless_refused():
                os.rmdir(subfolders.pop(), dir_fd=handle)
    finally:
        os.close(handle)
    with _unless_refused():
        os.rmdir(top)
    return not os.path.lexists(top)


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOTEMPTY):
            raise
