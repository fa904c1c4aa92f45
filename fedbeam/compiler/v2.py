"""Builds a V2 server phase from a DistributeAggregateForm."""

import dataclasses
import re
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from fedbeam.compiler import graphs
from fedbeam.compiler.checks import result_types
from fedbeam.compiler.client import ClientWork
from fedbeam.compiler.federated import tff
from fedbeam.compiler.graphs import as_local, inline, spec_message, tensor_message
from fedbeam.compiler.values import METRICS, STATE, leaves, tensor_specs, unplaced
from fedbeam.engine.intrinsics import PLAIN, SECURE, WEIGHTED_MEAN
from fedbeam.errors import PlanError
from fedbeam.protos import plan_pb2

Form: TypeAlias = tff.backends.mapreduce.DistributeAggregateForm


_INTERMEDIATE_STATE = "intermediate_state"

_OF_TWO_ARGUMENTS = (WEIGHTED_MEAN, *SECURE)

Specs = dict[str, tf.TensorSpec]


_Argument = plan_pb2.ServerAggregationConfig.IntrinsicArg


@dataclasses.dataclass(frozen=True)
class _Routes:
    """A form's broadcasts and aggregations, as routes between named tensors."""

    broadcast_inputs: Specs
    broadcast_sources: dict[str, str]  # For each tensor of the client init, its broadcast input.
    client_init: Specs
    update: Specs
    secure: list[str]
    intermediate_state: Specs
    # An aggregation has no field for a constant, so these join the intermediate state.
    literals: dict[str, np.ndarray]
    aggregations: list[plan_pb2.ServerAggregationConfig]
    aggregate: Specs


def add_v2_server(plan: plan_pb2.Plan, form: Form) -> ClientWork:
    """Adds the server's side to the plan, and returns the clients' side."""
    state = tensor_specs(form.type_signature.parameter[0], STATE)
    metrics = tensor_specs(result_types(form.type_signature)[1], METRICS)
    for name in metrics:
        if not re.fullmatch(r"[\w./-]*[\w.-]", name, re.ASCII):
            raise PlanError(
                f"A V2 plan names a graph node after each metric, so {name!r} may hold only ASCII "
                "letters, digits, '_', '.' and '-'. Rename the metric, or use the phase v1."
            )
    routes = _read_routes(form)
    plan.phase[0].server_phase_v2.aggregations.extend(routes.aggregations)
    _add_prepare(plan, form, state, routes)
    _add_result(plan, form, state, metrics, routes)
    return ClientWork(as_local(form.client_work), routes.client_init, routes.update, routes.secure)


def _add_prepare(plan: plan_pb2.Plan, form: Form, state: Specs, routes: _Routes) -> None:
    phase = plan.phase[0].server_phase_v2
    if not (routes.client_init or routes.intermediate_state or routes.literals):
        return
    with tf.Graph().as_default() as graph:
        paths = state_path, client_path, intermediate_path = _paths(
            "server_state_input", "server_prepare_output", "server_intermediate_state_output"
        )
        results = inline(
            as_local(form.server_prepare), graphs.restore(state_path, state), "prepare"
        )
        names = [*routes.broadcast_inputs, *routes.intermediate_state]
        prepared = dict(zip(names, results, strict=True))
        prepared |= {name: tf.constant(value) for name, value in routes.literals.items()}
        sent = {name: prepared[source] for name, source in routes.broadcast_sources.items()}
        kept = {name: prepared[name] for name in prepared if name.startswith(_INTERMEDIATE_STATE)}
        targets = [
            *graphs.save(client_path, sent, "save_prepared_values_tensors"),
            *graphs.save(intermediate_path, kept, "save_intermediate_state_values_tensors"),
        ]
    spec, router = phase.tensorflow_spec_prepare, phase.prepare_router
    spec.input_tensor_specs.extend(map(tensor_message, paths))
    spec.target_node_names.extend(targets)
    router.prepare_server_state_input_filepath_tensor_name = state_path.name
    router.prepare_output_filepath_tensor_name = client_path.name
    router.prepare_intermediate_state_output_filepath_tensor_name = intermediate_path.name
    plan.server_graph_prepare_bytes.CopyFrom(graphs.packed_for(graph, spec))


def _add_result(
    plan: plan_pb2.Plan,
    form: Form,
    state: Specs,
    metrics: Specs,
    routes: _Routes,
) -> None:
    phase = plan.phase[0].server_phase_v2
    spec, router = phase.tensorflow_spec_result, phase.result_router
    with tf.Graph().as_default() as graph:
        paths = intermediate_path, aggregate_path, state_path = _paths(
            "server_intermediate_state_input", "aggregate_result_input", "server_state_output"
        )
        arguments = [
            *graphs.restore(intermediate_path, routes.intermediate_state),
            *graphs.restore(aggregate_path, routes.aggregate),
        ]
        results = inline(as_local(form.server_result), arguments, "result")
        saved = dict(zip([*state, *metrics], results, strict=True))
        spec.target_node_names.extend(graphs.save(state_path, saved, "save_server_state_tensors"))
        for name, metric in metrics.items():
            tensor = graphs.output(saved[name], STATE + name.removeprefix(METRICS))
            spec.output_tensor_specs.append(tensor_message(tensor, metric.shape))
    spec.input_tensor_specs.extend(map(tensor_message, paths))
    router.result_intermediate_state_input_filepath_tensor_name = intermediate_path.name
    router.result_aggregate_result_input_filepath_tensor_name = aggregate_path.name
    router.result_server_state_output_filepath_tensor_name = state_path.name
    plan.server_graph_result_bytes.CopyFrom(graphs.packed_for(graph, spec))


