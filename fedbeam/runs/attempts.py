"""One try at a round: all that fixes its result, written down before any work is done."""

import contextlib
import dataclasses
import functools
import itertools
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from fedbeam import errors
from fedbeam.compression import Buffer
from fedbeam.errors import FedbeamError, NotReadyError, StorageError
from fedbeam.privacy.seeds import Seed
from fedbeam.runs import participations, paths, records
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.records import (
    Commit,
    Counts,
    Files,
    RoundInputs,
    ShardListing,
    StoredFile,
    Verdicts,
)
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import FileList, clients_in, cut_into_shards
from fedbeam.storage import Folder, Listing

_FAILURE = "failure.json"
_SEED_BYTES = 32
_NO_FILE = StoredFile("", "")


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One try at a round. It travels in the job, so it holds references and no large values."""

    run: Run
    round: int
    id: str
    config: RoundConfig
    source: str
    """The uploads' folder, as a commit names it."""
    inputs: Files
    imported: bool
    seed: StoredFile
    listings: list[StoredFile]
    counts: Counts
    workspace: Folder
    """Where the partials and verdicts go."""
    started: float
    committed: list[StoredFile] = dataclasses.field(default_factory=list)
    """In a replay, each shard's committed verdicts."""

    @classmethod
    def begin(
        cls,
        run: Run,
        round: int,
        source: str,
        listing: Listing,
        exclude: Collection[str] = (),
        left_out: Collection[str] = (),
        inputs: RoundInputs | None = None,
        config: RoundConfig | None = None,
    ) -> "Attempt":
        """Cuts the listing into shards, draws a seed, and stores both.

        Args:
            run: The run.
            round: Its open round.
            source: The folder that was listed, as a commit names it.
            listing: The uploads in that folder.
            exclude: Clients to leave out, as a user names them.
            left_out: Paths to leave out.
            inputs: What the round starts from, if not from the run's last state.
            config: The one that was in force before the listing; by default the run's.

        Raises:
            NotReadyError: There are too few uploads.
        """
        config = config or run.config()
        inputs = inputs or run.inputs(round, config)
        if source == paths.uploads(round):
            left_out = [*left_out, *inputs.stale]
        shards = cut_into_shards(listing, exclude, config.settings.shard_size, left_out)
        count = sum(clients_in(path) for shard in shards for path in shard.uploads)
        if count < config.settings.min_clients:
            raise NotReadyError(
                f"Round {round} has {count} uploads in {run.resolve(source)} and needs "
                f"{config.settings.min_clients}. Run it again when more have arrived."
            )
        if limit := config.settings.max_participations:
            counts = participations.counts_before(run, round)
            shards = [participations.mark_exhausted(shard, counts, limit) for shard in shards]
        attempt_id, started = records.new_id(), time.time()
        path = paths.attempt(round, attempt_id)
        files = {f"{path}/seed": secrets.token_bytes(_SEED_BYTES)}
        files |= {f"{path}/listings/{n:04d}.json": records.dump(s) for n, s in enumerate(shards)}
        run.folder.write_all(files)
        seed, *listings = map(StoredFile.of, files, files.values())
        excluded = sum(clients_in(path) for shard in shards for path in shard.excluded)
        return cls(
            run=run,
            round=round,
            id=attempt_id,
            config=config,
            source=source,
            # The last commit names the slices, which may be many, unless these were imported.
            inputs={
                name: file
                for name, file in inputs.files.items()
                if inputs.imported or not name.startswith(paths.SLICES)
            },
            imported=inputs.imported,
            seed=seed,
            listings=listings,
            counts=Counts(listed=count + excluded, excluded=excluded, shards=len(shards)),
            workspace=run.folder / path,
            started=started,
        )

    @classmethod
    def again(cls, run: Run, commit: Commit, workspace: Folder) -> "Attempt":
        """Returns the attempt that made a commit, to be done once more in another workspace."""
        record = run.record(commit)
        return cls(
            run=run,
            round=commit.round,
            id=commit.attempt,
            config=commit.config,
            source=commit.uploads,
            inputs=commit.inputs,
            imported=commit.imported,
            seed=record.seed,
            listings=record.listings,
            counts=commit.counts,
            workspace=workspace,
            started=time.time(),
            committed=record.verdicts,
        )

    @property
    def shards(self) -> list["Shard"]:
        light = dataclasses.replace(self, listings=[], committed=[])
        files = itertools.zip_longest(self.listings, self.committed)
        return [Shard(light, position, *each) for position, each in enumerate(files)]

    @property
    def uploads(self) -> Folder:
        return self.run.resolve(self.source)

    def read_seed(self) -> Seed:
        return Seed(self.run.read(self.seed))

    def count_folded_shards(self) -> int:
        names = self.workspace.list("verdicts")
        return len({name.partition("-")[0] for name in names if name.endswith(".json")})

    def note_failure(self, error: FedbeamError) -> None:
        """Stores a worker's error for the driver, since runners garble exceptions."""
        with contextlib.suppress(FedbeamError):
            self.workspace.write(_FAILURE, records.dump([type(error).__name__, str(error)]))

    def failure(self) -> FedbeamError | None:
        """Returns the error that a worker noted, if any."""
        if not self.workspace.exists(_FAILURE):
            return None
        where = self.workspace.locate(_FAILURE)
        kind, message = records.load(self.workspace.read(_FAILURE), tuple[str, str], where)
        return getattr(errors, kind, FedbeamError)(message)

    def discard(self) -> None:
        """Deletes the attempt's files. Call it only when the attempt can no longer win."""
        self.run.folder.delete(paths.attempt(self.round, self.id))

    def discard_rivals(self) -> None:
        """Deletes the files of the round's other attempts. Call it only when this one has won."""
        with contextlib.suppress(StorageError):  # One may still be writing. It clears up itself.
            for name in self.run.folder.children(paths.numbered(paths.ATTEMPTS, self.round)):
                if name != self.id and not name.startswith("."):  # Those are being published.
                    self.run.folder.delete(paths.attempt(self.round, name))


