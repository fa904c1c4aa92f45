"""One round in memory."""

import contextlib
import functools
from typing import Self

from google.protobuf.message import Message

from fedbeam.engine import server, v1, v2
from fedbeam.engine.graphs.select import Slices
from fedbeam.engine.plan import Plan
from fedbeam.errors import UsageError
from fedbeam.privacy.seeds import Seed


class Session:
    """The server's side of one round, with no Beam and no storage. Use it in a `with` block.

    `plan` is a serialized plan or a message, and `checkpoint` the savepoint to start from. The
    caller aggregates, so none of a run's checks on uploads and results are made here.
    """

    def __init__(
        self, plan: bytes | Message, checkpoint: bytes | None = None, *, phase: str | None = None
    ) -> None:
        plan = plan.SerializeToString() if isinstance(plan, Message) else plan
        for given in (plan, checkpoint or b""):
            if not isinstance(given, bytes | bytearray | memoryview):
                raise UsageError(
                    f"A Session takes the bytes of files, not {given!r}. Read it first."
                )
        self._plan, self._savepoint = Plan(bytes(plan), phase), bytes(checkpoint or b"")
        self._seed = Seed.draw()
        self._resources = contextlib.ExitStack()
        self._over = False

    def __enter__(self) -> Self:
        _ = self._state
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._over = True
        self._resources.close()

    @property
    def client_plan(self) -> bytes:
        """The serialized ClientOnlyPlan."""
        return self._plan.client_plan

    @property
    def client_checkpoint(self) -> bytes:
        """The client init. It is empty if the plan broadcasts nothing."""
        return self._state.client_init or b""

    @property
    def slices(self) -> Slices:
        """For each id in the client init, the slice of each key."""
        return self._state.slices

    def finalize(self, aggregate: bytes) -> bytes:
        """Takes one partial (V1) or the aggregate (V2), and returns the new savepoint."""
        if self._over:
            raise UsageError("This session's round is over. Start a new Session for the next.")
        state, self._over = self._state, True
        if self._plan.phase == "v2":
            return v2.result(
                self._plan, state.intermediate, lambda: aggregate, self._seed.derive("server")
            )[0]
        self._v1.merge(aggregate)
        return self._v1.apply()[0]

    @functools.cached_property
    def _v1(self) -> v1.Server:
        session = self._plan.runner("server").session(self._seed)
        return v1.Server(self._plan, self._resources.enter_context(session))

    @functools.cached_property
    def _state(self) -> server.State:
        if self._plan.phase == "v2":
            return server.prepare(self._plan, self._savepoint, self._seed.derive("prepare"))
        return server.State(self._savepoint, self._v1.start(self._savepoint), self._v1.slices())
