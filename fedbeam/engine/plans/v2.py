"""The V2 server phase: one graph prepares a round, we aggregate, and another takes the result."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fedbeam import checkpoints
from fedbeam.checkpoints import Tensors
from fedbeam.compression import Buffer
from fedbeam.engine import intrinsics
from fedbeam.engine.aggregation import Aggregation
from fedbeam.engine.aggregators import Aggregate
from fedbeam.engine.graphs.graph import Graph
from fedbeam.engine.graphs.tracing import Influence
from fedbeam.engine.plans.base import Finalize, Plan, Roles
from fedbeam.engine.server_step import StartingState, State
from fedbeam.errors import RoundError
from fedbeam.privacy.seeds import Seed
from fedbeam.protos import plan_pb2 as pb
from fedbeam.protos.graphs_pb2 import GraphDef


class V2Plan(Plan):
    """A plan whose aggregation is a list of named intrinsics."""

    phase = "v2"
    fast_reason = "named intrinsics"

    def _prepare(self, savepoint: bytes, seed: Seed) -> State:
        if not self.roles["prepare"][0].nodes:
            return State(savepoint)
        router = self._phase.prepare_router
        (client_init, intermediate), _ = self.runner("prepare").run_once(
            seed,
            self._phase.tensorflow_spec_prepare.target_node_names,
            inputs={router.prepare_server_state_input_filepath_tensor_name: savepoint},
            outputs=[
                router.prepare_output_filepath_tensor_name,
                router.prepare_intermediate_state_output_filepath_tensor_name,
            ],
        )
        return State(savepoint, client_init, intermediate=intermediate)

    def _apply(
        self, state: StartingState, aggregate: Aggregate, seed: Seed
    ) -> tuple[bytes, Tensors]:
        return self._finalize(state, lambda: self._encode(aggregate), seed)

    @contextlib.contextmanager
    def in_memory(self, savepoint: bytes, seed: Seed) -> Iterator[tuple[State, Finalize]]:
        state = self.prepare(savepoint, seed.derive("prepare"))
        yield state, lambda file: self._finalize(state, lambda: file, seed.derive("server"))[0]

    def _finalize(
        self, state: StartingState, make_aggregate: Callable[[], bytes], seed: Seed
    ) -> tuple[bytes, Tensors]:
        """Runs the result graph. The aggregate's file is made here, so that no caller holds it."""
        if not self.roles["server"][0].nodes:
            return make_aggregate(), {}
        router, metrics = self._phase.result_router, self.metrics
        inputs: dict[str, Buffer] = {
            router.result_aggregate_result_input_filepath_tensor_name: make_aggregate(),
            router.result_intermediate_state_input_filepath_tensor_name: state.intermediate or b"",
        }
        # The metrics are fetched in the same call, since a second would draw other noise.
        (savepoint,), values = self.runner("server").run_once(
            seed,
            self._phase.tensorflow_spec_result.target_node_names,
            inputs,
            outputs=[router.result_server_state_output_filepath_tensor_name],
            fetches=list(metrics.values()),
        )
        return savepoint or b"", dict(zip(metrics, values, strict=True))

    def _encode(self, aggregate: Aggregate) -> bytes:
        """Returns the file that the result graph reads, and empties the totals."""
        outputs = {
            c.output_tensors[0].name: _output(c, aggregate) for c in self._phase.aggregations
        }
        aggregate.totals.clear()
        return checkpoints.encode(outputs)

    @property
    def metrics(self) -> dict[str, str]:
        outputs = self._phase.tensorflow_spec_result.output_tensor_specs
        return {output.name.removesuffix(":0"): output.name for output in outputs}

    @property
    def _phase(self) -> pb.ServerPhaseV2:
        return self.message.phase[0].server_phase_v2

    def _find_roles(self) -> Roles:
        phase, message = self._phase, self.message
        prepare = Graph(GraphDef.FromString(message.server_graph_prepare_bytes.value))
        result = Graph(GraphDef.FromString(message.server_graph_result_bytes.value))
        prepare_roots = [*phase.tensorflow_spec_prepare.target_node_names]
        prepare_roots += [path for _, path in phase.prepare_router.ListFields() if prepare.nodes]
        result_roots = [*phase.tensorflow_spec_result.target_node_names, *self.metrics.values()]
        result_roots += [path for _, path in phase.result_router.ListFields() if result.nodes]
        return {"prepare": (prepare, prepare_roots), "server": (result, result_roots)}

    def _analyse(self) -> Aggregation:
        return intrinsics.analyse(self._phase.aggregations)

    def server_influence(self) -> Influence:
        graph, roots = self.roles["server"]
        return Influence(graph, [roots])

    def _savepoint_readers(self) -> Iterable[str]:
        return self.roles["prepare"][0].nodes


def _output(config: pb.ServerAggregationConfig, aggregate: Aggregate) -> np.ndarray:
    """Returns an intrinsic's result: its total, divided if it is a mean."""
    total, divisor = aggregate.totals[config.output_tensors[0].name], aggregate.count
    if config.intrinsic_uri == intrinsics.WEIGHTED_MEAN:
        weight = config.intrinsic_args[1].input_tensor.name
        divisor = aggregate.totals[intrinsics.WEIGHT_TOTAL + weight].item()
        if divisor == 0:
            raise RoundError(
                f"The weights {weight} add up to zero, so their mean does not exist. "
                "Wait for an upload with a positive weight."
            )
    elif config.intrinsic_uri != intrinsics.MEAN:
        return total
    # In double precision, since float16 cannot hold every count.
    return np.divide(total, divisor, out=np.empty_like(total), dtype=float)
