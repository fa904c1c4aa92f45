"""One try at a round: all that fixes its result, written down before any work is done."""

import dataclasses
import secrets
import time
from collections.abc import Sequence

from fedbeam import errors
from fedbeam.errors import FedbeamError
from fedbeam.ledger import paths, records
from fedbeam.ledger.records import Commit, Counts, Files, ShardListing, Start, StoredFile
from fedbeam.ledger.run import Run
from fedbeam.storage import Folder

_FAILURE = "failure.json"
_SEED_BYTES = 32


@dataclasses.dataclass(frozen=True)
class Shard:
    round: int
    position: int


@dataclasses.dataclass(frozen=True)
class Attempt:
    """It travels in the job, so it only refers to the listing, the state and the seed."""

    run: Run
    round: int
    id: str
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
    may_commit: bool = True

    @classmethod
    def begin(
        cls, run: Run, round: int, start: Start, source: str, shards: Sequence[ShardListing]
    ) -> "Attempt":
        attempt_id, started = records.new_id(), time.time()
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
            source=source,
            # The last commit names the client files, unless these were imported.
            inputs={
                name: file
                for name, file in start.files.items()
                if start.imported or not paths.is_for_clients(name)
            },
            imported=start.imported,
            seed=seed,
            listings=listings,
            counts=Counts(listed=listed, excluded=excluded, shards=len(shards)),
            workspace=run.folder / path,
            started=started,
        )

    @classmethod
    def again(cls, run: Run, commit: Commit, workspace: Folder) -> "Attempt":
        """The attempt that made a commit, to be done once more in another workspace."""
        record = run.record(commit)
        return cls(
            run=run,
            round=commit.round,
            id=commit.attempt,
            source=commit.uploads or "",
            inputs=commit.inputs,
            imported=commit.imported,
            seed=record.seed,
            listings=record.listings,
            counts=commit.counts,
            workspace=workspace,
            started=time.time(),
            may_commit=False,
        )

    @property
    def shards(self) -> list[Shard]:
        return [Shard(self.round, position) for position in range(self.counts.shards)]

    @property
    def uploads(self) -> Folder:
        return self.run.resolve(self.source)

    def listing(self, position: int) -> ShardListing:
        return self.run.read_record(self.listings[position], ShardListing)

    def read_input(self, name: str) -> bytes | None:
        return self.run.read(self.inputs[name]) if name in self.inputs else None

    def folded_shards(self) -> int:
        names = self.workspace.list("verdicts")
        return len({name.partition("-")[0] for name in names if name.endswith(".json")})

    def note_failure(self, error: FedbeamError) -> None:
        """Runners garble exceptions, so the driver learns of ours from a file."""
        self.workspace.write(_FAILURE, records.dump([type(error).__name__, str(error)]))

    def failure(self) -> FedbeamError | None:
        if not self.workspace.exists(_FAILURE):
            return None
        where = self.workspace.locate(_FAILURE)
        kind, message = records.load(self.workspace.read(_FAILURE), tuple[str, str], where)
        return getattr(errors, kind)(message)

    def discard(self) -> None:
        """Only for an attempt that can no longer win."""
        self.run.folder.delete(paths.attempt(self.round, self.id))
