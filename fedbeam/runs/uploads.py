"""Which files are uploads, whose they are, and how they are cut into shards."""

import collections
import dataclasses
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from fedbeam.compression import NO_LIMIT, Buffer, too_large
from fedbeam.errors import DataError, UsageError
from fedbeam.runs.records import ShardListing
from fedbeam.runs.run import Run
from fedbeam.storage import Folder, Listing
from fedbeam.text import printable

MAX_SHARDS = 1024
_UPLOADS_IN_ONE_SHARD = 40
_LONGEST_NAME = 200

_SUFFIXES = re.compile(
    r"(\.ckpt|\.safetensors|\.fcv1|\.csv|\.tsv|\.parquet)?(\.gz)?\Z", re.IGNORECASE
)
_COHORT = re.compile(r"cohort-[0-9a-f]{32}-of-([1-9][0-9]{0,2})")
_MARKER_NAMES = frozenset({"", "_success", "thumbs.db", "desktop.ini"})
_MARKER_ENDINGS = (".tmp", ".gstmp", "_$folder$")
_HIDDEN_FOLDER = re.compile(r"(^|/)(\.|__MACOSX/|_temporary/)")


@dataclasses.dataclass(frozen=True)
class FileList:
    """Files of a folder, read in order. One that cannot be had comes as the reason why."""

    folder: Folder
    files: Listing
    limit: int = NO_LIMIT

    def __iter__(self) -> Iterator[Buffer | DataError]:
        return map(self._or_reason, self.folder.read_each(self.files, self.limit))

    def open(self, wanted: Callable[[int], bool]) -> Iterator[Any]:
        """Yields the same, but leaves open and unread each local file whose size is wanted."""
        return map(self._or_reason, self.folder.open_each(self.files, self.limit, wanted))

    def _or_reason(self, file: Any) -> Any:
        return too_large(self.limit) if file is None else file


def is_upload(path: str) -> bool:
    """Whether a file is an upload, not a hidden or half-written file, marker or placeholder."""
    name = path.lower()
    if "/" in path:
        if _HIDDEN_FOLDER.search(path):
            return False
        name = name.rpartition("/")[2]
    return not (name.startswith(".") or name in _MARKER_NAMES or name.endswith(_MARKER_ENDINGS))


def client_name(path: str) -> str:
    """Returns the path less `.gz` and its format's suffix, with accents spelt one way."""
    suffixes = _SUFFIXES.search(path, len(path) - len(".safetensors.gz"))
    name = path[: suffixes.start()] if suffixes else path
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def check_client_name(name: str) -> str:
    """Returns a name that a client chose for itself, as a round will know it."""
    name = unicodedata.normalize("NFC", name)
    is_file_name = name.isprintable() and not {"/", "\\"} & set(name) and name == name.strip()
    if not (is_file_name and 0 < len(name.encode()) <= _LONGEST_NAME and name[0] != "."):
        raise UsageError(
            f"{name[:_LONGEST_NAME]!r} cannot be a client's name. Use up to {_LONGEST_NAME} bytes "
            "of printable text, with no slash and no dot at its start."
        )
    return name


def list_uploads(folder: Folder) -> Listing:
    return {path: size for path, size in folder.list().items() if is_upload(path)}


def list_waiting(run: Run, round: int, versions: bool = False) -> dict[str, Any]:
    """Returns the uploads that the open round would use if it began now.

    Each path has its listed size or, with `versions`, what `Folder.versions` gives for it.
    """
    found = run.uploads(round).versions() if versions else run.uploads(round).list()
    stale = set(run.inputs(round).stale if found else ())
    return {path: value for path, value in found.items() if is_upload(path) and path not in stale}


def count_clients(paths: Iterable[str]) -> int:
    return sum(map(clients_in, {client_name(path): path for path in paths}.values()))


def clients_in(path: str) -> int:
    """Returns how many clients an upload stands for: one, unless it is named as a cohort is."""
    cohort = _COHORT.fullmatch(path)
    return int(cohort[1]) if cohort else 1


def require_true_name(path: str, update: object) -> None:
    """Raises DataError unless the count in an upload's name, if any, is its content's."""
    if getattr(update, "cohort_name", None) != (path if _COHORT.fullmatch(path) else None):
        raise DataError("a cohort counts only under the name that the server gave it")


def cut_into_shards(
    listing: Listing, exclude: Collection[str], shard_size: int | None, left_out: Iterable[str] = ()
) -> list[ShardListing]:
    """Returns the shards of a listing, in name order.

    Of a client's files the first by name counts. An excluded client keeps its position.
    `exclude` has clients as a user names them, and `left_out` has exact paths.
    """
    exclude = [exclude] if isinstance(exclude, str) else exclude
    firsts: dict[str, str] = {}
    duplicates = []
    for path in sorted(listing):
        if firsts.setdefault(client_name(path), path) != path:
            duplicates.append(path)
    excluded = {*left_out, *_paths_of(exclude, firsts)}
    ordered = list(firsts.values())
    size = _shard_size(len(ordered), sum(map(clients_in, ordered)), shard_size)
    return [
        ShardListing(
            uploads={
                path: listing[path] for path in ordered[at : at + size] if path not in excluded
            },
            excluded=[path for path in ordered[at : at + size] if path in excluded],
            duplicates=[] if at else duplicates,
        )
        for at in range(0, len(ordered), size)
    ]


def _paths_of(clients: Collection[str], firsts: dict[str, str]) -> Iterator[str]:
    """Yields the uploads of clients who are named exactly, by their paths, or as we print them."""
    as_printed = collections.defaultdict(list)
    for name, path in firsts.items() if clients else ():
        as_printed[_as_printed(name)].append(path)
    for client in clients:
        name = client if client in firsts else client_name(client)
        if name in firsts and "\\" not in name:
            yield firsts[name]
        elif found := as_printed.get(_as_printed(name)):
            yield from found
        elif cohort := next(filter(_COHORT.fullmatch, firsts), None):
            raise UsageError(
                f"Cannot exclude {client!r}: it is none of the round's cohorts, and no device can "
                f"leave a masked total. Exclude a whole cohort, such as {cohort!r}."
            )
        else:
            example = f", such as {next(iter(firsts))!r}" if firsts else ""
            raise UsageError(
                f"Cannot exclude {client!r}: the round has no such client. Name one by its "
                f"upload's path below the round's folder{example}."
            )


def _as_printed(name: str) -> bytes:
    """Returns a name as the poorest terminal shows it in a table."""
    return printable(name).encode("ascii", "backslashreplace").strip()


def _shard_size(count: int, clients: int, wanted: int | None) -> int:
    """Returns how many of `count` uploads, from so many clients, go into each shard.

    By default, four times the clients make twice the shards. That balances the folds, which run
    side by side, against the merge, which cannot.
    """
    shards = 1
    while shards * shards * _UPLOADS_IN_ONE_SHARD < clients:
        shards *= 2
    return max(wanted or math.ceil(count / shards), math.ceil(count / MAX_SHARDS), 1)
