"""Reads a run folder."""

import bisect
import contextlib
import dataclasses

from fedbeam.errors import CorruptRunError, MissingFileError, RunError
from fedbeam.ledger import paths, records
from fedbeam.ledger.records import Commit, RoundRecord, RunInfo, Start, StoredFile
from fedbeam.storage import Folder, Location, StorageOptions, open_folder


def run_folder(location: Location, options: StorageOptions = None) -> Folder:
    return open_folder(location, options, private=paths.PRIVATE)


@dataclasses.dataclass(frozen=True)
class Run:
    """Small and picklable. It holds only what never changes."""

    folder: Folder
    info: RunInfo

    @classmethod
    def open(cls, location: Location, options: StorageOptions = None) -> "Run":
        folder = run_folder(location, options)
        if not folder.exists(paths.RUN):
            raise RunError(
                f"{folder} is not a run: it has no {paths.RUN}. "
                "Check the path, or start a run there with `fedbeam init`."
            )
        data, where = folder.read(paths.RUN), folder.locate(paths.RUN)
        version = records.load(data, dict, where).get("format_version")
        if isinstance(version, int) and version > records.FORMAT_VERSION:
            raise RunError(
                f"{folder} has format version {version}, which is newer than this fedbeam reads "
                f"({records.FORMAT_VERSION}). Upgrade fedbeam."
            )
        return cls(folder, records.unseal(data, RunInfo, where))

    def __str__(self) -> str:
        return str(self.folder)

    def is_committed(self, round: int) -> bool:
        return round <= self.info.first_round or self.folder.exists(paths.commit(round))

    def last_round(self) -> int:
        """Commits have no gaps, so a number of probes that is logarithmic finds the last."""
        first, reach = self.info.first_round, 1
        while self.is_committed(first + reach):
            reach *= 2
        unknown = range(first + reach // 2 + 1, first + reach)
        last = (
            unknown.start
            - 1
            + bisect.bisect(unknown, False, key=lambda r: not self.is_committed(r))
        )
        # A lost commit must not pass for the end of the run, or its round would be done again.
        signs = (paths.commit(last + 2), paths.published(last + 1, paths.METRICS))
        if any(map(self.folder.exists, signs)):
            self.commit_bytes(last + 1)
            return self.last_round()  # Another driver has just moved on.
        return last

    def commit_bytes(self, round: int) -> bytes:
        places = [paths.commit(round)]
        if round == self.info.first_round:  # run.json decides it, so it may await publishing.
            places += [f"{paths.attempt(round, self.info.id)}/commit.json", places[0]]
        return self._read_first_of(places)

    def commit(self, round: int) -> Commit:
        where = self.folder.locate(paths.commit(round))
        commit = records.unseal(self.commit_bytes(round), Commit, where)
        if commit.round != round:
            raise records.damaged(where)
        return commit

    def head(self) -> Commit:
        return self.commit(self.last_round())

    def read(self, file: StoredFile) -> bytes:
        return self._verified(file, self._read_first_of([file.path]))

    def read_output(self, commit: Commit, name: str) -> bytes:
        """Works also while the commit is not yet, or only half, published."""
        file = commit.outputs[name]
        staged = f"{staging_folder(commit)}/{name}"
        return self._verified(file, self._read_first_of([file.path, staged, file.path]))

    def read_plan(self) -> bytes:
        return self.read_output(self.commit(self.info.first_round), paths.PLAN)

    def read_record(self, file: StoredFile, kind: type[records.Record]) -> records.Record:
        return records.load(self.read(file), kind, self.folder.locate(file.path))

    def record(self, commit: Commit) -> RoundRecord:
        if commit.record is None:
            raise RunError(
                f"Round {commit.round} of {self} is its initial state: it had no uploads."
            )
        return self.read_record(commit.record, RoundRecord)

    def start(self, round: int) -> Start:
        """What a committed round started from, or what the open one starts from."""
        if self.is_committed(round):
            if (commit := self.commit(round)).imported:
                return Start(commit.inputs, imported=True)
        elif self.folder.exists(path := paths.import_record(round)):
            return records.unseal(self.folder.read(path), Start, self.folder.locate(path))
        return Start(self.commit(round - 1).state_files)

    def resolve(self, source: str) -> Folder:
        """The folder that a commit's `uploads` names."""
        if "://" not in source and not source.startswith("/"):
            return self.folder / source
        return self.open_beside(source)

    def open_beside(self, location: Location) -> Folder:
        """Opens another folder, with the run's storage options unless those are for elsewhere."""
        folder = open_folder(location)
        same = self.folder.is_local or folder.url.startswith(self.folder.url.split("/")[0])
        return open_folder(location, self.folder.options) if same else folder

    def _read_first_of(self, places: list[str]) -> bytes:
        for place in places:
            with contextlib.suppress(MissingFileError):
                return self.folder.read(place)
        raise CorruptRunError(
            f"{self.folder.locate(places[0])} is missing. Restore it from a backup, "
            "or fork the run from an earlier round."
        )

    def _verified(self, file: StoredFile, data: bytes) -> bytes:
        if records.sha256(data) != file.sha256:
            raise records.damaged(self.folder.locate(file.path))
        return data


def staging_folder(commit: Commit) -> str:
    """Where a commit's outputs wait to be published."""
    return f"{paths.attempt(commit.round, commit.attempt)}/outputs/{commit.execution}"
