"""The `ServerStep` seam: from a state and an aggregate to the new state and the clients' files."""

import dataclasses
from typing import Protocol

from fedbeam.checkpoints import Tensors
from fedbeam.compression import Buffer
from fedbeam.engine.aggregators import Aggregate
from fedbeam.privacy.seeds import Seed

Slices = dict[str, list[bytes]]
"""Federated select's files: for each id that clients are given, the slice of each key."""


@dataclasses.dataclass(frozen=True)
class State:
    """A savepoint, and what is made from it for the round that starts there."""

    savepoint: Buffer
    client_init: Buffer | None = None
    slices: Slices = dataclasses.field(default_factory=dict)
    intermediate: bytes | None = None
    """What `prepare` keeps for `apply`."""


class StartingState(Protocol):
    """The state that a round starts from. Each use of a large file may read it from storage."""

    @property
    def savepoint(self) -> Buffer: ...

    @property
    def intermediate(self) -> bytes | None: ...


@dataclasses.dataclass(frozen=True)
class StepResult:
    """The result of a server step."""

    savepoint: Buffer
    metrics: Tensors
    moved: float | None
    """The L2 distance between the model before and after."""


class ServerStep(Protocol):
    """The server's arithmetic. Both methods raise RoundError if it fails."""

    def apply(self, state: StartingState, aggregate: Aggregate, seed: Seed) -> StepResult:
        """Returns the new savepoint, and the round's metrics."""

    def prepare(self, savepoint: Buffer, seed: Seed) -> State:
        """Returns the files for the round that starts from this savepoint."""

    def versions(self) -> dict[str, str]:
        """Returns the libraries and process settings that its bits depend on, beside NumPy."""

    def warm_up(self) -> None:
        """Loads what the first step would otherwise wait for."""

    @property
    def keeps_seed_in_state(self) -> bool:
        """Whether someone who has a savepoint can work out the noise of later rounds."""

    @property
    def replayable(self) -> bool:
        """Whether the seed fixes all its randomness."""
