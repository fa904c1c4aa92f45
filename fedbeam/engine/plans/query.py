"""An analytics plan: a V2 phase whose intrinsics make tables, and whose graphs may be absent.

With no result graph, a round's savepoint is an FCv1 file. It holds the result, and beside it the
tensors that the next round's parameters come from.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection

from fedbeam import checkpoints
from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.compression import Buffer
from fedbeam.engine.aggregation import Aggregation
from fedbeam.engine.aggregators import Aggregate
from fedbeam.engine.graphs.noise import Noise
from fedbeam.engine.plans.base import refusals
from fedbeam.engine.plans.v2 import V2Plan
from fedbeam.engine.queries.query import PRIVATE_GROUP_BY, Query, read_query
from fedbeam.engine.server_step import StartingState, State, StepResult
from fedbeam.errors import PlanError
from fedbeam.formats import columns, fcv1
from fedbeam.formats.update import open_upload, read_tensors
from fedbeam.privacy.seeds import Seed


class QueryPlan(V2Plan):
    """A plan whose devices run a query. Without graphs, it never imports TensorFlow."""

    fast_reason = "analytics, grouped with Arrow"
    is_analytics = True

    @functools.cached_property
    def form(self) -> Query:
        """Its tables, without their parameters."""
        with refusals(self.name):
            query = read_query(self._phase.aggregations)
            for spec in query.outputs.values() if self.has_result_graph else ():
                if spec.dtype.kind == "u":
                    raise PlanError(f"its result graph cannot read {spec.name}, which is uint64")
        return query

    def query(self, intermediate: Buffer) -> Query:
        """Returns its tables, with the parameters in a round's intermediate state."""
        names = self.form.parameters
        with refusals(self.name):
            parameters = _pick(intermediate, names)
        try:
            return read_query(self._phase.aggregations, parameters)
        except PlanError as error:
            raise PlanError(
                f"{self.name} cannot run: {error}. Correct that in its checkpoint or with --set."
            ) from None

    @property
    def has_result_graph(self) -> bool:
        return bool(self.roles["server"][0].nodes)

    @functools.cached_property
    def state(self) -> dict[str, TensorSpec]:
        return super().state if self.has_prepare_graph else self.form.parameters

    @functools.cached_property
    def noise(self) -> Noise:
        is_private = any(table.intrinsic == PRIVATE_GROUP_BY for table in self.form.tables)
        return self._graph_noise | Noise(secret=(PRIVATE_GROUP_BY,) if is_private else ())

    def adds_noise(self, intermediate: Buffer) -> bool:
        return bool(self._graph_noise) or self.query(intermediate).has_noise

    def versions(self) -> dict[str, str]:
        return super().versions() if self.has_prepare_graph or self.has_result_graph else {}

    def warm_up(self) -> None:
        if self.has_result_graph:
            super().warm_up()

    def apply(self, state: StartingState, aggregate: Aggregate, seed: Seed) -> StepResult:
        if self.has_result_graph:
            step = super().apply(state, aggregate, seed)
            if self.has_prepare_graph:
                return step
            # The savepoint is the next intermediate state, so it keeps what the graph left out.
            old, new = (read_tensors(s) if s else {} for s in (state.savepoint, step.savepoint))
            both = {**old, **new, **_pick(state.savepoint, self.state)}
            return dataclasses.replace(step, savepoint=checkpoints.encode(both))
        kept = _pick(state.savepoint, self.state)
        records = itertools.chain(
            fcv1.Report.of(kept).records(kept), columns.drain(aggregate.totals)
        )
        return StepResult(fcv1.join(records), {}, None)

    def _prepare(self, savepoint: bytes, seed: Seed) -> State:
        own = savepoint
        if not self.has_result_graph or savepoint.startswith(fcv1.MAGIC):
            own = checkpoints.encode(_pick(savepoint, self.state))
        prepared = State(own, intermediate=own)
        if self.has_prepare_graph:
            prepared = super()._prepare(own, seed)
        self.query(prepared.intermediate or b"")  # Wrong parameters stop a run before it starts.
        return dataclasses.replace(prepared, savepoint=savepoint)

    def _encode(self, aggregate: Aggregate) -> bytes:
        return checkpoints.encode({n: columns.to_array(c) for n, c in aggregate.totals.items()})

    def _analyse(self) -> Aggregation:
        return Aggregation(read_query(self._phase.aggregations).inputs, ())

    @property
    def has_prepare_graph(self) -> bool:
        return bool(self.roles["prepare"][0].nodes)

    @functools.cached_property
    def _graph_noise(self) -> Noise:
        roles = (role for role, (graph, _) in self.roles.items() if graph.nodes)
        return functools.reduce(Noise.__or__, (self.runner(role).noise for role in roles), Noise())


def _pick(file: Buffer, names: Collection[str]) -> Tensors:
    """Returns those of these tensors that a file has, and decodes no other."""
    if not (names and file):
        return {}
    found = open_upload(file)
    return {name: found.tensor(name) for name in names if name in found.specs}
