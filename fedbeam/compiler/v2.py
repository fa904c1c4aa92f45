"""Builds a V2 server phase from a DistributeAggregateForm."""

import re
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from fedbeam.compiler import graphs
from fedbeam.compiler.client import ClientWork
from fedbeam.compiler.federated import tff
from fedbeam.compiler.graphs import as_local, inline, spec_message, tensor_message
from fedbeam.compiler.values import METRICS, STATE, nested_names, paired, tensor_specs, unplaced
from fedbeam.engine.intrinsics import PLAIN, SECURE, WEIGHTED_MEAN
from fedbeam.errors import PlanError
from fedbeam.protos import plan_pb2

Form: TypeAlias = tff.backends.mapreduce.DistributeAggregateForm
Specs = dict[str, tf.TensorSpec]
_Argument: TypeAlias = plan_pb2.ServerAggregationConfig.IntrinsicArg

_INTERMEDIATE_STATE = "intermediate_state"
_OF_TWO_ARGUMENTS = (WEIGHTED_MEAN, *SECURE)


def add_v2_server(plan: plan_pb2.Plan, form: Form) -> ClientWork:
    """Adds the server's side to the plan, and returns the clients' side."""
    state = tensor_specs(form.type_signature.parameter[0], STATE)
    metrics = tensor_specs(unplaced(form.type_signature.result)[1], METRICS)
    for name in metrics:
        if not re.fullmatch(r"[\w./-]*[\w.-]", name, re.ASCII):
            raise PlanError(
                f"A V2 plan names a graph node after each metric, so {name!r} may hold only ASCII "
                "letters, digits, '_', '.' and '-'. Rename the metric, or use the phase v1."
            )
    routes = _Routes(form)
    plan.phase[0].server_phase_v2.aggregations.extend(routes.aggregations)
    _add_prepare(plan, form, state, routes)
    _add_result(plan, form, state, metrics, routes)
    return ClientWork(as_local(form.client_work), routes.client_init, routes.update, routes.secure)


def _add_prepare(plan: plan_pb2.Plan, form: Form, state: Specs, routes: "_Routes") -> None:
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
    plan.server_graph_prepare_bytes.Pack(graphs.needed_part(graph, spec), deterministic=True)


def _add_result(
    plan: plan_pb2.Plan, form: Form, state: Specs, metrics: Specs, routes: "_Routes"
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
    plan.server_graph_result_bytes.Pack(graphs.needed_part(graph, spec), deterministic=True)


def _paths(*names: str) -> list[tf.Tensor]:
    return [graphs.string_input(f"{name}_filepath") for name in names]


def check_has_v2_name(uri: str) -> None:
    if uri not in (*PLAIN, *_OF_TWO_ARGUMENTS):
        raise PlanError(
            f"next uses {uri}, and a V2 plan has only sums, means, minima, maxima and secure "
            "sums. Use the phase v1."
        )


class _Routes:
    """A form's broadcasts and aggregations, as routes between named tensors."""

    def __init__(self, form: Form) -> None:
        broadcast_type, state_type = form.server_prepare.type_signature.result
        update_type = form.client_work.type_signature.result
        broadcast = form.server_to_client_broadcast
        self.intermediate_state = tensor_specs(state_type, _INTERMEDIATE_STATE)
        self.update = tensor_specs(update_type, "update")
        self.client_init = tensor_specs(broadcast.type_signature.result, "client")
        self.broadcast_inputs = tensor_specs(broadcast_type, "broadcast")
        # An aggregation has no field for a constant, so these join the intermediate state.
        self.literals: dict[str, np.ndarray] = {}

        parameter = nested_names(broadcast_type, "broadcast")
        sources = [self._resolve(call.argument, parameter) for call in _calls(broadcast)]
        # For each tensor of the client init, its broadcast input.
        self.broadcast_sources = dict(zip(self.client_init, tf.nest.flatten(sources), strict=True))

        self.aggregate: Specs = {}
        self.aggregations: list[plan_pb2.ServerAggregationConfig] = []
        self.secure: list[str] = []
        parameter = [
            nested_names(state_type, _INTERMEDIATE_STATE),
            nested_names(update_type, "update"),
        ]
        for index, call in enumerate(_calls(form.client_to_server_aggregation)):
            check_has_v2_name(call.function.uri)
            outputs = tensor_specs(call.type_signature, f"intermediate_update/0/{index}")
            self._add_aggregation(
                call.function.uri, self._resolve(call.argument, parameter), outputs
            )

    def _add_aggregation(self, uri: str, given: Any, outputs: Specs) -> None:
        rows = paired(*given) if uri in _OF_TWO_ARGUMENTS else [[n] for n in tf.nest.flatten(given)]
        self.aggregate |= outputs
        for row, (name, spec) in zip(rows, outputs.items(), strict=True):
            self.aggregations.append(
                plan_pb2.ServerAggregationConfig(
                    intrinsic_uri=uri,
                    intrinsic_args=map(self._argument, row),
                    output_tensors=[spec_message(spec, name)],
                )
            )
            if uri in SECURE and row[0] not in self.secure:
                self.secure.append(row[0])

    def _argument(self, name: str) -> _Argument:
        if name in self.update:
            return _Argument(input_tensor=spec_message(self.update[name], name))
        state = self.intermediate_state
        spec = state[name] if name in state else tf.TensorSpec((), self.literals[name].dtype)
        return _Argument(state_tensor=spec_message(spec, name))

    def _resolve(self, block: Any, parameter: Any) -> Any:
        """Returns the names that an argument picks. A form allows only selections and literals."""
        if isinstance(block, tff.framework.Reference):
            return parameter
        if isinstance(block, tff.framework.Selection):
            return self._resolve(block.source, parameter)[block.as_index()]
        if isinstance(block, tff.framework.Literal):
            name = f"{_INTERMEDIATE_STATE}/literal/{len(self.literals)}"
            self.literals[name] = np.asarray(block.value, block.type_signature.dtype).reshape(())
            return name
        return [self._resolve(field, parameter) for field in block]


def _calls(computation: tff.Computation) -> list[tff.framework.Call]:
    return [call for _, call in computation.to_building_block().result.locals]
