"""The `Aggregator` seam: how the updates of a round become one aggregate."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

import numpy as np

from fedbeam.compression import Buffer
from fedbeam.errors import DataError
from fedbeam.formats.update import Update
from fedbeam.privacy.seeds import Seed


class Files(Protocol):
    """Files in storage, which are read anew each time they are iterated."""

    @property
    def files(self) -> Mapping[str, int | None]:
        """Their names, each with its size as stored if that is known."""

    def __iter__(self) -> Iterator[Buffer | DataError]:
        """Yields each file's content, valid until the next, or the reason why it has none."""

    def open(self, wanted: Callable[[int], bool]) -> Iterator[Any]:
        """Iterates too, but yields a local file open and unread if `wanted(size)` is true."""


class Uploads(Files, Protocol):
    """The uploads of one shard."""

    @property
    def in_round(self) -> int:
        """The number of uploads in the whole round."""

    @property
    def least_read(self) -> int:
        """The fewest bytes that are worth a request to the round's storage."""

    def keep(self, content: Buffer) -> str:
        """Stores a private file, which is deleted with the partials, and returns its name."""


Range = tuple[int | str, int, int]
"""A file, an offset and a size. The file is a stored name, or an accepted upload's position."""


class Folded(Files, Protocol):
    """A round's partials in order, with what a pass or a merge needs beside them."""

    @property
    def id(self) -> str:
        """Identifies this set of partials."""

    @property
    def count(self) -> int:
        """How many uploads were accepted."""

    def seed(self, label: str) -> Seed: ...

    def once(self, name: str, compute: Callable[[], Buffer]) -> str:
        """Returns the file of the result `name`. Computes it first, unless it is stored already."""

    def load(self, name: str) -> bytes:
        """Returns a partial, a kept file or a result."""

    def read(self, ranges: Sequence[Range]) -> Iterator[Buffer]:
        """Yields the bytes of each range, valid until the next."""


Pass = Callable[[Folded], Sequence[Callable[[], object]]]
"""Returns pieces of work that can run side by side, before the merge or within it.

Each stores its result through `Folded.once`, and whoever needs that result calls the piece again.
"""


@dataclasses.dataclass(frozen=True)
class Aggregate:
    """The combined result of `count` updates."""

    count: int
    totals: dict[str, np.ndarray]
    """The server step may empty this, to free the memory."""
    partials: Iterable[Any] = ()
    """The partials in order, for a server step that merges them itself."""
    metrics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """The clients' metrics, for a server step that computes none."""
    left_out: Sequence[int] = ()
    """The positions of the accepted uploads that the rule chose not to use."""


class RetryShard(Exception):
    """A bad upload got into a fold, which must start again with `careful` set.

    A message, if there is one, is the reason to reject the upload that was being added.
    """


class UploadsChanged(Exception):
    """The accepted uploads at these positions had changed when they were read again."""

    def __init__(self, places: Sequence[int]) -> None:
        self.places = places


class Fold(Protocol):
    """The fold of one shard, while it is under way."""

    def read(self, uploads: Uploads) -> Iterable[Any]:
        """Returns the uploads in order, as a `Validator` takes them."""

    def add(self, update: Update) -> None:
        """Adds all of an update. If it raises DataError, it has added none of it."""

    def finish(self) -> tuple[Buffer, list[str]]:
        """Returns the partial, and the names of the totals that overflowed."""


class Aggregator(Protocol):
    """Folds each shard into a partial, and merges the partials in order."""

    def fold(self, seed: Seed, careful: bool) -> AbstractContextManager[Fold]:
        """Starts a fold. One that is not `careful` may take shortcuts, and raise RetryShard."""

    def merge(self, partials: Folded, count: int) -> Aggregate:
        """Returns the aggregate of `count` updates."""


@runtime_checkable
class MayOverflow(Protocol):
    """The extra methods of an aggregator whose sums can overflow."""

    def peaks(self, update: Update, totals: Collection[str]) -> dict[str, float]:
        """Returns, by tensor, the largest magnitude that an update adds to these totals."""

    def explain_overflow(self, totals: Collection[str]) -> str:
        """Returns the message for totals that overflow although no upload is to blame."""
