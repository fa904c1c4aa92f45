"""Gives next the one signature that TFF's compiler takes."""

from typing import Any

from fedbeam.compiler.federated import tff
from fedbeam.compiler.values import unplaced


def standard_next(computation: tff.Computation, preprocess: tff.Computation | None) -> Any:
    """Composes the preprocessing in front, and makes each argument and result one placed value."""
    signature = computation.type_signature
    state_type, data_type = signature.parameter
    if preprocess is None and _is_standard(signature):
        return computation
    raw_type = preprocess.type_signature.parameter if preprocess else unplaced(data_type)

    @tff.federated_computation(
        tff.FederatedType(unplaced(state_type), tff.SERVER),
        tff.FederatedType(raw_type, tff.CLIENTS),
    )
    def standard(state: tff.Value, data: tff.Value) -> tuple[tff.Value, tff.Value]:
        if preprocess:
            data = tff.federated_map(preprocess, data)
        result = computation(_unzipped(state, state_type), _unzipped(data, data_type))
        return _zipped(result[0]), _zipped(result[1])

    return standard


def _is_standard(signature: tff.FunctionType) -> bool:
    return isinstance(signature.result, tff.StructType) and all(
        isinstance(part, tff.FederatedType) for part in [*signature.parameter, *signature.result]
    )


def _unzipped(value: tff.Value, wanted: tff.Type) -> Any:
    if not isinstance(wanted, tff.StructType):
        return value
    fields = enumerate(tff.structure.iter_elements(wanted))
    return tff.structure.Struct(
        [(name, _unzipped(value[index], field)) for index, (name, field) in fields]
    )


def _zipped(value: tff.Value) -> tff.Value:
    found = value.type_signature
    if isinstance(found, tff.FederatedType):
        return value
    if not len(found):
        return tff.federated_value((), tff.SERVER)
    fields = enumerate(tff.structure.iter_elements(found))
    return tff.federated_zip(
        tff.structure.Struct([(name, _zipped(value[index])) for index, (name, _) in fields])
    )
