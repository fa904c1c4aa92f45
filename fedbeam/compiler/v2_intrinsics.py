"""Reads a DistributeAggregateForm's broadcasts and aggregations as routes between named tensors."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.compiler.federated import tff
from fedbeam.compiler.plan_parts import spec_message
from fedbeam.compiler.values import leaves, tensor_specs, unplaced
from fedbeam.errors import PlanError
from fedbeam.protos import plan_pb2

INTERMEDIATE_STATE = "intermediate_state"

_SECURE = ("federated_secure_sum", "federated_secure_sum_bitwidth", "federated_secure_modular_sum")
_OF_ONE_ARGUMENT = ("federated_sum", "federated_mean", "federated_min", "federated_max")
_OF_TWO_ARGUMENTS = ("federated_weighted_mean", *_SECURE)

Specs = dict[str, tf.TensorSpec]


@dataclasses.dataclass(frozen=True)
class Intrinsics:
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


def check_has_v2_name(uri: str) -> None:
    if uri not in _OF_ONE_ARGUMENT + _OF_TWO_ARGUMENTS:
        raise PlanError(
            f"next uses {uri}, and a V2 plan has only sums, means, minima, maxima and secure "
            "sums. Use the phase v1."
        )


def read_intrinsics(form: tff.backends.mapreduce.DistributeAggregateForm) -> Intrinsics:
    broadcast_type, state_type = form.server_prepare.type_signature.result
    update_type = form.client_work.type_signature.result
    state, update = (
        tensor_specs(state_type, INTERMEDIATE_STATE),
        tensor_specs(update_type, "update"),
    )
    literals: dict[str, np.ndarray] = {}

    client_init = tensor_specs(form.server_to_client_broadcast.type_signature.result, "client")
    parameter = _names(broadcast_type, "broadcast")
    sources = [
        name
        for call in _calls(form.server_to_client_broadcast)
        for name in _flat(_resolve(call.argument, parameter, literals))
    ]

    def argument(name: str) -> plan_pb2.ServerAggregationConfig.IntrinsicArg:
        if name in update:
            return _Argument(input_tensor=spec_message(update[name], name))
        spec = state[name] if name in state else tf.TensorSpec((), literals[name].dtype)
        return _Argument(state_tensor=spec_message(spec, name))

    aggregate: Specs = {}
    aggregations, secure = [], []
    parameter = [_names(state_type, INTERMEDIATE_STATE), _names(update_type, "update")]
    for index, call in enumerate(_calls(form.client_to_server_aggregation)):
        uri = call.function.uri
        check_has_v2_name(uri)
        given = _resolve(call.argument, parameter, literals)
        rows = _paired(*given) if uri in _OF_TWO_ARGUMENTS else [[name] for name in _flat(given)]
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
            if uri in _SECURE and row[0] not in secure:
                secure.append(row[0])
    return Intrinsics(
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


_Argument = plan_pb2.ServerAggregationConfig.IntrinsicArg


def _calls(computation: tff.Computation) -> list[tff.framework.Call]:
    return [call for _, call in computation.to_building_block().result.locals]


def _names(tff_type: tff.Type, prefix: str) -> Any:
    """The tensors' names, nested as the type is."""
    names = iter(name for name, _ in leaves(tff_type, prefix))

    def nest(part: tff.Type) -> Any:
        return [nest(field) for field in part] if isinstance(part, tff.StructType) else next(names)

    return nest(unplaced(tff_type))


def _resolve(block: Any, parameter: Any, literals: dict[str, np.ndarray]) -> Any:
    """The names that an argument picks. The form allows only selections and literals here."""
    if isinstance(block, tff.framework.Reference):
        return parameter
    if isinstance(block, tff.framework.Selection):
        return _resolve(block.source, parameter, literals)[block.as_index()]
    if isinstance(block, tff.framework.Literal):
        name = f"{INTERMEDIATE_STATE}/literal/{len(literals)}"
        literals[name] = np.asarray(block.value, block.type_signature.dtype).reshape(())
        return name
    return [_resolve(field, parameter, literals) for field in block]


def _flat(names: Any) -> list[str]:
    return tf.nest.flatten(names)


def _paired(values: Any, parameters: Any) -> list[list[str]]:
    """One weight or bound may stand for a whole struct of values."""
    if isinstance(parameters, str):
        return [[value, parameters] for value in _flat(values)]
    return [row for pair in zip(values, parameters, strict=True) for row in _paired(*pair)]
