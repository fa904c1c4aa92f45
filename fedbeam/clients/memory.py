"""The rounds that a device has taken part in, kept across its restarts."""

import collections
import fcntl
import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO

from fedbeam.runs.records import sha256

_KEPT = 100


class JoinedRounds:
    """The ids of a device's latest rounds. Close it after use.

    Devices are told apart by `identity`. Those of one identity that run at once get a file each.

    Args:
        folder: Where to keep them. With `None`, they end with the process.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        identity: object,
        on_warning: Callable[[str], None],
    ) -> None:
        self._ids: collections.deque[str] = collections.deque(maxlen=_KEPT)
        self._file: IO[str] | None = None
        if folder is not None:
            try:
                self._file = _take_file(Path(folder), sha256(json.dumps(identity).encode())[:16])
                self._ids.extend(self._file.read().split())
            except OSError as error:
                on_warning(
                    f"Cannot keep this device's rounds in {folder}: {error.strerror}. After a "
                    "restart it may take part twice in one. Give another folder as --state."
                )

    def __contains__(self, id: str) -> bool:
        return _mark(id) in self._ids

    def add(self, id: str) -> None:
        self._ids.append(_mark(id))
        self._save()

    def discard(self, id: str) -> None:
        if id in self:
            self._ids.remove(_mark(id))
            self._save()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _save(self) -> None:
        if self._file:  # In place, as a new file would not be locked.
            self._file.seek(0)
            self._file.write("".join(f"{each}\n" for each in self._ids))
            self._file.truncate()
            os.fsync(self._file.fileno())


def default_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "fedbeam"


def _mark(id: str) -> str:
    """Returns one word for an id, which the server chose."""
    return sha256(id.encode())[:32]


def _take_file(folder: Path, name: str) -> IO[str]:
    """Returns the first of a name's files that no running device holds."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        handle = os.open(folder / f"device-{name}-{number}", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(handle)
    return open(handle, "r+", errors="replace")
