"""Decides whether a plan can run, and describes it. Imports TensorFlow if it has a graph."""

import dataclasses

from fedbeam.checkpoints import TensorSpec
from fedbeam.checkpoints.tensors import require_specs
from fedbeam.checkpoints.writer import MAX_TENSOR_BYTES
from fedbeam.compression import gunzip
from fedbeam.engine.graphs.graph import Graph
from fedbeam.engine.graphs.noise import Noise
from fedbeam.engine.graphs.portability import require_portable
from fedbeam.engine.graphs.select import SERVE_SLICES
from fedbeam.engine.plans.base import Plan, refusals
from fedbeam.errors import CheckpointError, DataError, PlanError
from fedbeam.formats.update import open_upload
from fedbeam.privacy.seeds import Seed
from fedbeam.protos.graphs_pb2 import GraphDef


@dataclasses.dataclass(frozen=True)
class PlanReport:
    """What `fedbeam check` says of a plan."""

    phases: list[str]
    phase: str
    """The one that is described, and that runs."""
    path: str
    """"fast" or "graph"."""
    path_reason: str
    update_tensors: dict[str, str]
    update_bytes: int
    upload_limit: int
    state_tensors: dict[str, str]
    metrics: list[str]
    noise: Noise
    replayable: bool
    secure_sums: dict[str, str]
    """For each tensor, its bound."""
    select: bool


def check_plan(plan: Plan) -> PlanReport:
    """Returns a description of the plan, or raises PlanError if it cannot run."""
    graphs = {graph for graph, _ in plan.roles.values() if graph.nodes}
    with refusals(plan.name):
        client = Graph(GraphDef.FromString(plan.message.client_graph_bytes.value))
        for graph in graphs:
            _check_ops(graph)
    require_portable(client, f"{plan.name} cannot run: its client graph")
    for graph in graphs:
        require_portable(graph, f"{plan.name} cannot run: its server graph")
    aggregation, state = plan.aggregation, plan.state
    with refusals(plan.name):
        for spec in [*aggregation.inputs.values(), *state.values()]:
            if spec.known_bytes > MAX_TENSOR_BYTES:
                raise PlanError(f"{spec.name} is {spec.type}, over the 2 GiB limit for one tensor")
    for role, (graph, _) in plan.roles.items():
        if graph.nodes and (role != "shard" or aggregation.graph_reason):
            with plan.runner(role).session(Seed.draw()):
                pass  # TensorFlow could load it.
    return PlanReport(
        phases=plan.phases,
        phase=plan.phase,
        path="graph" if aggregation.graph_reason else "fast",
        path_reason=aggregation.graph_reason or plan.fast_reason,
        update_tensors=_types(aggregation.inputs),
        update_bytes=aggregation.update_bytes,
        upload_limit=aggregation.upload_limit,
        state_tensors=_types(plan.state),
        metrics=list(plan.metrics),
        noise=plan.noise,
        replayable=plan.replayable,
        secure_sums={
            each.source.name: f"{each.secure.kind} {each.secure.parameter}"
            for each in aggregation.accumulators
            if each.secure
        },
        select=any(SERVE_SLICES in graph.ops for graph, _ in plan.roles.values()),
    )


def check_savepoint(plan: Plan, data: bytes, name: str) -> bytes:
    """Returns the savepoint without any gzip, or raises if it does not fit the plan."""
    try:
        savepoint = bytes(gunzip(data))
        if plan.state:
            require_specs(open_upload(savepoint).specs, plan.state.values())
    except DataError as error:
        raise CheckpointError(
            f"{name} does not fit the plan: {error}. Use the initial checkpoint that was made "
            "with this plan, or a savepoint of one of its runs."
        ) from None
    return savepoint


def _check_ops(graph: Graph) -> None:
    from fedbeam.compat.tensorflow import op_definition
    from fedbeam.engine.graphs.callbacks import APPENDING_OPS

    ops = graph.ops - {SERVE_SLICES, *APPENDING_OPS, *graph.functions}
    if unknown := sorted(op for op in ops if not op_definition(op).name):
        raise PlanError(f"its server graph uses unknown custom ops: {', '.join(unknown)}")


def _types(specs: dict[str, TensorSpec]) -> dict[str, str]:
    return {name: spec.type for name, spec in specs.items()}
