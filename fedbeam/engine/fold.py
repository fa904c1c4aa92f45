"""Folds the uploads of one shard into a partial."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fedbeam import checkpoints
from fedbeam.checkpoints import Checkpoint, Tensors
from fedbeam.checkpoints.tensors import newly_non_finite
from fedbeam.checkpoints.tiles import BulkReader, Hollow, OpenFile, TaintedError
from fedbeam.engine import v1
from fedbeam.engine.aggregation import Aggregation
from fedbeam.engine.plan import Plan
from fedbeam.engine.screening import Screen, Upload, checksum
from fedbeam.engine.sums import Sums
from fedbeam.errors import CheckpointError, DataError, GraphError
from fedbeam.privacy.seeds import Seed

Uploads = Callable[[Callable[[int], bool] | None], Iterable[Upload | OpenFile]]
"""Reads a shard's uploads in order, as often as it is called. It may leave open, and unread, those
whose size passes the test that it is given."""

_UPLOADS_BETWEEN_LOOKS = 64


@dataclasses.dataclass(frozen=True)
class Folded:
    partial: bytes | None
    """`None` if no upload was accepted."""
    sizes: list[int | None]
    checksums: list[int]
    reasons: dict[int, str]
    """Why each rejected upload was, by its index in the shard."""
    overflowed: list[str]


class _Care(enum.Enum):
    """What is known of an upload before any of it is added."""

    TILES = "its size: the other checks end after its large tensors were added"
    WHOLE = "all but the costly checks, which are made on the sums"
    VALUES = "everything"


class _SpoiledError(Exception):
    """A bad upload got into the accumulators. `found` has it, if we know which."""

    def __init__(self, found: Mapping[int, str]) -> None:
        self.found = found


class Folding:
    """One round's way to check and add updates. Use it from one thread."""

    def __init__(self, plan: Plan, aggregation: Aggregation, seed: Seed) -> None:
        self._plan, self._aggregation, self._seed = plan, aggregation, seed
        self._screen = Screen(aggregation)

    def fold(self, uploads: Uploads, barred: Mapping[int, str] | None = None) -> Folded:
        """The result is that of the good uploads alone, bit for bit.

        The first try counts on good uploads. If a bad one gets into its sums, they are thrown away
        and the shard is read again with more care.
        """
        barred = dict(barred or {})
        # A barred upload's tiles would spoil the try for certain.
        care = _Care.TILES if self._aggregation.graph_reason is None and not barred else _Care.WHOLE
        while True:
            try:
                with np.errstate(all="ignore"):
                    return self._try_fold(uploads, barred, care)
            except TaintedError:
                care = _Care.WHOLE
            except _SpoiledError as spoiled:
                barred, care = barred | dict(spoiled.found), _Care.VALUES

    @contextlib.contextmanager
    def examiner(self) -> Iterator[Callable[[Upload], tuple[Checkpoint, Tensors]]]:
        """Yields a function that makes every check on one upload, and raises CheckpointError.

        It returns the update, and what the graph's accumulators hold with that update alone.
        """
        with self._graph_shard() as alone:

            def examine(upload: Upload) -> tuple[Checkpoint, Tensors]:
                update = self._screen.open(upload)
                self._screen.check_values(update)
                for name in self._aggregation.inputs:
                    update.tensor(name)
                return update, self._check_closely(update, alone)

            yield examine

    def _try_fold(self, uploads: Uploads, barred: Mapping[int, str], care: _Care) -> Folded:
        screen, watched = self._screen, self._aggregation.shard_accumulators
        sums = Sums(self._aggregation.terms, self._aggregation.wrap_integers)
        careful = care is _Care.VALUES
        sizes: list[int | None] = []
        checksums = []
        reasons = {}
        with self._graph_shard() as graph, self._graph_shard(wanted=careful) as alone:
            start = graph.read(watched) if graph else {}
            for index, upload in enumerate(self._read(uploads, sums, care)):
                update = None
                try:
                    update = upload if isinstance(upload, Hollow) else screen.open(upload)
                    screen.check_values(update)
                    if careful:
                        self._check_closely(update, alone)
                    if index in barred:
                        raise CheckpointError(barred[index])
                    if graph:
                        graph.add(update)
                    sums.add(update)
                except DataError as error:
                    if isinstance(upload, Hollow):
                        raise TaintedError from None
                    reasons[index] = str(error)
                except GraphError as error:
                    raise _SpoiledError({index: str(error)} if careful else {}) from None
                sizes.append(None if upload is None else len(upload))
                checksums.append(checksum(upload, update))
                if not careful and (index + 1) % _UPLOADS_BETWEEN_LOOKS == 0 and sums.non_finite():
                    raise _SpoiledError({})
            diverged = newly_non_finite(start, graph.read(watched)) if graph else []
            if not careful and (diverged or sums.non_finite()):
                raise _SpoiledError({})
            partial = None
            if len(reasons) < len(sizes):
                totals = sums.totals()
                partial = graph.write_partial(totals) if graph else checkpoints.encode(totals)
        return Folded(partial, sizes, checksums, reasons, [*sums.overflowed(), *diverged])

    def _read(self, uploads: Uploads, sums: Sums, care: _Care) -> Iterable[Any]:
        """Each upload or, where its bulk has gone into the sums as tiles, its Hollow."""
        if care is not _Care.TILES or not sums.bulk:
            return uploads(None)
        reader = BulkReader(self._screen.reader, sums.bulk)
        return reader.read(uploads(reader.wants_open), sums.add_tile)

    def _check_closely(self, update: Checkpoint, alone: v1.Shard | None) -> Tensors:
        self._screen.check_summands(update)
        if alone is None:
            return {}
        watched = self._aggregation.shard_accumulators
        alone.start()
        start = alone.read(watched)
        try:
            alone.add(update)
        except GraphError as error:
            raise CheckpointError(str(error)) from None
        if diverged := newly_non_finite(start, added := alone.read(watched)):
            self._screen.check_unsummed(update)
            raise CheckpointError(f"it makes the accumulator {diverged[0]} NaN or infinite")
        return added

    @contextlib.contextmanager
    def _graph_shard(self, wanted: bool = True) -> Iterator[v1.Shard | None]:
        if not wanted or self._aggregation.graph_reason is None:
            yield None
            return
        with self._plan.runner("shard").session(
            self._seed, self._aggregation.update_bytes
        ) as session:
            shard = v1.Shard(self._plan, session)
            shard.start()
            yield shard
