"""A plan, with the server phase that will run."""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from google.protobuf import any_pb2
from google.protobuf.message import DecodeError

from fedbeam.checkpoints import TensorSpec
from fedbeam.compression import gunzip
from fedbeam.engine import intrinsics, v1_analysis, v1_steps
from fedbeam.engine.aggregation import Aggregation
from fedbeam.engine.graphs.graph import Graph
from fedbeam.engine.graphs.restores import Restore, find_restores
from fedbeam.errors import DataError, PlanError
from fedbeam.protos import plan_pb2 as pb
from fedbeam.protos.graphs_pb2 import GraphDef

if TYPE_CHECKING:
    from fedbeam.engine.graphs.runtime import GraphRunner

Role = Literal["prepare", "shard", "server"]

_MAX_PLAN_BYTES = 1 << 31  # Protobuf's limit.


class Plan:
    """Keep one for as long as the plan is in use: it keeps its analysis and its graphs warm."""

    def __init__(self, data: bytes, phase: str | None = None, name: str = "The plan") -> None:
        self.name = name
        self._runners: dict[Role, GraphRunner] = {}
        with self.refusals():
            self.data = bytes(gunzip(data, _MAX_PLAN_BYTES))
            self.message = pb.Plan.FromString(self.data)
            if (count := len(self.message.phase)) != 1:
                hint = "" if count else ", so it may be no Federated Compute plan at all"
                raise PlanError(f"it has {count} phases, not exactly one{hint}")
            only = self.message.phase[0]
            self.v1, self.v2 = only.server_phase, only.server_phase_v2
            fields = {"v1": "server_phase", "v2": "server_phase_v2"}
            self.phases = [version for version, field in fields.items() if only.HasField(field)]
            if not self.phases:
                raise PlanError("it has no server phase")
            self.phase = phase.lower() if phase else self.phases[-1]
            if self.phase not in self.phases:
                raise PlanError(f"it has no {phase} phase, only {' and '.join(self.phases)}")
            self.roles = self._find_roles()

    @contextlib.contextmanager
    def refusals(self) -> Iterator[None]:
        """Makes a whole message of the bare causes that analysing a plan raises."""
        try:
            yield
        except (PlanError, DataError, DecodeError) as error:
            if str(error).startswith(f"{self.name} cannot run"):
                raise
            cause = "it is no Federated Compute plan" if isinstance(error, DecodeError) else error
            raise PlanError(
                f"{self.name} cannot run: {cause}. Use a plan from `fedbeam compile`, or one "
                "that Federated Compute's builder made with its default options."
            ) from None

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
        with self.refusals():
            if self.phase == "v2":
                return intrinsics.analyse(self.v2.aggregations)
            return v1_analysis.analyse(self.roles["shard"][0], self.v1, self.update_restores)

    @functools.cached_property
    def update_restores(self) -> list[Restore]:
        graph = self.roles["shard"][0]
        return find_restores(graph, graph.under([self.v1.read_update.saver_def.restore_op_name]))

    @functools.cached_property
    def state(self) -> dict[str, TensorSpec]:
        """The tensors that a savepoint must hold."""
        graph = self.roles["prepare"][0]
        if self.phase == "v1":
            nodes = graph.under([self.message.server_savepoint.saver_def.restore_op_name])
        else:
            nodes = list(graph.nodes.values())
        with self.refusals():
            return {restore.spec.name: restore.spec for restore in find_restores(graph, nodes)}

    @property
    def metrics(self) -> dict[str, str]:
        """Each metric's name, and the tensor that holds it."""
        if self.phase == "v1":
            return {metric.stat_name: metric.variable_name for metric in self.v1.metrics}
        outputs = self.v2.tensorflow_spec_result.output_tensor_specs
        return {output.name.removesuffix(":0"): output.name for output in outputs}

    def runner(self, role: Role) -> "GraphRunner":
        """Imports TensorFlow."""
        from fedbeam.engine.graphs.runtime import GraphRunner

        if role not in self._runners:
            with self.refusals():
                self._runners[role] = GraphRunner(*self.roles[role])
        return self._runners[role]

    def _find_roles(self) -> dict[Role, tuple[Graph, list[str]]]:
        """For each role, its graph and all that it runs, feeds and fetches there."""
        message = self.message
        roles: dict[Role, tuple[Graph, list[str]]]
        if self.phase == "v1":
            graph = _parse_graph(message.server_graph_bytes)
            roles = {
                "prepare": (graph, v1_steps.prepare_roots(message.server_savepoint, self.v1)),
                "shard": (graph, v1_steps.shard_roots(self.v1)),
                "server": (graph, v1_steps.server_roots(message.server_savepoint, self.v1)),
            }
        else:
            v2 = self.v2
            roles = {
                "prepare": (
                    _parse_graph(message.server_graph_prepare_bytes),
                    [*v2.tensorflow_spec_prepare.target_node_names],
                ),
                "server": (
                    _parse_graph(message.server_graph_result_bytes),
                    [*v2.tensorflow_spec_result.target_node_names, *self.metrics.values()],
                ),
            }
            for (graph, roots), router in zip(
                roles.values(), (v2.prepare_router, v2.result_router), strict=True
            ):
                roots += [path for _, path in router.ListFields() if graph.nodes]
        return {
            role: (graph, [graph.node(root).name for root in roots if root])
            for role, (graph, roots) in roles.items()
        }


def _parse_graph(packed: any_pb2.Any) -> Graph:
    return Graph(GraphDef.FromString(packed.value))
