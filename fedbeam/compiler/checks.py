"""Says why a computation cannot be a plan, before TFF's compiler fails on it less clearly."""

import contextlib
from collections.abc import Iterator
from typing import TypeAlias

from fedbeam.compiler.federated import tff
from fedbeam.compiler.values import METRICS, STATE, tensor_specs, unplaced
from fedbeam.errors import FedbeamError, PlanError
from fedbeam.user_code import explain_error

_SIGNATURE = "(state@SERVER, data@CLIENTS) -> (state@SERVER, metrics@SERVER)"

Block: TypeAlias = tff.framework.ComputationBuildingBlock


def check_next(computation: tff.Computation) -> None:
    """Raises a PlanError unless the computation has the form of one round."""
    _check_signature(computation.type_signature)
    block = tff.framework.to_call_dominant(computation.to_building_block())
    intrinsics = list(parts_of(block, tff.framework.Intrinsic))
    for intrinsic in intrinsics:
        if intrinsic.uri.endswith("_select"):
            raise PlanError(
                f"next uses tff.{intrinsic.uri}, which TFF cannot compile for a plan. "
                "Broadcast the whole value and pick from it on the clients."
            )
    if not any(intrinsic.intrinsic_def().aggregation_kind for intrinsic in intrinsics):
        raise no_aggregation_error()
    _check_one_trip(block)


def is_one_shot(value: object) -> bool:
    """Whether this is a computation of client data alone, which keeps no state."""
    parameter = value.type_signature.parameter if isinstance(value, tff.Computation) else None
    is_empty = isinstance(parameter, tff.StructType) and not tff.structure.flatten(parameter)
    return not is_empty and _is_at(parameter, tff.CLIENTS)


def check_initialize(initialize: tff.Computation, state_type: tff.Type) -> None:
    signature = initialize.type_signature
    if signature.parameter is not None:
        raise PlanError(
            f"initialize takes arguments ({signature.parameter}), but it must take none. "
            "Fix their values inside it. In a pair, initialize comes before next."
        )
    state = unplaced(signature.result)
    at_server = _is_at(signature.result, tff.SERVER) or signature.result == state
    if not at_server or not unplaced(state_type).is_assignable_from(state):
        raise PlanError(
            f"initialize returns the state {signature.result}, which does not fit next's first "
            f"argument, {state_type}. Make the two types the same."
        )


@contextlib.contextmanager
def refusing(what: str, remedy: str) -> Iterator[None]:
    """Turns any error into a PlanError. TFF's have no common base, and some are very long."""
    try:
        yield
    except FedbeamError:
        raise
    except Exception as error:
        raise PlanError(f"{what}: {explain_error(error, remedy)}") from error


def no_aggregation_error() -> PlanError:
    return PlanError(
        "next has no aggregation whose result it uses, so clients would send nothing. "
        "Aggregate a client value, with tff.federated_sum for example."
    )


def parts_of(block: Block, kind: type[Block]) -> Iterator[Block]:
    """Yields the blocks of one kind within a block, at any depth."""
    pending = [block]
    while pending:
        part = pending.pop()
        if isinstance(part, kind):
            yield part
        pending.extend(part.children())


def _check_signature(signature: tff.FunctionType) -> None:
    parameter, result = signature.parameter, signature.result
    if not (
        _is_pair(parameter)
        and _is_at(parameter[0], tff.SERVER)
        and _is_at(parameter[1], tff.CLIENTS)
    ):
        raise PlanError(
            f"next must take two arguments, the state and the client data, but takes {parameter}. "
            f"Give it the signature {_SIGNATURE}."
        )
    state = unplaced(parameter[0])
    tensor_specs(state, STATE)
    if not (_is_pair(unplaced(result)) and _is_at(result, tff.SERVER)):
        raise PlanError(
            f"next must return the state and the metrics, both at the server, but returns "
            f"{result}. Give it the signature {_SIGNATURE}; with no metrics, return `state, ()`."
        )
    new_state, metrics = unplaced(result)
    if not state.is_assignable_from(new_state):
        raise PlanError(
            f"next returns the state {new_state}, which does not fit its first argument, {state}. "
            "Return the state first and the metrics second, and declare a dimension that changes "
            "as None."
        )
    tensor_specs(metrics, METRICS)


def _check_one_trip(block: Block) -> None:
    """Raises if a broadcast depends on an aggregate.

    In call-dominant form, each intrinsic call is a local that names the locals before it.
    """
    aggregates: set[str] = set()
    for name, value in getattr(block.result, "locals", []):
        kinds = [
            intrinsic.intrinsic_def() for intrinsic in parts_of(value, tff.framework.Intrinsic)
        ]
        follows = any(each.name in aggregates for each in parts_of(value, tff.framework.Reference))
        if follows and any(kind.broadcast_kind for kind in kinds):
            raise PlanError(
                "next has a broadcast that depends on an aggregate, but a round reaches the "
                "clients only once. Keep the aggregate in the state and broadcast it next round."
            )
        if follows or any(kind.aggregation_kind for kind in kinds):
            aggregates.add(name)


def check_one_shot(computation: tff.Computation) -> None:
    if not _is_at(result := computation.type_signature.result, tff.SERVER):
        raise PlanError(
            f"The computation returns {result}, but a plan's results lie at the server. "
            "Aggregate them, with tff.federated_sum for example."
        )


def _is_pair(tff_type: tff.Type | None) -> bool:
    return isinstance(tff_type, tff.StructType) and len(tff_type) == 2


def _is_at(tff_type: tff.Type, placement: tff.framework.PlacementLiteral) -> bool:
    if isinstance(tff_type, tff.StructType):
        return all(_is_at(field, placement) for field in tff_type)
    return isinstance(tff_type, tff.FederatedType) and tff_type.placement is placement
