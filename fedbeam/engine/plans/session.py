"""One round in memory."""

import contextlib
import functools
from typing import Self

from google.protobuf.message import Message

from fedbeam.engine.plans import open_plan
from fedbeam.engine.plans.base import Finalize
from fedbeam.engine.server_step import Slices, State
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
        self._plan, self._savepoint = open_plan(bytes(plan), phase), bytes(checkpoint or b"")
        self._resources = contextlib.ExitStack()
        self._over = False

    def __enter__(self) -> Self:
        _ = self._round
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
        return bytes(self._round[0].client_init or b"")

    @property
    def slices(self) -> Slices:
        """For each id in the client init, the slice of each key."""
        return self._round[0].slices

    def finalize(self, aggregate: bytes) -> bytes:
        """Takes one partial (V1) or the aggregate (V2), and returns the new savepoint."""
        if self._over:
            raise UsageError("This session's round is over. Start a new Session for the next.")
        finalize, self._over = self._round[1], True
        return finalize(aggregate)

    @functools.cached_property
    def _round(self) -> tuple[State, Finalize]:
        return self._resources.enter_context(self._plan.in_memory(self._savepoint, Seed.draw()))
