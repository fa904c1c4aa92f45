"""Builds a V1 server phase from a MapReduceForm."""

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from fedbeam.compiler.checks import result_types
from fedbeam.compiler.client_graph import ClientWork
from fedbeam.compiler.federated import tff
from fedbeam.compiler.inlining import inline
from fedbeam.compiler.plan_parts import make_metric, packed
from fedbeam.compiler.v1_secure_sums import SecureSum, secure_sums
from fedbeam.compiler.v1_variables import (
    Variables,
    assign,
    checkpoint_op,
    initializers,
    make_variables,
    one_op,
    read,
)
from fedbeam.compiler.values import METRICS, STATE, tensor_specs
from fedbeam.protos import plan_pb2

Form: TypeAlias = tff.backends.mapreduce.MapReduceForm


def add_v1_server(plan: plan_pb2.Plan, form: Form) -> ClientWork:
    """Adds the server's side to the plan, and gives the clients' side."""
    phase = plan.phase[0].server_phase
    sums = secure_sums(form)
    client_init = tensor_specs(form.prepare.type_signature.result, "client")
    update = tensor_specs(form.work.type_signature.result[0], "update")
    with tf.Graph().as_default() as graph:
        state = make_variables(tensor_specs(form.type_signature.parameter[0], STATE))
        phase.write_client_init.CopyFrom(_write_client_init(form, state, client_init))
        aggregate = _add_aggregation(phase, form, make_variables(update), sums)
        _add_apply(plan, form, state, aggregate)
    plan.server_graph_bytes.CopyFrom(packed(graph.as_graph_def()))
    secure = {each.node: each.spec for each in sums}
    return ClientWork(form.work, client_init, update | secure, list(secure))


def _write_client_init(
    form: Form, state: Variables, specs: dict[str, tf.TensorSpec]
) -> plan_pb2.CheckpointOp:
    token = tf.compat.v1.placeholder_with_default("", (), "write_client_session_token")
    values = inline(form.prepare, read(state), "prepare", token)
    if not specs:  # The devices of a V1 plan download a checkpoint in any case.
        specs, values = {"client": tf.TensorSpec((), tf.int32)}, [tf.constant(0)]
    client_init = make_variables(specs)
    writer = checkpoint_op("client_savepoint", client_init)
    writer.before_save_op = one_op(assign(client_init, values), "prepare_client_init")
    writer.session_token_tensor_name = token.name
    return writer


def _add_aggregation(
    phase: plan_pb2.ServerPhase, form: Form, update: Variables, sums: Sequence[SecureSum]
) -> list[tf.Tensor]:
    """Adds a shard's steps and the merge. Gives the aggregate, with the secure sums last."""

    def variables_under(prefix: str) -> tuple[dict[str, tf.Variable], dict[str, tf.Variable]]:
        plain = tensor_specs(form.accumulate.type_signature.parameter[0], f"{prefix}/0")
        secure = {f"{prefix}/{each.path}": each.spec for each in sums}
        return make_variables(plain), make_variables(secure)

    total, secure_total = variables_under("aggregated_update")
    partial, secure_partial = variables_under("intermediate_update")
    zero = assign(total, inline(form.zero, [], "zero"))
    phase.phase_init_op = one_op(zero + initializers(secure_total, secure_partial), "phase_init")

    if update:
        phase.read_update.CopyFrom(checkpoint_op("update_savepoint", update))
        accumulated = _assign_result(total, form.accumulate, read(total, update), "accumulate")
        phase.aggregate_into_accumulators_op = one_op(accumulated, "accumulate_update")

    closing = phase.read_aggregated_update
    fed = [tf.compat.v1.placeholder(each.spec.dtype, each.spec.shape) for each in sums]
    for each, shard_total in zip(sums, fed, strict=True):
        closing.side_channel_tensors[f"{each.node}:0"].CopyFrom(each.side_channel(shard_total))
    closing.before_restore_op = one_op(assign(secure_partial, fed), "read_secure_sums")
    closing.after_restore_op = one_op(assign(partial, read(total)), "close_shard")

    partial_file = checkpoint_op("intermediate_update_savepoint", partial | secure_partial)
    phase.write_intermediate_update.CopyFrom(partial_file)
    phase.read_intermediate_update.CopyFrom(partial_file)
    merged = _assign_result(total, form.merge, read(total, partial), "merge")
    terms = zip(sums, read(secure_total), read(secure_partial), strict=True)
    merged += assign(secure_total, [each.merge(left, right) for each, left, right in terms])
    phase.intermediate_aggregate_into_accumulators_op = one_op(merged, "merge_partial")
    phase.write_accumulators.CopyFrom(
        checkpoint_op("aggregated_update_savepoint", total | secure_total)
    )
    return inline(form.report, read(total), "report") + read(secure_total)


def _add_apply(
    plan: plan_pb2.Plan, form: Form, state: Variables, aggregate: list[tf.Tensor]
) -> None:
    phase = plan.phase[0].server_phase
    metrics = make_variables(tensor_specs(result_types(form.type_signature)[1], METRICS))
    saved = {**state, **metrics}
    applied = _assign_result(saved, form.update, read(state) + aggregate, "apply")
    phase.apply_aggregrated_updates_op = one_op(applied, "apply_aggregate")
    for name, variable in metrics.items():
        metric = make_metric(variable, STATE)
        # A field's name may hold characters that a variable's cannot.
        metric.stat_name = STATE + name.removeprefix(METRICS)
        phase.metrics.append(metric)
    if saved:
        plan.server_savepoint.CopyFrom(checkpoint_op("server_savepoint", saved, restored=state))
        plan.server_savepoint.before_restore_op = one_op(initializers(metrics), "clear_metrics")


def _assign_result(
    variables: Variables, computation: tff.Computation, arguments: list[tf.Tensor], name: str
) -> list[tf.Operation]:
    results = inline(computation, arguments, name)
    # Nothing else would stop one variable from being assigned before it was read for another.
    with tf.control_dependencies([tf.group(results, name=f"{name}_done")]):
        return assign(variables, results)
