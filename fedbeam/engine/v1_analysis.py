"""Finds the plain sums in a V1 graph."""

import dataclasses
from collections.abc import Iterable

from fedbeam.checkpoints import TensorSpec
from fedbeam.engine import v1_steps
from fedbeam.engine.aggregation import Aggregation, SecureSum, Term
from fedbeam.engine.graphs.graph import Graph, variable_spec
from fedbeam.engine.graphs.restores import Restore
from fedbeam.engine.graphs.tracing import Constant, Given, Held, Sum, Symbol, Trace
from fedbeam.errors import PlanError
from fedbeam.protos import plan_pb2 as pb


def analyse(graph: Graph, phase: pb.ServerPhase, restores: list[Restore]) -> Aggregation:
    channels = phase.read_aggregated_update.side_channel_tensors
    if not restores and not channels:
        raise PlanError("its V1 phase restores no tensors from an update")
    if not phase.write_intermediate_update.saver_def.save_tensor_name:
        raise PlanError("its V1 phase has no write_intermediate_update, so shards cannot be merged")
    inputs = {restore.spec.name: restore.spec for restore in restores}
    started = Trace(graph, [phase.phase_init_op])
    added = Trace(graph, v1_steps.accumulate_ops(phase))
    totals = {channel.restore_name: name for name, channel in channels.items()}
    written = Trace(graph, v1_steps.partial_ops(phase), totals)
    merged = Trace(graph, v1_steps.merge_ops(phase))
    merged_into = {_addend(v, symbol): v for v, symbol in merged.variables.items()}

    terms, plain_variables, others = [], set(), []
    for name, symbol in written.saved.items():
        if isinstance(symbol, Given) and symbol.name in channels:
            terms.append(_secure_term(symbol.name, channels[symbol.name].secure_aggregand, name))
            inputs[symbol.name] = terms[-1].source
        elif (
            isinstance(symbol, Held)
            and name in merged_into
            and (
                source := inputs.get(_addend(symbol.variable, added.variables.get(symbol.variable)))
            )
            and source.dtype.kind in "iufc"
            and isinstance(start := started.variables.get(symbol.variable), Constant)
            and (start.value.dtype, start.value.shape) == (source.dtype, source.shape)
        ):
            terms.append(Term("sum", source, dataclasses.replace(source, name=name), start.value))
            plain_variables |= {symbol.variable, merged_into[name]}
        else:
            others.append(name)
    if lost := sorted(set(channels) - set(inputs)):
        raise PlanError(f"its side channel {lost[0]} does not go into the partial unchanged")

    def accumulators(trace: Trace) -> tuple[str, ...]:
        written = (v for v, symbol in trace.variables.items() if not isinstance(symbol, Given))
        specs = (variable_spec(graph.node(v)) for v in written if v not in plain_variables)
        return tuple(spec.name for spec in specs if spec.dtype.kind in "fc")

    reason = _graph_reason(others, added.other_ops | written.other_ops, bool(terms))
    return Aggregation(inputs, tuple(terms), reason, accumulators(added), accumulators(merged))


def _addend(variable: str, symbol: Symbol) -> str:
    """The name of the tensor that is added to the variable, or "" if something else happens."""
    if isinstance(symbol, Sum) and Held(variable) in symbol.operands:
        for operand in symbol.operands:
            if isinstance(operand, Given):
                return operand.name
    return ""


def _secure_term(name: str, aggregand: pb.SideChannel.SecureAggregand, total: str) -> Term:
    spec = TensorSpec.from_proto(name, aggregand.dtype, None)
    spec = dataclasses.replace(spec, shape=tuple(d.size for d in aggregand.dimension))
    match aggregand.WhichOneof("modulus_scheme"):
        case "quantized_input_bitwidth":
            secure = SecureSum("bit width", aggregand.quantized_input_bitwidth)
        case "modulus_times_shard_size":
            secure = SecureSum("maximum input", aggregand.modulus_times_shard_size.base_modulus - 1)
        case "fixed_modulus":
            secure = SecureSum("modulus", aggregand.fixed_modulus.modulus)
        case _:
            raise PlanError(f"its side channel {name} has no bit width, maximum or modulus")
    return Term("sum", spec, dataclasses.replace(spec, name=total), secure=secure)


def _graph_reason(others: list[str], ops: Iterable[str], has_terms: bool) -> str | None:
    reasons = []
    if others:
        more = f" and {len(others) - 1} more are" if others[1:] else " is"
        reasons.append(f"{others[0]}{more} no plain sum")
    if ops:
        reasons.append(f"a shard runs {', '.join(sorted(ops))}")
    return "; ".join(reasons) or (None if has_terms else "a shard saves no plain sum")
