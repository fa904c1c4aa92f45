"""The open round as any protocol sees it: the files to download, and the inbox for uploads."""

import asyncio
import collections
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from isal import igzip

from fedbeam.clients.participants import Participants
from fedbeam.engine.validation import validate
from fedbeam.errors import DataError, RoundClosedError
from fedbeam.runs import changes, paths, records
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import client_name, clients_in, count_clients, list_waiting
from fedbeam.serving.limits import Limits
from fedbeam.serving.secure_round import CohortSettings, SecureRound
from fedbeam.serving.spools import SpoolFile
from fedbeam.serving.tokens import digest, is_token, new_token
from fedbeam.steps.round import open_config
from fedbeam.steps.tasks import load_task

Result = TypeVar("Result")

_SUFFIX = ".ckpt"
# Each worker holds a whole upload, so large uploads get fewer workers.
_WORKERS_BYTES = 64 << 20


def upload_name(token: str, client: str | None = None) -> str:
    """Returns the file name for a token's upload, or a named client's. It can count only once."""
    return (client or digest(token)) + _SUFFIX


def is_from_device(path: str) -> bool:
    """Whether an upload's name is of the kind that the server gives a nameless device's."""
    return (path.endswith(_SUFFIX) and is_token(path.removesuffix(_SUFFIX))) or clients_in(path) > 1


def _round_id(run: Run, number: int, config: RoundConfig) -> str:
    """Returns an id that changes only if an import or a change replaces the clients' files.

    It survives a restart of the server, so that no device takes part twice.
    """
    start = [run.info.id, number, run.inputs(number, run.first_config).files[paths.SAVEPOINT]]
    change = run.change(config.revision) if config.revision else None
    if change and change.round == number and change.renewed:
        start.append(change.renewed)
    return records.sha256(records.dump(start))[:32]