@dataclasses.dataclass(frozen=True)
class Shard:
    """One of the parts that an attempt's listing is cut into, with all that its fold needs."""

    attempt: Attempt
    """Without the lists that have an entry for each shard."""
    position: int
    listing: StoredFile
    committed: StoredFile | None
    """In a replay, the shard's committed verdicts."""

    def read_listing(self) -> ShardListing:
        return self.attempt.run.read_record(self.listing, ShardListing)

    def store(self, content: Buffer, verdicts: Verdicts, overflowed: Collection[str]) -> "Partial":
        """Writes what a fold of the shard came to, and returns the reference to it."""
        # A runner may fold a shard twice, even at once, and an upload may change in between.
        name, workspace = f"{self.position:04d}-{records.new_id()}", self.attempt.workspace
        data = records.dump(verdicts)

        def write_partial() -> None:
            if content:
                workspace.write(f"partials/{name}", content, durable=False)

        workspace.together(
            write_partial,
            lambda: workspace.write(f"verdicts/{name}.json", data, durable=not self.committed),
        )
        return Partial(
            shard=self,
            path=f"partials/{name}",
            size=len(content),
            verdicts=StoredFile.of(f"verdicts/{name}.json", data),
            accepted=len(verdicts.sizes) - len(verdicts.reasons),
            rejected=len(verdicts.reasons),
            bytes_read=sum(filter(None, verdicts.sizes)),
            overflowed=tuple(overflowed),
        )


@dataclasses.dataclass(frozen=True)
class Partial:
    """Refers to what a shard came to. Its paths are within the attempt's workspace."""

    shard: Shard
    path: str = ""
    size: int = 0
    verdicts: StoredFile = _NO_FILE
    accepted: int = 0
    clients: int = 0
    """How many the accepted uploads stand for."""
    rejected: int = 0
    bytes_read: int = 0
    overflowed: tuple[str, ...] = ()
    sizes: Any = dataclasses.field(default=None, compare=False, repr=False)
    """A row of a few numbers for each accepted upload, until the round has compared them."""
    error: FedbeamError | None = None
    """Why the shard could not be folded. The step that takes the partials reports it."""

    def read_verdicts(self) -> Verdicts:
        workspace, path = self.shard.attempt.workspace, self.verdicts.path
        return records.load(workspace.read(path), Verdicts, workspace.locate(path))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardUploads(FileList):
    """The uploads of one shard, as the `Uploads` that its fold reads."""

    attempt: Attempt

    @property
    def in_round(self) -> int:
        return self.attempt.counts.listed - self.attempt.counts.excluded

    @property
    def least_read(self) -> int:
        return max(self.folder.least_read, self.attempt.workspace.least_read)

    def keep(self, content: Buffer) -> str:
        name = f"partials/kept/{records.new_id()}"
        self.attempt.workspace.write(name, content, durable=False)
        return name


@dataclasses.dataclass(frozen=True, kw_only=True)
class FoldedRound(FileList):
    """A round's partials, as the `Folded` that its passes and its merge work from."""

    attempt: Attempt
    count: int
    shards: list[tuple[StoredFile, str]]
    """Each partial's listing, and the path of its verdicts."""

    @classmethod
    def of(cls, partials: Sequence[Partial]) -> "FoldedRound":
        attempt, used = partials[0].shard.attempt, [each for each in partials if each.accepted]
        return cls(
            attempt.workspace,
            {each.path: each.size for each in used},
            attempt=attempt,
            count=sum(each.accepted for each in used),
            shards=[(each.shard.listing, each.verdicts.path) for each in used],
        )

    @functools.cached_property
    def id(self) -> str:
        return records.sha256(records.dump(list(self.files)))[:16]

    @functools.cached_property
    def paths(self) -> list[str]:
        """Those of the accepted uploads, in order."""
        found: list[str] = []
        for listing, path in self.shards:
            verdicts = records.load(self.load(path), Verdicts, self.folder.locate(path))
            found += verdicts.accepted(self.attempt.run.read_record(listing, ShardListing))
        return found

    def seed(self, label: str) -> Seed:
        return self.attempt.read_seed().derive(label)

    def once(self, name: str, compute: Callable[[], Buffer]) -> str:
        path = f"partials/{self.id}/{name}"
        if path not in self._stored:
            if not self.folder.exists(path):
                self.folder.write(path, compute(), durable=False)
            self._stored.add(path)
        return path

    def load(self, name: str) -> bytes:
        return self.folder.read(name)

    def read(self, ranges: Sequence[tuple[int | str, int, int]]) -> Iterator[Buffer]:
        uploads = self.attempt.uploads.read_ranges(
            (self.paths[file], at, size) for file, at, size in ranges if isinstance(file, int)
        )
        own = self.folder.read_ranges(
            (file, at, size) for file, at, size in ranges if isinstance(file, str)
        )
        return (next(uploads if isinstance(file, int) else own) for file, _, _ in ranges)

    @functools.cached_property
    def _stored(self) -> set[str]:
        return set()
