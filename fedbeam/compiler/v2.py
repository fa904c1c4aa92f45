"""Builds a V2 server phase from a DistributeAggregateForm."""

import re
from collections.abc import Mapping
from typing import TypeAlias

import tensorflow as tf

from fedbeam.compiler import graph_io
from fedbeam.compiler.checks import result_types
from fedbeam.compiler.client_graph import ClientWork
from fedbeam.compiler.federated import tff
from fedbeam.compiler.inlining import as_local, inline
from fedbeam.compiler.plan_parts import tensor_message
from fedbeam.compiler.v2_intrinsics import INTERMEDIATE_STATE, Intrinsics, read_intrinsics
from fedbeam.compiler.values import METRICS, STATE, tensor_specs
from fedbeam.errors import PlanError
from fedbeam.protos import plan_pb2

Form: TypeAlias = tff.backends.mapreduce.DistributeAggregateForm


def add_v2_server(plan: plan_pb2.Plan, form: Form) -> ClientWork:
    """Adds the server's side to the plan, and gives the clients' side."""
    state = tensor_specs(form.type_signature.parameter[0], STATE)
    metrics = tensor_specs(result_types(form.type_signature)[1], METRICS)
    for name in metrics:
        if not re.fullmatch(r"[\w./-]*[\w.-]", name, re.ASCII):
            raise PlanError(
                f"A V2 plan names a graph node after each metric, so {name!r} may hold only ASCII "
                "letters, digits, '_', '.' and '-'. Rename the metric, or use the phase v1."
            )
    intrinsics = read_intrinsics(form)
    plan.phase[0].server_phase_v2.aggregations.extend(intrinsics.aggregations)
    _add_prepare(plan, form, state, intrinsics)
    _add_result(plan, form, state, metrics, intrinsics)
    return ClientWork(
        as_local(form.client_work), intrinsics.client_init, intrinsics.update, intrinsics.secure
    )


def _add_prepare(
    plan: plan_pb2.Plan, form: Form, state: Mapping[str, tf.TensorSpec], intrinsics: Intrinsics
) -> None:
    phase = plan.phase[0].server_phase_v2
    if not (intrinsics.client_init or intrinsics.intermediate_state or intrinsics.literals):
        return
    with tf.Graph().as_default() as graph:
        paths = state_path, client_path, intermediate_path = _paths(
            "server_state_input", "server_prepare_output", "server_intermediate_state_output"
        )
        results = inline(
            as_local(form.server_prepare), graph_io.restore(state_path, state), "prepare"
        )
        names = [*intrinsics.broadcast_inputs, *intrinsics.intermediate_state]
        prepared = dict(zip(names, results, strict=True))
        prepared |= {name: tf.constant(value) for name, value in intrinsics.literals.items()}
        sent = {name: prepared[source] for name, source in intrinsics.broadcast_sources.items()}
        kept = {name: prepared[name] for name in prepared if name.startswith(INTERMEDIATE_STATE)}
        targets = [
            *graph_io.save(client_path, sent, "save_prepared_values_tensors"),
            *graph_io.save(intermediate_path, kept, "save_intermediate_state_values_tensors"),
        ]
    spec, router = phase.tensorflow_spec_prepare, phase.prepare_router
    spec.input_tensor_specs.extend(map(tensor_message, paths))
    spec.target_node_names.extend(targets)
    router.prepare_server_state_input_filepath_tensor_name = state_path.name
    router.prepare_output_filepath_tensor_name = client_path.name
    router.prepare_intermediate_state_output_filepath_tensor_name = intermediate_path.name
    plan.server_graph_prepare_bytes.CopyFrom(graph_io.packed_for(graph, spec))


def _add_result(
    plan: plan_pb2.Plan,
    form: Form,
    state: Mapping[str, tf.TensorSpec],
    metrics: Mapping[str, tf.TensorSpec],
    intrinsics: Intrinsics,
) -> None:
    phase = plan.phase[0].server_phase_v2
    spec, router = phase.tensorflow_spec_result, phase.result_router
    with tf.Graph().as_default() as graph:
        paths = intermediate_path, aggregate_path, state_path = _paths(
            "server_intermediate_state_input", "aggregate_result_input", "server_state_output"
        )
        arguments = [
            *graph_io.restore(intermediate_path, intrinsics.intermediate_state),
            *graph_io.restore(aggregate_path, intrinsics.aggregate),
        ]
        results = inline(as_local(form.server_result), arguments, "result")
        saved = dict(zip([*state, *metrics], results, strict=True))
        spec.target_node_names.extend(graph_io.save(state_path, saved, "save_server_state_tensors"))
        for name, metric in metrics.items():
            tensor = graph_io.output(saved[name], STATE + name.removeprefix(METRICS))
            spec.output_tensor_specs.append(tensor_message(tensor, metric.shape))
    spec.input_tensor_specs.extend(map(tensor_message, paths))
    router.result_intermediate_state_input_filepath_tensor_name = intermediate_path.name
    router.result_aggregate_result_input_filepath_tensor_name = aggregate_path.name
    router.result_server_state_output_filepath_tensor_name = state_path.name
    plan.server_graph_result_bytes.CopyFrom(graph_io.packed_for(graph, spec))


def _paths(*names: str) -> list[tf.Tensor]:
    return [graph_io.string_input(f"{name}_filepath") for name in names]