class OpenRound:
    """One round that devices can take part in. Close it when the round is over."""

    def __init__(
        self, run: Run, number: int, task: str, goal: int, limits: Limits, cohorts: CohortSettings
    ) -> None:
        self.run, self.number, self.task, self._goal = run, number, task, goal
        self.config = open_config(run, number)
        self._inputs = run.inputs(number, self.config)
        inputs, goal = self._inputs.files, max(goal, self.config.settings.min_clients)
        self.id = _round_id(run, number, self.config)
        self.inbox = Inbox(run, number, goal, self.config)
        self.participants = Participants(run, number, self.config)
        self._files = {name: file for name, file in inputs.items() if paths.is_for_clients(name)}
        self._files[paths.PLAN] = run.task_file(paths.CLIENT_PLAN, self.config)
        for_everyone = self._files.keys() & {paths.PLAN, paths.CLIENT_INIT}
        self._cached = {(name, False): run.read(self._files[name]) for name in for_everyone}
        self._loading: dict[tuple[str, bool], asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        parts = load_task(run, self.config, number, inputs)
        self.upload_limit, self._validator = parts.upload_limit, parts.validator(True)
        self.secure = SecureRound(run, number, parts, goal, cohorts) if parts.masking else None
        """Set if devices take part only through secure aggregation."""
        self.is_closed = False
        self.spools = SpoolFile(limits.waiting_bytes, self.upload_limit)
        self._validating = threading.Lock()
        most = 4 if run.folder.is_local else 32
        workers = max(2, min(most, _WORKERS_BYTES // (self.config.task.update_bytes + 1)))
        self._workers = concurrent.futures.ThreadPoolExecutor(workers, "fedbeam-uploads")

    def follow_config(self) -> bool:
        """Takes up a change that clients do not see, and so keeps their uploads under way.

        Returns:
            False if the change needs more than that, and the round must be opened again.
        """
        config, own = self.run.config(), self.config
        if self.run.inputs(self.number, config) != self._inputs:
            return False
        if config == own:
            return True
        if changes.is_renewed(self.run, own) or config.task.sha256 != own.task.sha256:
            return False
        parts = load_task(self.run, config, self.number, self._inputs.files)
        limits = (parts.upload_limit, config.settings.max_participations)
        if self.secure or parts.masking or limits != (self.upload_limit, self.participants.limit):
            return False
        self.config, self._validator = config, parts.validator(True)
        self.inbox.set_goal(max(self._goal, config.settings.min_clients))
        return True

    def has_place_for(self, client: str | None) -> bool:
        """Whether the round takes an update from this client, or from one that has no name."""
        if client is None or not self.inbox.has_room:
            return self.inbox.has_room
        if self.secure:
            return client not in self.secure.counted
        return not (self.inbox.has(client + _SUFFIX) or self.participants.refusal(client))

    def has_file(self, name: str) -> bool:
        return name in self._files

    async def read_file(self, name: str, gzipped: bool) -> bytes:
        """Returns one of the round's client files. The name never becomes a path."""
        async with self._loading[name, gzipped]:  # However many ask at once, it is loaded once.
            if (name, gzipped) not in self._cached:
                self._cached[name, gzipped] = await self.in_worker(self._load, name, gzipped)
        return self._cached[name, gzipped]

    def _load(self, name: str, gzipped: bool) -> bytes:
        data = self._cached.get((name, False)) or self.run.read(self._files[name])
        return igzip.compress(data) if gzipped else data

    def accept(self, name: str, upload: bytes) -> None:
        """Checks an upload, and returns once it is durable. Call it in a worker.

        Raises:
            DataError: The round would reject the upload.
            RoundClosedError: The round takes no more uploads, or no other from this client.
        """
        if reason := self.participants.refusal(client_name(name)):
            raise DataError(reason)
        with self._validating:
            validate(self._validator, upload)
        self.inbox.add(name, upload)

    def require_uncommitted(self) -> None:
        if self.run.is_committed(self.number):  # By another driver.
            raise RoundClosedError(f"Round {self.number} is closed.")

    async def in_worker(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Runs blocking work off the event loop."""
        try:
            future = self._workers.submit(work, *arguments)
        except RuntimeError:  # The pool has shut down.
            raise RoundClosedError(f"Round {self.number} is closed.") from None
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self.is_closed = True
        self.inbox.shut()
        self._workers.shutdown()
        self.spools.close()


class Inbox:
    """Stores uploads in a round's folder, up to its goal.

    It is shut before the round lists its uploads, so each one that it took is counted.
    """

    def __init__(self, run: Run, round: int, goal: int, config: RoundConfig) -> None:
        self._run, self._round, self._goal, self._config = run, round, goal, config
        self._changed = threading.Condition()
        self.room = 0
        """How many clients the goal still lacks."""
        self._writing: set[str] = set()
        self.acknowledged: set[str] = set()
        """The uploads that this very server stored."""
        self._shut = False
        self._stored: set[str] = set()
        self._failed: set[str] = set()

    @property
    def has_room(self) -> bool:
        return self.room > 0 and not self._shut

    def open(self, at_least: int = 0) -> None:
        """Makes room for what the goal lacks."""
        waiting = list_waiting(self._run, self._round)
        with self._changed:
            self._stored.update(waiting)
            self.room, self._shut = max(self._goal - count_clients(waiting), at_least), False

    def set_goal(self, goal: int) -> None:
        with self._changed:
            self.room, self._goal = self.room + goal - self._goal, goal

    def add(self, name: str, upload: bytes) -> None:
        """Stores an upload. The same bytes again change nothing, and others are refused."""
        folder = self._run.uploads(self._round)
        with self._reserve(name) as is_new:
            if not is_new:
                is_ours = folder.read(name) == upload
            else:
                self._failed.add(name)
                if is_ours := is_from_device(name):  # No one else has its token.
                    folder.write(name, upload)
                else:  # Another server may have the same client.
                    is_ours = folder.create(name, upload)
                self._require_current(name, is_ours)
                self._stored.add(name)
                self._failed.discard(name)
                self.acknowledged.update([name] if is_ours else [])
        if not is_ours:
            raise RoundClosedError(f"Round {self._round} has another upload from this client.")

    @contextlib.contextmanager
    def hold(self, clients: int) -> Iterator[Callable[[str], None]]:
        """Keeps the round open for one upload of many clients, which may take it past its goal.

        It does not block. Once the upload is stored, a worker calls what this yields with its name.
        """
        holder = new_token()
        stored: list[str] = []
        with self._changed:
            if not self.has_room:
                raise RoundClosedError(f"Round {self._round} is closed.")
            self.room -= clients
            self._writing.add(holder)

        def note_stored(name: str) -> None:
            self._require_current(name, is_ours=True)
            stored.append(name)

        try:
            yield note_stored
        finally:
            with self._changed:
                self.room += 0 if stored else clients
                self._stored.update(stored)
                self.acknowledged.update(stored)
                self._writing.remove(holder)
                self._changed.notify_all()

    def has(self, name: str) -> bool:
        """Whether the upload is known to be stored, by this server or an earlier one."""
        return name in self._stored

    async def find(self, name: str) -> bool:
        """Whether the upload is stored. A write that failed may have stored it all the same."""
        folder = self._run.uploads(self._round)
        if name in self._failed and await asyncio.to_thread(folder.exists, name):
            self._stored.add(name)
        return self.has(name)

    def wait_until_full(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not (self.has_room or self._writing), timeout)

    def shut(self) -> None:
        """Takes no more uploads, and waits for those that are being written."""
        with self._changed:
            self._shut = True
            self._changed.wait_for(lambda: not self._writing)

    def _require_current(self, name: str, is_ours: bool) -> None:
        """Deletes and refuses an upload if a change has since replaced the files that it used."""
        if changes.is_renewed(self._run, self._config):
            self._run.uploads(self._round).delete("", [name] if is_ours else [])
            raise RoundClosedError(f"Round {self._round} has started again, with new files.")

    @contextlib.contextmanager
    def _reserve(self, name: str) -> Iterator[bool]:
        """Holds a name for one writer. Yields whether it is new, and so takes a place."""
        committed = self._run.is_committed(self._round)  # Another driver may have run the round.
        with self._changed:
            self._changed.wait_for(lambda: name not in self._writing)
            is_new = name not in self._stored
            if is_new and (committed or not self.has_room):
                raise RoundClosedError(f"Round {self._round} is closed.")
            self.room -= is_new
            self._writing.add(name)
        try:
            yield is_new
        finally:
            with self._changed:
                self.room += name not in self._stored
                self._writing.remove(name)
                self._changed.notify_all()
