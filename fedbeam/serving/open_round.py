"""The open round as any protocol sees it: the files to download, and the inbox for uploads."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from isal import igzip

from fedbeam.engine.validation import validate
from fedbeam.errors import DataError, RoundClosedError
from fedbeam.reporting.health import Health
from fedbeam.runs import changes, paths, records
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import clients_in, count_clients, list_waiting
from fedbeam.serving.keys import digest, is_token, new_token
from fedbeam.serving.limits import Limits
from fedbeam.serving.secure_round import CohortSettings, SecureRound
from fedbeam.serving.spools import SpoolFile
from fedbeam.steps.round import open_config
from fedbeam.steps.tasks import load_task

Result = TypeVar("Result")

_SUFFIX = ".ckpt"
# Only workers hold whole uploads, so their number bounds the server's memory.
_WORKERS_BYTES = 64 << 20


def upload_name(token: str, client: str | None = None) -> str:
    """Returns the file name for a token's upload, or a named client's. It can count only once."""
    return (client or digest(token)) + _SUFFIX


def is_from_device(path: str) -> bool:
    """Whether an upload has such a name as the server gives."""
    return (path.endswith(_SUFFIX) and is_token(path.removesuffix(_SUFFIX))) or clients_in(path) > 1


class OpenRound:
    """One round that devices can take part in. Close it when the round is over."""

    def __init__(
        self,
        run: Run,
        number: int,
        task: str,
        goal: int,
        limits: Limits,
        health: Health,
        cohorts: CohortSettings,
    ) -> None:
        self.number, self.task, self.config = number, task, open_config(run, number)
        self._inputs, self._health = run.inputs(number, self.config), health
        self._goal = goal
        inputs, goal = self._inputs.files, max(goal, self.config.settings.min_clients)
        # It survives a restart, or devices would take part twice. An import makes a new one, and
        # so does a change that replaces their files.
        start = [run.info.id, number, run.inputs(number, run.first_config).files[paths.SAVEPOINT]]
        change = run.change(self.config.revision) if self.config.revision else None
        start += [change.renewed] if change and change.round == number and change.renewed else []
        self.id = records.sha256(records.dump(start))[:32]
        self.inbox = Inbox(run, number, goal, self.config)
        self.run = run
        self._files = {name: file for name, file in inputs.items() if paths.is_for_clients(name)}
        self._files[paths.PLAN] = run.task_file(paths.CLIENT_PLAN, self.config)
        self._cached: dict[tuple[str, bool], bytes] = {}
        for name in self._files.keys() & {paths.PLAN, paths.CLIENT_INIT}:
            data = self._cached[name, False] = run.read(self._files[name])
            if self.config.settings.model is None:  # Only devices ask for gzip.
                self._cached[name, True] = igzip.compress(data)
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
        if (
            self.secure
            or parts.masking
            or limits != (self.upload_limit, own.settings.max_participations)
        ):
            return False
        self.config, self._validator = config, parts.validator(True)
        self.inbox.set_goal(max(self._goal, config.settings.min_clients))
        return True

    def has_counted(self, client: str) -> bool:
        """Whether a named client's update is stored, alone or in a cohort."""
        if self.secure:
            return client in self.secure.counted
        return self.inbox.has(upload_name("", client))

    def has_file(self, name: str) -> bool:
        return name in self._files

    async def read_file(self, name: str, gzipped: bool) -> bytes:
        """Returns one of the round's client files. The name never becomes a path."""
        if (name, gzipped) not in self._cached:  # However many download it, there is one copy.
            data = await self.in_worker(self.run.read, self._files[name])
            data = await self.in_worker(igzip.compress, data) if gzipped else data
            self._cached.setdefault((name, gzipped), data)
        return self._cached[name, gzipped]

    def accept(self, name: str, upload: bytes) -> None:
        """Checks an upload, and returns once it is durable. Call it in a worker.

        Raises:
            DataError: The round would reject the upload.
            RoundClosedError: The round takes no more uploads, or no other from this client.
        """
        try:
            with self._validating:
                validate(self._validator, upload)
        except DataError as error:
            self._health.rejected(str(error))
            raise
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
        self._room = 0
        self._writing: set[str] = set()
        self.acknowledged: set[str] = set()
        """The uploads that this very server stored."""
        self._shut = False
        self._stored: set[str] = set()
        self._failed: set[str] = set()

    @property
    def has_room(self) -> bool:
        return self._room > 0 and not self._shut

    @property
    def room(self) -> int:
        """How many clients the goal still lacks."""
        return self._room

    def open(self, at_least: int = 0) -> None:
        """Makes room for what the goal lacks."""
        waiting = list_waiting(self._run, self._round)
        with self._changed:
            self._stored.update(waiting)
            self._room, self._shut = max(self._goal - count_clients(waiting), at_least), False

    def set_goal(self, goal: int) -> None:
        with self._changed:
            self._room, self._goal = self._room + goal - self._goal, goal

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

        It never blocks. It yields a function to call with the upload's name, once that is stored.
        """
        holder = new_token()
        stored: list[str] = []
        with self._changed:
            if not self.has_room:
                raise RoundClosedError(f"Round {self._round} is closed.")
            self._room -= clients
            self._writing.add(holder)

        def note_stored(name: str) -> None:
            self._require_current(name, is_ours=True)
            stored.append(name)

        try:
            yield note_stored
        finally:
            with self._changed:
                self._room += 0 if stored else clients
                self._stored.update(stored)
                self.acknowledged.update(stored)
                self._writing.remove(holder)
                self._changed.notify_all()

    def has(self, name: str) -> bool:
        """Whether the upload is known to be stored, be it by an earlier server."""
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
        """Takes back an upload that came after a change had set aside those of its kind."""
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
            self._room -= is_new
            self._writing.add(name)
        try:
            yield is_new
        finally:
            with self._changed:
                self._room += name not in self._stored
                self._writing.remove(name)
                self._changed.notify_all()
