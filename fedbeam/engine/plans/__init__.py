"""Federated Compute plans. This is the one place that tells V1, V2 and analytics apart."""

from fedbeam.compression import gunzip
from fedbeam.engine.plans.base import Plan, refusals
from fedbeam.engine.plans.v1 import V1Plan
from fedbeam.engine.plans.v2 import V2Plan
from fedbeam.engine.queries.query import is_query
from fedbeam.errors import PlanError
from fedbeam.protos import plan_pb2 as pb

_PHASES = {"v1": ("server_phase", V1Plan), "v2": ("server_phase_v2", V2Plan)}
_MAX_PLAN_BYTES = 1 << 31  # Protobuf's limit.


def open_plan(data: bytes, phase: str | None = None, name: str = "The plan") -> Plan:
    """Returns a plan with one of its server phases, by default the latest that it has.

    Raises:
        PlanError: The bytes are no plan with that phase. The message starts with `name`.
    """
    with refusals(name):
        data = bytes(gunzip(data, _MAX_PLAN_BYTES))
        message = pb.Plan.FromString(data)
        if len(message.phase) != 1:
            hint = "" if message.phase else ", so it may be no Federated Compute plan at all"
            raise PlanError(f"it has {len(message.phase)} phases, not exactly one{hint}")
        phases = [each for each, (field, _) in _PHASES.items() if message.phase[0].HasField(field)]
        if not phases:
            raise PlanError("it has no server phase")
        chosen = phase.lower() if phase else phases[-1]
        if chosen not in phases:
            raise PlanError(f"it has no {phase} phase, only {' and '.join(phases)}")
        if chosen == "v2" and is_query(message.phase[0]):
            from fedbeam.engine.plans.query import QueryPlan  # It imports Arrow.

            return QueryPlan(data, message, phases, name)
        return _PHASES[chosen][1](data, message, phases, name)


__all__ = ["Plan", "V1Plan", "open_plan"]
