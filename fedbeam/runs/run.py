"""Reads a run folder."""

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Callable

import msgspec

from fedbeam.errors import CorruptRunError, MissingFileError, RunError, StorageError, UsageError
from fedbeam.runs import paths, records
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.records import (
    Change,
    ClientConfig,
    Commit,
    RoundInputs,
    RoundRecord,
    RunInfo,
    Start,
    StoredFile,
)
from fedbeam.storage import Folder, Location, StorageOptions, open_folder

NO_QUERY_CLIENT = (
    "The plan is for analytics, and fedbeam has no client that runs a query. Put each client's "
    "rows in the round's folder under uploads/, as CSV or Parquet, and run `fedbeam round`."
)


def run_folder(location: Location, options: StorageOptions = None) -> Folder:
    folder = open_folder(location, options, private=paths.PRIVATE)
    return folder.avoiding(folder, paths.OWN)


@dataclasses.dataclass(frozen=True)
class Run:
    """An opened run folder. It holds only what never changes, so it can travel in a job."""

    folder: Folder
    info: RunInfo

    @classmethod
    def open(cls, location: Location, options: StorageOptions = None) -> "Run":
        folder = run_folder(location, options)
        try:
            data, where = folder.read(paths.RUN), folder.locate(paths.RUN)
        except StorageError:
            if folder.exists(paths.RUN):  # This also tells of a missing bucket.
                raise
            raise RunError(
                f"{folder} is not a run: it has no {paths.RUN}. "
                "Check the path, or start a run there with `fedbeam init`."
            ) from None
        return cls(folder, records.load_with_hash(data, RunInfo, where, _migrate_info))

    def __str__(self) -> str:
        return str(self.folder)

    def config(self) -> RoundConfig:
        """Returns the config of the open round. A past round's is in its commit."""
        revision = _last_of(0, lambda number: self.folder.exists(paths.change(number)))
        return self.change(revision).config if revision else self.first_config

    def change(self, revision: int) -> Change:
        path = paths.change(revision)
        return records.load_with_hash(self._read_first_of([path]), Change, self.folder.locate(path))

    @property
    def first_config(self) -> RoundConfig:
        task = self.info.plan or self.info.model
        if task is None:
            raise records.damaged(self.folder.locate(paths.RUN))
        return RoundConfig(task, self.info.settings)

    def uploads(self, round: int) -> Folder:
        """Returns the folder that clients upload to for this round."""
        return self.folder / paths.uploads(round)

    def is_committed(self, round: int) -> bool:
        return round <= self.info.first_round or self.folder.exists(paths.commit(round))

    def last_round(self) -> int:
        """Returns the last committed round. Commits have no gaps, so a binary search finds it."""
        last = _last_of(self.info.first_round, self.is_committed)
        # A lost commit must not pass for the end of the run, or its round would be done again.
        signs = (paths.commit(last + 2), paths.published(last + 1, paths.METRICS))
        if any(self.folder.together(*(functools.partial(self.folder.exists, s) for s in signs))):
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
        commit = records.load_with_hash(self.commit_bytes(round), Commit, where, self._migrate)
        if commit.round != round:
            raise records.damaged(where)
        return commit

    def head(self) -> Commit:
        return self.commit(self.last_round())

    def read(self, file: StoredFile) -> bytes:
        return self._verified(file, self._read_first_of([file.path]))

    def read_output(self, commit: Commit, name: str) -> bytes:
        """Returns one of a commit's outputs, whether or not it is published yet."""
        file = commit.outputs[name]
        staged = f"{staging_folder(commit)}/{name}"
        return self._verified(file, self._read_first_of([file.path, staged, file.path]))

    def read_task(self, name: str = paths.PLAN, config: RoundConfig | None = None) -> bytes:
        """Returns the plan or model.json; or, given `CLIENT_PLAN`, what clients get of it.

        That is under a config, by default the open round's.
        """
        first, file = self.commit(self.info.first_round), self._changed_task(name, config)
        return self.read(file) if file else self.read_output(first, name)

    def task_file(self, name: str, config: RoundConfig) -> StoredFile:
        return self._changed_task(name, config) or self.commit(self.info.first_round).outputs[name]

    def client_config(self) -> ClientConfig:
        """Returns what a model run's clients need beside the model's file."""
        if self.info.model is None:
            if self.config().task.analytics:
                raise UsageError(NO_QUERY_CLIENT)
            raise UsageError(
                f"{self} runs a plan, whose own graph does the training. Give its clients' "
                "examples with --data, or start a run with `fedbeam init --model`."
            )
        return records.load(self.read_task(paths.CLIENT_PLAN), ClientConfig, f"{self}'s config")

    def read_record(self, file: StoredFile, kind: type[records.Record]) -> records.Record:
        return records.load(self.read(file), kind, self.folder.locate(file.path))

    def record(self, commit: Commit) -> RoundRecord:
        if commit.record is None:
            raise RunError(
                f"Round {commit.round} of {self} is its initial state: it had no uploads."
            )
        return self.read_record(commit.record, RoundRecord)

    def inputs(self, round: int, config: RoundConfig | None = None) -> RoundInputs:
        """Returns what a committed round started from, or what the open one starts from."""
        if self.is_committed(round):
            if (commit := self.commit(round)).imported:
                return RoundInputs(commit.inputs, imported=True)
        elif replaced := self._replaced_inputs(round, (config or self.config()).revision):
            return replaced
        outputs = self.commit(round - 1).outputs
        return RoundInputs({name: file for name, file in outputs.items() if paths.is_state(name)})

    def read_import(self, round: int) -> RoundInputs | None:
        """Returns what an import made for the open round, if one did."""
        if not self.folder.exists(path := paths.import_record(round)):
            return None
        data, where = self.folder.read(path), self.folder.locate(path)
        return records.load_with_hash(data, Start, where, _migrate_start).imported_inputs

    def resolve(self, source: str) -> Folder:
        """Returns the folder that a commit's `uploads` names."""
        if "://" not in source and not source.startswith("/"):
            return self.folder / source
        return self.open_beside(source)

    def source_name(self, folder: Folder) -> str:
        """Returns a commit's name for a folder: relative within the run, so the run can move."""
        return self.folder.relative_path(folder) or folder.url

    def open_beside(self, location: Location) -> Folder:
        """Opens another folder, with the run's storage options unless those are for elsewhere."""
        folder = open_folder(location)
        same = self.folder.is_local or folder.url.startswith(self.folder.url.split("/")[0])
        folder = open_folder(location, self.folder.options) if same else folder
        return folder.avoiding(self.folder, paths.OWN)

    def _changed_task(self, name: str, config: RoundConfig | None) -> StoredFile | None:
        revision = (config or self.config()).revision
        return self.change(revision).task.get(name) if revision else None

    def _replaced_inputs(self, round: int, revision: int) -> RoundInputs | None:
        """Returns what an import or a change made for the open round, whichever came last."""
        imported, change = self.read_import(round), self.change(revision) if revision else None
        if not (change and change.round == round and change.inputs):
            return imported
        if imported and imported.revision >= change.edited:
            return imported
        return RoundInputs(change.inputs, True, imported.stale if imported else [])

    def _migrate(self, commit: dict) -> None:
        if "config" not in commit:  # In format 1, every round ran under the run's settings.
            onednn = commit.get("versions", {}).get("TF_ENABLE_ONEDNN_OPTS") == "1"
            settings = dataclasses.replace(self.info.settings, outlier_factor=None, onednn=onednn)
            config = RoundConfig(self.first_config.task, settings)
            commit.update(config=msgspec.to_builtins(config), uploads=commit.get("uploads") or "")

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
            with contextlib.suppress(MissingFileError):
                data = self.folder.read(paths.replaced(file.path, file.sha256))
            if records.sha256(data) != file.sha256:
                raise records.damaged(self.folder.locate(file.path))
        return data


def staging_folder(commit: Commit) -> str:
    """Returns where a commit's outputs wait to be published."""
    return f"{paths.attempt(commit.round, commit.attempt)}/outputs/{commit.execution}"


def _last_of(first: int, exists: Callable[[int], bool]) -> int:
    """Returns the last of some numbers that have no gaps."""
    reach = 1
    while exists(first + reach):
        reach *= 2
    unknown = range(first + reach // 2 + 1, first + reach)
    return unknown.start - 1 + bisect.bisect(unknown, False, key=lambda number: not exists(number))


def _migrate_info(info: dict) -> None:
    (info.get("parent") or {}).pop("commit_sha256", None)  # Format 1 wrote it, and never read it.


def _migrate_start(start: dict) -> None:
    if "files" in start:  # Format 1 held the inputs bare.
        start["imported_inputs"] = {name: start.pop(name) for name in list(start)}
