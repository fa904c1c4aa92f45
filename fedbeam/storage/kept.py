"""Spares a process the download of what it has just written to a bucket."""

import contextlib
import dataclasses
from collections.abc import Iterator

from fedbeam.storage.folder import Folder

_KEPT_BYTES = 16 << 20


@dataclasses.dataclass(eq=False)
class _Keeper:
    prefix: str
    room: int = _KEPT_BYTES
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)


# Beam hands its workers copies of a folder, so this cannot be a folder's own.
_keepers: list[_Keeper] = []


@contextlib.contextmanager
def keeping_writes(folder: Folder) -> Iterator[None]:
    """Only for a folder whose files no other process replaces."""
    _keepers.append(keeper := _Keeper(f"{folder.url}/"))
    try:
        yield
    finally:
        _keepers.remove(keeper)


def keep(url: str, data: bytes) -> None:
    for keeper in tuple(_keepers):
        keeper.files.pop(url, None)
        if url.startswith(keeper.prefix) and len(data) <= keeper.room:
            keeper.room -= len(data)
            keeper.files[url] = bytes(data)


def recall(url: str) -> bytes | None:
    return next(filter(None, (keeper.files.get(url) for keeper in tuple(_keepers))), None)
