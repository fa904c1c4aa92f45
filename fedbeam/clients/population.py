"""The simulated clients, by name or from a folder of TFRecord files, and how they are sampled."""

import collections
import dataclasses
import hashlib
import heapq
import numbers
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from fedbeam.clients.training import EVERY_COLLECTION
from fedbeam.errors import UsageError
from fedbeam.runs.uploads import check_client_name, list_uploads
from fedbeam.storage import Folder

_MOST_CLIENTS = 10_000_000
_MOST_SHARDS = 100_000
_SUFFIX = re.compile(r"\.(tfrec|(tf_?)?records?)(\.(gz|gzip|zlib))?\Z", re.IGNORECASE)
_SHARD = re.compile(r"[-_]([0-9]{1,9})-of-([0-9]{1,9})(?=(\.[^/]*)?\Z)")
_COMPRESSED = re.compile(r"\.(gz|gzip|zlib)\Z", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Client:
    name: str
    files: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    """For each collection URI, or for EVERY_COLLECTION, its file or shards in the data folder."""


@dataclasses.dataclass(frozen=True)
class Population:
    """The clients that a simulation can sample, and the files that belong to none."""

    clients: list[Client]
    ignored: list[str]

    def sample(self, count: int, seed: int, round: int) -> list[Client]:
        """Returns a round's clients. The draw is by hash, so no library's version changes it."""

        def rank(client: Client) -> bytes:
            return hashlib.sha256(f"{seed}/{round}/{client.name!a}".encode()).digest()

        return heapq.nsmallest(count, self.clients, key=rank)


def name_population(names: int | Iterable[str]) -> Population:
    """Returns the clients with these names, or that many with the names "0", "1" and so on."""
    if isinstance(names, numbers.Integral) and 0 < int(names) <= _MOST_CLIENTS:
        return Population([Client(str(number)) for number in range(int(names))], [])
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise UsageError(
            f"The population is {names!r}. "
            f"Give a list of names, or a count of 1 to {_MOST_CLIENTS:,}."
        )
    clients = collections.Counter(check_client_name(str(name)) for name in names)
    if twice := [name for name, count in clients.items() if count > 1]:
        raise UsageError(f"The population has {twice[0]!r} twice. Give each client its own name.")
    return Population(list(map(Client, clients)), [])


def find_population(data: Folder, collections: Sequence[str]) -> Population:
    """Returns a folder's clients. Of several collections, each may have a folder of its own."""
    found = sorted(list_uploads(data))
    paths = [path for path in found if _client_of(path) is not None]
    if not paths:
        seen = f"it holds {', '.join(found[:3])}" if found else "it is empty, a file or not there"
        raise UsageError(
            f"{data} has no .tfrecord files: {seen}. Give a folder with one TFRecord file of "
            "examples for each client, named <client>.tfrecord, .tfrecords or .record."
        )
    folders = _collection_folders(data, paths, collections)
    files: dict[str, dict[str, list[str]]] = {}
    for path in paths:
        folder = next(folder for folder in folders if path.lower().startswith(folder))
        own = files.setdefault(_client_of(path[len(folder) :]) or "", {})
        own.setdefault(folders[folder], []).append(path)
    clients = [
        Client(name, {uri: _order_shards(shards, f" in {data}") for uri, shards in own.items()})
        for name, own in files.items()
    ]
    return Population(clients, sorted(set(found) - set(paths)))


def _order_shards(paths: Sequence[str], place: str) -> list[str]:
    """Returns one client's files in order: a whole file, or all shards of one, as Beam names them.

    Raises:
        UsageError: A shard is missing, or two files hold the same part. It says `place`.
    """
    parts: dict[int, str] = {}
    for path in paths:
        index, count = _shard_of(path)
        other = parts.setdefault(index, path)
        if other == path and count != _shard_of(paths[0])[1]:
            other = paths[0]
        if other != path:
            raise UsageError(
                f"{other} and {path}{place} are both the client {_client_of(path)}, and are not "
                "two shards of one file. Remove one of them."
            )
    first = 1 if count in parts and 0 not in parts else 0  # Some tools count from 1.
    for index in range(first, first + count):
        if index not in parts:
            raise UsageError(
                f"{paths[0]}{place} is one of {count} shards, but shard {index} is missing. "
                "Add it, or remove the others."
            )
    return [parts[index] for index in sorted(parts)]


def all_shards(path: str) -> list[str]:
    """Returns the names of all shards of the same file, given one. Any other name stands alone."""
    match = _SHARD.search(path)
    if not match or not 0 < int(match[2]) <= _MOST_SHARDS:
        return [path]
    before, after = path[: match.start(1)], path[match.end(1) :]
    return [f"{before}{index:0{len(match[1])}d}{after}" for index in range(int(match[2]))]


def _shard_of(path: str) -> tuple[int, int]:
    match = _SHARD.search(path)
    return (int(match[1]), int(match[2])) if match else (0, 1)


def _client_of(path: str) -> str | None:
    """Returns the client whose examples a file holds, if its name is that of a TFRecord file."""
    whole = _SHARD.sub("", path)
    name = _SUFFIX.sub("", whole)
    if name == whole:
        name = _COMPRESSED.sub("", whole)
        # Beam gives its shards no suffix unless it is asked to.
        if whole == path or "." in name.rpartition("/")[2]:
            return None
    return unicodedata.normalize("NFC", name)


def _collection_folders(
    data: Folder, paths: Sequence[str], collections: Sequence[str]
) -> dict[str, str]:
    """Returns each folder, the deepest first, with the collection that its files feed."""
    named = {f"{uri.split(':', 1)[-1].strip('/').lower()}/": uri for uri in collections}
    outside = [path for path in paths if not path.lower().startswith(tuple(named))]
    if len(named) < 2 or len(outside) == len(paths):
        return {"": EVERY_COLLECTION}
    if outside:
        raise UsageError(
            f"{outside[0]} in {data} belongs to none of the plan's collections. "
            f"Move it into one of the folders {', '.join(named)}."
        )
    return dict(sorted(named.items(), reverse=True))
