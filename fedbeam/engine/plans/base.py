"""What the two server phases of a plan share."""

import abc
import collections
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, ClassVar, Literal

from google.protobuf.message import DecodeError

from fedbeam import checkpoints
from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.checkpoints.tensors import distance, newly_non_finite, state_names
from fedbeam.compression import Buffer
from fedbeam.engine.aggregation import Aggregation
from fedbeam.engine.aggregators import Aggregate
from fedbeam.engine.graphs.graph import Graph, find_restores
from fedbeam.engine.graphs.select import SERVE_SLICES
from fedbeam.engine.graphs.tracing import Influence
from fedbeam.engine.plans.deltas import find_meaning
from fedbeam.engine.server_step import StartingState, State, StepResult
from fedbeam.errors import DataError, GraphError, PlanError, RoundError
from fedbeam.privacy.seeds import Seed
from fedbeam.protos import plan_pb2 as pb

if TYPE_CHECKING:
    from fedbeam.engine.graphs.noise import Noise
    from fedbeam.engine.graphs.runtime import GraphRunner

Role = Literal["prepare", "shard", "server"]
Roles = dict[Role, tuple[Graph, list[str]]]
"""For each role, its graph and the nodes that it runs, feeds or fetches."""
Finalize = Callable[[bytes], bytes]
"""Takes V1's partial or V2's aggregate, and returns the new savepoint."""


