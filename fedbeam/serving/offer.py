"""One round, as devices see it."""

import asyncio
import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

from isal import igzip

from fedbeam.errors import RoundClosedError
from fedbeam.runs import paths, records
from fedbeam.runs.run import Run
from fedbeam.serving.inbox import Inbox
from fedbeam.serving.limits import Limits
from fedbeam.serving.sessions import Sessions
from fedbeam.serving.tokens import new_token

Result = TypeVar("Result")

# Only workers hold whole uploads, so their number bounds the server's memory.
_WORKERS_BYTES = 64 << 20


class Offer:
    def __init__(self, run: Run, round: int, task: str, goal: int, limits: Limits) -> None:
        start = run.inputs(round)
        self.round, self.task = round, task
        # It outlasts a restart, or devices would take part twice. An import makes a new one.
        identity = [run.info.id, round, start.files[paths.SAVEPOINT]]
        self.aggregation_id = records.sha256(records.dump(identity))[:32]
        self.download_key = new_token()
        self.sessions = Sessions(limits)
        self.has_told_of_refusal = False
        self._run = run
        self._files = {n: file for n, file in start.files.items() if paths.is_for_clients(n)}
        self._files[paths.PLAN] = run.commit(run.info.first_round).outputs[paths.CLIENT_PLAN]
        self._everyone_gets = {
            (name, gzipped): _packed(data, gzipped)
            for name in self._files.keys() & {paths.PLAN, paths.CLIENT_INIT}
            for data in [run.read(self._files[name])]
            for gzipped in (False, True)
        }
        self.inbox = Inbox(run, round, start, goal)
        most = 4 if run.folder.is_local else 32
        workers = max(2, min(most, _WORKERS_BYTES // (run.config().plan.update_bytes + 1)))
        self._workers = concurrent.futures.ThreadPoolExecutor(workers, "fedbeam-uploads")

    def has_file(self, name: str) -> bool:
        return name in self._files

    async def read_file(self, name: str, gzipped: bool) -> bytes:
        """The name only picks among the round's client files: it never becomes a path."""
        if (data := self._everyone_gets.get((name, gzipped))) is not None:
            return data
        return await self.in_worker(lambda: _packed(self._run.read(self._files[name]), gzipped))

    async def in_worker(self, work: Callable[..., Result], *arguments: Any) -> Result:
        try:
            future = self._workers.submit(work, *arguments)
        except RuntimeError:  # The pool has shut down.
            raise RoundClosedError(f"Round {self.round} is closed.") from None
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self.inbox.shut()
        self._workers.shutdown()
        self.inbox.close()


def _packed(data: bytes, gzipped: bool) -> bytes:
    return igzip.compress(data) if gzipped else data
