"""From a TFF process to a plan and its initial checkpoint."""

from collections.abc import Callable
from typing import Any

from fedbeam import checkpoints
from fedbeam.compiler.checks import check_next, is_one_shot, parts_of, refusing
from fedbeam.compiler.client import (
    ClientWork,
    Selectors,
    add_client,
    add_tflite_graph,
    as_preprocessing,
    example_selectors,
)
from fedbeam.compiler.compiled import CompiledPlan
from fedbeam.compiler.draws import check_draws_are_placed, split_off_draws
from fedbeam.compiler.federated import WITHOUT_GRAPPLER, tff
from fedbeam.compiler.process import (
    DistributeAggregateForm,
    MapReduceForm,
    deserialized,
    initial_tensors,
    next_and_initial,
    standard_next,
    with_empty_state,
)
from fedbeam.compiler.review import review
from fedbeam.compiler.v1 import add_v1_server
from fedbeam.compiler.v2 import add_v2_server, check_has_v2_name
from fedbeam.compiler.xla import holds_jax, without_jax
from fedbeam.errors import PlanError, UsageError
from fedbeam.protos import plan_pb2
from fedbeam.storage import Location

_mapreduce = tff.backends.mapreduce


def compile_plan(
    *source: Any,
    out: Location | None = None,
    phase: str | None = None,
    preprocess: Callable[..., Any] | None = None,
    selectors: Selectors = None,
    tflite: bool = True,
) -> CompiledPlan:
    """Returns the plan and the initial checkpoint of a TFF process.

    Args:
        source: A process, `initialize, next`, `form, initial_state`, a computation of client data
            alone, or a function that gives one of these.
        out: A folder in which to write plan.pb and initial.ckpt.
        phase: "v1" or "v2". By default V2 where the computation allows it, else V1.
        preprocess: Turns a dataset of serialized examples into next's client data.
        selectors: A collection URI or ExampleSelector for each client dataset.
        tflite: Whether to add the client graph for Android devices.

    Raises:
        PlanError: The process cannot be a plan, or its code failed.
        UsageError: There is no such phase.
    """
    next_round, initial = next_and_initial(source[0] if len(source) == 1 else source)
    computation = _as_computation(next_round)
    check_next(computation)
    tensors = initial_tensors(initial, computation.type_signature.parameter[0])
    plan = compile_next(
        next_round, phase=phase, preprocess=preprocess, selectors=selectors, tflite=tflite
    )
    compiled = CompiledPlan(plan, checkpoints.encode(tensors))
    if out is not None:
        compiled.save(out)
    return compiled


def compile_next(
    next_round: Any,
    *,
    phase: str | None = None,
    preprocess: Callable[..., Any] | None = None,
    selectors: Selectors = None,
    tflite: bool = True,
) -> plan_pb2.Plan:
    """Returns the plan alone, for a next computation or a form of one.

    The other arguments, and the errors, are those of `compile_plan`.
    """
    if phase not in (None, "v1", "v2"):
        raise UsageError(f"There is no phase {phase!r}. Choose v1 or v2.")
    computation = _as_computation(next_round)
    check_next(computation)
    if preprocess is not None:
        data_type = computation.type_signature.parameter[1]
        preprocess = as_preprocessing(deserialized(preprocess), data_type)
        next_round = None
    computation = standard_next(computation, preprocess)
    if holds_jax(computation):
        computation, next_round = without_jax(computation), None
    check_draws_are_placed(computation)
    chosen = example_selectors(computation.type_signature.parameter[1], selectors)
    try:
        plan, work = _server_side(computation, next_round, phase or "v2")
    except PlanError:
        if phase:
            raise
        plan, work = _server_side(computation, next_round, "v1")
    add_client(plan, work, chosen)
    review(plan)
    if tflite:
        add_tflite_graph(plan)
    return plan


def _as_computation(next_round: Any) -> tff.Computation:
    if isinstance(next_round, MapReduceForm):
        return _mapreduce.get_computation_for_map_reduce_form(next_round)
    if isinstance(next_round, DistributeAggregateForm):
        return _mapreduce.get_computation_for_distribute_aggregate_form(next_round)
    computation = deserialized(next_round)
    return with_empty_state(computation) if is_one_shot(computation) else computation


def _server_side(
    computation: tff.Computation, given: Any, phase: str
) -> tuple[plan_pb2.Plan, ClientWork]:
    """Returns a plan with its server phase, and the clients' work.

    A form that the user gave is used as it is, so that its positions name the tensors.
    """
    plan = plan_pb2.Plan(version=1, phase=[plan_pb2.Plan.Phase()])
    remedy = (
        "Keep to one trip: broadcast, map TensorFlow computations, aggregate, update the state."
    )
    with refusing(f"TFF cannot make a {phase.upper()} plan of next", remedy):
        if phase == "v1":
            if isinstance(given, MapReduceForm):
                return plan, add_v1_server(plan, given, given.type_signature)
            split = split_off_draws(computation)
            form = _mapreduce.get_map_reduce_form_for_computation(
                split.rest if split else computation, WITHOUT_GRAPPLER
            )
            draw = split.draw if split else None
            return plan, add_v1_server(plan, form, computation.type_signature, draw)
        for intrinsic in parts_of(computation.to_building_block(), tff.framework.Intrinsic):
            if intrinsic.intrinsic_def().aggregation_kind:
                check_has_v2_name(intrinsic.uri)
        if not isinstance(given, DistributeAggregateForm):
            given = _mapreduce.get_distribute_aggregate_form_for_computation(computation)
        return plan, add_v2_server(plan, given)
