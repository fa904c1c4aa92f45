"""One try at a round: all that fixes its result, written down before any work is done."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Sequence

from fedbeam import errors
from fedbeam.errors import FedbeamError
from fedbeam.runs import paths, records
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.records import Commit, Counts, Files, RoundInputs, ShardListing, StoredFile
from fedbeam.runs.run import Run
from fedbeam.storage import Folder

_FAILURE = "failure.json"
_SEED_BYTES = 32


@dataclasses.dataclass(frozen=True)
class Shard:
    """Names one of the parts that a round's listing is cut into."""

    round: int
    position: int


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
    recorded: list[StoredFile] = dataclasses.field(default_factory=list)
    """In a replay, each shard's committed verdicts."""

    @classmethod
    def begin(
        cls, run: Run, round: int, inputs: RoundInputs, source: str, shards: Sequence[ShardListing]
    ) -> "Attempt":
        """Draws a seed, and stores it with the listings."""
        attempt_id, started, config = records.new_id(), time.time(), run.config()
        path = paths.attempt(round, attempt_id)
        files = {f"{path}/seed": secrets.token_bytes(_SEED_BYTES)}
        files |= {f"{path}/listings/{n:04d}.json": records.dump(s) for n, s in enumerate(shards)}
        run.folder.write_all(files)
        seed, *listings = map(StoredFile.of, files, files.values())
        excluded = sum(len(shard.excluded) for shard in shards)
        listed = excluded + sum(len(shard.uploads) for shard in shards)
        return cls(
            run=run,
            round=round,
            id=attempt_id,
            config=config,
            source=source,
            # The last commit names the client files, unless these were imported.
            inputs={
                name: file
                for name, file in inputs.files.items()
                if inputs.imported or not paths.is_for_clients(name)
            },
            imported=inputs.imported,
            seed=seed,
            listings=listings,
            counts=Counts(listed=listed, excluded=excluded, shards=len(shards)),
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
            recorded=record.verdicts,
        )

    @property
    def shards(self) -> list[Shard]:
        return [Shard(self.round, position) for position in range(self.counts.shards)]

    @property
    def uploads(self) -> Folder:
        return self.run.resolve(self.source)

    def listing(self, position: int) -> ShardListing:
        return self.run.read_record(self.listings[position], ShardListing)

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