class Plan(abc.ABC):
    """A plan with one server phase, as a `ServerStep`. It caches its analysis and sessions."""

    phase: ClassVar[str]
    fast_reason: ClassVar[str]
    """Why this phase's plans can take the fast path."""
    is_analytics: ClassVar[bool] = False

    def __init__(self, data: bytes, message: pb.Plan, phases: list[str], name: str) -> None:
        self.data, self.message, self.phases, self.name = data, message, phases, name
        self.roles: Roles = {
            role: (graph, [graph.node(root).name for root in roots if root])
            for role, (graph, roots) in self._find_roles().items()
        }
        self.onednn = False
        """Whether its graphs may use oneDNN. Set it before any of them runs."""
        self._runners: dict[Role, GraphRunner] = {}

    def prepare(self, savepoint: Buffer, seed: Seed) -> State:
        with _graph_failures():
            return self._prepare(bytes(savepoint), seed)

    def apply(self, state: StartingState, aggregate: Aggregate, seed: Seed) -> StepResult:
        """Runs the server graph. Raises RoundError too if it skips the update or diverges."""
        with _graph_failures():
            savepoint, metrics = self._apply(state, aggregate, seed)
        for name, value in metrics.items():
            if name.rpartition("/")[2] == "update_non_finite" and value.any():
                raise RoundError(
                    f"The plan's server step discarded the round's update as not finite ({name}), "
                    "as it does when the total weight is zero. Wait for more uploads, or exclude "
                    "some."
                )
        before, after = read_state(state.savepoint), read_state(savepoint)
        if diverged := newly_non_finite(before, after):
            raise RoundError(
                f"The server step made {diverged[0]} NaN or infinite. Find the uploads that stand "
                "out and run the round again with --exclude, or lower the plan's learning rate."
            )
        return StepResult(savepoint, metrics, distance(before, after))

    def versions(self) -> dict[str, str]:
        from fedbeam.compat.tensorflow import arithmetic_settings

        return arithmetic_settings(self.onednn)

    def warm_up(self) -> None:
        self.runner("server")

    @property
    def keeps_seed_in_state(self) -> bool:
        return bool(self.noise.in_state)

    @functools.cached_property
    def replayable(self) -> bool:
        return not self.noise.unseedable

    @functools.cached_property
    def noise(self) -> "Noise":
        """The random ops of all its server graphs. Imports TensorFlow."""
        from fedbeam.engine.graphs.noise import Noise, find_noise

        roots: dict[Graph, list[str]] = collections.defaultdict(list)
        for graph, own in self.roles.values():
            # The ops that build slices are named only at run time.
            roots[graph] += graph.nodes if SERVE_SLICES in graph.ops else own
        with refusals(self.name):
            return functools.reduce(operator.or_, map(find_noise, roots, roots.values()), Noise())

    def adds_noise(self, intermediate: Buffer) -> bool:
        """Whether the round that has this intermediate state draws noise."""
        return bool(self.noise)

    @functools.cached_property
    def client_plan(self) -> bytes:
        """The serialized ClientOnlyPlan."""
        message = self.message
        plan = pb.ClientOnlyPlan(
            phase=message.phase[0].client_phase,
            graph=message.client_graph_bytes.value,
            tflite_graph=message.client_tflite_graph_bytes,
        )
        if message.HasField("tensorflow_config_proto"):
            plan.tensorflow_config_proto.CopyFrom(message.tensorflow_config_proto)
        return plan.SerializeToString(deterministic=True)

    @functools.cached_property
    def aggregation(self) -> Aggregation:
        state = self.state
        with refusals(self.name):
            aggregation = self._analyse()
            sources = {each.total.name: each.source for each in aggregation.accumulators}
            others, variables = self._graph_totals()
            meaning = find_meaning(
                aggregation, self.server_influence(), state, sources | others, variables
            )
        return dataclasses.replace(aggregation, meaning=meaning)

    @functools.cached_property
    def state(self) -> dict[str, TensorSpec]:
        """The tensors that a savepoint must hold."""
        graph = self.roles["prepare"][0]
        with refusals(self.name):
            restores = find_restores(graph, graph.dependencies(self._savepoint_readers()))
        return {restore.spec.name: restore.spec for restore in restores}

    def runner(self, role: Role) -> "GraphRunner":
        """Returns what runs a role's graph. Imports TensorFlow."""
        if role not in self._runners:
            from fedbeam.engine.graphs.runtime import GraphRunner

            with refusals(self.name):
                self._runners[role] = GraphRunner(
                    *self.roles[role], self.onednn, self._writable(role)
                )
        return self._runners[role]

    @property
    @abc.abstractmethod
    def metrics(self) -> dict[str, str]:
        """Each metric's name, and the tensor that holds it."""

    @abc.abstractmethod
    def in_memory(
        self, savepoint: bytes, seed: Seed
    ) -> contextlib.AbstractContextManager[tuple[State, Finalize]]:
        """Runs both halves of one round with no checks, for `fedbeam.Session`."""

    @abc.abstractmethod
    def _prepare(self, savepoint: bytes, seed: Seed) -> State: ...

    @abc.abstractmethod
    def _apply(
        self, state: StartingState, aggregate: Aggregate, seed: Seed
    ) -> tuple[bytes, Tensors]: ...

    @abc.abstractmethod
    def _find_roles(self) -> Roles: ...

    @abc.abstractmethod
    def _analyse(self) -> Aggregation: ...

    @abc.abstractmethod
    def server_influence(self) -> Influence:
        """Returns what each tensor of the new savepoint depends on."""

    def _writable(self, role: Role) -> list[str]:
        """Returns the variables that a role's sessions are given values for."""
        return []

    def _graph_totals(self) -> tuple[dict[str, TensorSpec], dict[str, str]]:
        """Returns the totals that only the graph can add up, in two mappings.

        The first has those that come from one tensor of an update, each with that tensor.
        The second has the others, each with the variable that holds it.
        """
        return {}, {}

    @abc.abstractmethod
    def _savepoint_readers(self) -> Iterable[str]: ...


def read_state(savepoint: Buffer) -> Tensors:
    """Returns the state in a savepoint. A plan may keep none, or use a format of its own."""
    try:
        tensors = checkpoints.decode(savepoint)
    except DataError:
        return {}
    return {name: tensors[name] for name in state_names(tensors)}


@contextlib.contextmanager
def refusals(name: str) -> Iterator[None]:
    """Adds the plan's name and a remedy to the errors of analysing it. Do not nest it."""
    try:
        yield
    except (PlanError, DataError, DecodeError) as error:
        cause = "it is no Federated Compute plan" if isinstance(error, DecodeError) else error
        raise PlanError(
            f"{name} cannot run: {cause}. Use a plan from `fedbeam compile`, or one that "
            "Federated Compute's builder made with its default options."
        ) from None


@contextlib.contextmanager
def _graph_failures() -> Iterator[None]:
    try:
        yield
    except GraphError as error:
        raise RoundError(
            f"The server step failed: {error}. Check that the savepoint belongs to this plan, "
            "and look for uploads that stand out."
        ) from None