def _paths(*names: str) -> list[tf.Tensor]:
    return [graphs.string_input(f"{name}_filepath") for name in names]


def check_has_v2_name(uri: str) -> None:
    if uri not in (*PLAIN, *_OF_TWO_ARGUMENTS):
        raise PlanError(
            f"next uses {uri}, and a V2 plan has only sums, means, minima, maxima and secure "
            "sums. Use the phase v1."
        )


def _read_routes(form: Form) -> _Routes:
    broadcast_type, state_type = form.server_prepare.type_signature.result
    update_type = form.client_work.type_signature.result
    state, update = (
        tensor_specs(state_type, _INTERMEDIATE_STATE),
        tensor_specs(update_type, "update"),
    )
    literals: dict[str, np.ndarray] = {}

    client_init = tensor_specs(form.server_to_client_broadcast.type_signature.result, "client")
    parameter = _names(broadcast_type, "broadcast")
    sources = [
        name
        for call in _calls(form.server_to_client_broadcast)
        for name in tf.nest.flatten(_resolve(call.argument, parameter, literals))
    ]

    def argument(name: str) -> plan_pb2.ServerAggregationConfig.IntrinsicArg:
        if name in update:
            return _Argument(input_tensor=spec_message(update[name], name))
        spec = state[name] if name in state else tf.TensorSpec((), literals[name].dtype)
        return _Argument(state_tensor=spec_message(spec, name))

    aggregate: Specs = {}
    aggregations, secure = [], []
    parameter = [_names(state_type, _INTERMEDIATE_STATE), _names(update_type, "update")]
    for index, call in enumerate(_calls(form.client_to_server_aggregation)):
        uri = call.function.uri
        check_has_v2_name(uri)
        given = _resolve(call.argument, parameter, literals)
        rows = (
            _paired(*given)
            if uri in _OF_TWO_ARGUMENTS
            else [[name] for name in tf.nest.flatten(given)]
        )
        outputs = tensor_specs(call.type_signature, f"intermediate_update/0/{index}")
        aggregate |= outputs
        for row, (name, spec) in zip(rows, outputs.items(), strict=True):
            aggregations.append(
                plan_pb2.ServerAggregationConfig(
                    intrinsic_uri=uri,
                    intrinsic_args=[argument(name) for name in row],
                    output_tensors=[spec_message(spec, name)],
                )
            )
            if uri in SECURE and row[0] not in secure:
                secure.append(row[0])
    return _Routes(
        broadcast_inputs=tensor_specs(broadcast_type, "broadcast"),
        broadcast_sources=dict(zip(client_init, sources, strict=True)),
        client_init=client_init,
        update=update,
        secure=secure,
        intermediate_state=state,
        literals=literals,
        aggregations=aggregations,
        aggregate=aggregate,
    )


def _calls(computation: tff.Computation) -> list[tff.framework.Call]:
    return [call for _, call in computation.to_building_block().result.locals]


def _names(tff_type: tff.Type, prefix: str) -> Any:
    """Returns the tensors' names, nested as the type is."""
    names = iter(name for name, _ in leaves(tff_type, prefix))

    def nest(part: tff.Type) -> Any:
        return [nest(field) for field in part] if isinstance(part, tff.StructType) else next(names)

    return nest(unplaced(tff_type))


def _resolve(block: Any, parameter: Any, literals: dict[str, np.ndarray]) -> Any:
    """Returns the names that an argument picks. The form allows only selections and literals."""
    if isinstance(block, tff.framework.Reference):
        return parameter
    if isinstance(block, tff.framework.Selection):
        return _resolve(block.source, parameter, literals)[block.as_index()]
    if isinstance(block, tff.framework.Literal):
        name = f"{_INTERMEDIATE_STATE}/literal/{len(literals)}"
        literals[name] = np.asarray(block.value, block.type_signature.dtype).reshape(())
        return name
    return [_resolve(field, parameter, literals) for field in block]


def _paired(values: Any, parameters: Any) -> list[list[str]]:
    """Returns each value with its weight or bound, of which one may stand for a whole struct."""
    if isinstance(parameters, str):
        return [[value, parameters] for value in tf.nest.flatten(values)]
    return [row for pair in zip(values, parameters, strict=True) for row in _paired(*pair)]
