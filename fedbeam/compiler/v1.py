"""Builds a V1 server phase from a MapReduceForm.

Its one graph keeps values in variables between calls, and gets secure sums by side channels.
"""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf
from google.protobuf.message import Message

from fedbeam.compiler import graphs
from fedbeam.compiler.client import ClientWork
from fedbeam.compiler.federated import tff
from fedbeam.compiler.graphs import evaluate, inline
from fedbeam.compiler.values import (
    METRICS,
    STATE,
    leaves,
    nested_names,
    paired,
    tensor_specs,
    unplaced,
)
from fedbeam.engine.intrinsics import SECURE
from fedbeam.errors import PlanError
from fedbeam.protos import plan_pb2

Form: TypeAlias = tff.backends.mapreduce.MapReduceForm
# By the name that each has in a checkpoint.
Variables = Mapping[str, tf.Variable]


@dataclasses.dataclass(frozen=True)
class _SecureTensor:
    """One securely summed tensor."""

    bound: str  # What `parameter` is: one of the values of `SECURE`.
    node: str  # In the client graph.
    path: str  # In a partial, below the prefix.
    spec: tf.TensorSpec
    parameter: int

    def side_channel(self, total: tf.Tensor) -> plan_pb2.SideChannel:
        channel = plan_pb2.SideChannel(restore_name=total.name)
        aggregand = channel.secure_aggregand
        aggregand.dtype = self.spec.dtype.as_datatype_enum
        for size in self.spec.shape:
            aggregand.dimension.add(size=size)
        if self.bound == "bit width":
            aggregand.quantized_input_bitwidth = self.parameter
        elif self.bound == "maximum input":
            aggregand.modulus_times_shard_size.base_modulus = self.parameter + 1
        else:
            aggregand.fixed_modulus.modulus = self.parameter
        return channel

    def merge(self, total: tf.Tensor, partial: tf.Tensor) -> tf.Tensor:
        if self.bound != "modulus":
            return total + partial
        # Two residues can overflow their own dtype.
        wide = tf.cast(total, tf.int64) + tf.cast(partial, tf.int64)
        return tf.cast(wide % self.parameter, self.spec.dtype)


def add_v1_server(
    plan: plan_pb2.Plan,
    form: Form,
    signature: tff.FunctionType,
    draw: tff.Computation | None = None,
) -> ClientWork:
    """Adds the server's side to the plan, and returns the clients' side.

    With `draw`, the form's state is the state of `signature` and then what `draw` makes of that.
    """
    phase = plan.phase[0].server_phase
    sums = _secure_sums(form)
    client_init = tensor_specs(form.prepare.type_signature.result, "client")
    update = tensor_specs(form.work.type_signature.result[0], "update")
    with tf.Graph().as_default() as graph:
        state = _make_variables(tensor_specs(signature.parameter[0], STATE))
        drawn = _make_variables(tensor_specs(draw.type_signature.result, "drawn") if draw else {})
        phase.write_client_init.CopyFrom(_write_client_init(form, state, client_init, draw, drawn))
        aggregate = _add_aggregation(phase, form, _make_variables(update), sums)
        _add_apply(plan, form, state, drawn, aggregate)
    named = [*_names_in(phase), *_names_in(plan.server_savepoint)]
    plan.server_graph_bytes.Pack(
        graphs.for_the_server(graph.as_graph_def(), named), deterministic=True
    )
    secure = {each.node: each.spec for each in sums}
    return ClientWork(form.work, client_init, update | secure, list(secure))


def _names_in(message: Message) -> Iterator[str]:
    """Yields the ops and tensors of the server graph that a part of a plan names."""
    for field, value in message.ListFields():
        if isinstance(value, str):
            yield from [] if field.name == "stat_name" else [value]
        elif field.message_type:
            parts = value.values() if isinstance(value, Mapping) else value
            for part in [value] if isinstance(value, Message) else parts:
                yield from _names_in(part)


def _write_client_init(
    form: Form,
    state: Variables,
    specs: dict[str, tf.TensorSpec],
    draw: tff.Computation | None,
    drawn: Variables,
) -> plan_pb2.CheckpointOp:
    token = tf.compat.v1.placeholder_with_default("", (), "write_client_session_token")
    draws = inline(draw, _read(state), "draw", token) if draw else []
    values = inline(form.prepare, _read(state) + draws, "prepare", token)
    if not specs:  # The devices of a V1 plan download a checkpoint in any case.
        specs, values = {"client": tf.TensorSpec((), tf.int32)}, [tf.constant(0)]
    client_init = _make_variables(specs)
    writer = _checkpoint_op("client_savepoint", client_init)
    assignments = _assign(client_init, values) + _assign(drawn, draws)
    writer.before_save_op = _one_op(assignments, "prepare_client_init")
    writer.session_token_tensor_name = token.name
    return writer


def _add_aggregation(
    phase: plan_pb2.ServerPhase, form: Form, update: Variables, sums: Sequence[_SecureTensor]
) -> list[tf.Tensor]:
    """Adds a shard's steps and the merge. Returns the aggregate, with the secure sums last."""

    def variables_under(prefix: str) -> tuple[dict[str, tf.Variable], dict[str, tf.Variable]]:
        plain = tensor_specs(form.accumulate.type_signature.parameter[0], f"{prefix}/0")
        secure = {f"{prefix}/{each.path}": each.spec for each in sums}
        return _make_variables(plain), _make_variables(secure)

    total, secure_total = variables_under("aggregated_update")
    partial, secure_partial = variables_under("intermediate_update")
    zero = _assign(total, inline(form.zero, [], "zero"))
    phase.phase_init_op = _one_op(zero + _initializers(secure_total, secure_partial), "phase_init")

    if update:
        phase.read_update.CopyFrom(_checkpoint_op("update_savepoint", update))
        accumulated = _assign_result(total, form.accumulate, _read(total, update), "accumulate")
        phase.aggregate_into_accumulators_op = _one_op(accumulated, "accumulate_update")

    closing = phase.read_aggregated_update
    fed = [tf.compat.v1.placeholder(each.spec.dtype, each.spec.shape) for each in sums]
    for each, shard_total in zip(sums, fed, strict=True):
        closing.side_channel_tensors[f"{each.node}:0"].CopyFrom(each.side_channel(shard_total))
    closing.before_restore_op = _one_op(_assign(secure_partial, fed), "read_secure_sums")
    closing.after_restore_op = _one_op(_assign(partial, _read(total)), "close_shard")

    partial_file = _checkpoint_op("intermediate_update_savepoint", partial | secure_partial)
    phase.write_intermediate_update.CopyFrom(partial_file)
    phase.read_intermediate_update.CopyFrom(partial_file)
    merged = _assign_result(total, form.merge, _read(total, partial), "merge")
    terms = zip(sums, _read(secure_total), _read(secure_partial), strict=True)
    merged += _assign(secure_total, [each.merge(left, right) for each, left, right in terms])
    phase.intermediate_aggregate_into_accumulators_op = _one_op(merged, "merge_partial")
    phase.write_accumulators.CopyFrom(
        _checkpoint_op("aggregated_update_savepoint", total | secure_total)
    )
    return inline(form.report, _read(total), "report") + _read(secure_total)


def _add_apply(
    plan: plan_pb2.Plan, form: Form, state: Variables, drawn: Variables, aggregate: list[tf.Tensor]
) -> None:
    phase = plan.phase[0].server_phase
    metrics = _make_variables(tensor_specs(unplaced(form.type_signature.result)[1], METRICS))
    saved = {**state, **metrics}
    assigned = {**state, **drawn, **metrics}
    applied = _assign_result(assigned, form.update, _read(state, drawn) + aggregate, "apply")
    phase.apply_aggregrated_updates_op = _one_op(applied, "apply_aggregate")
    for name, variable in metrics.items():
        stat_name = STATE + name.removeprefix(METRICS)
        phase.metrics.add(variable_name=variable.read_value().name, stat_name=stat_name)
    if saved:
        plan.server_savepoint.CopyFrom(_checkpoint_op("server_savepoint", saved, restored=state))
        plan.server_savepoint.before_restore_op = _one_op(_initializers(metrics), "clear_metrics")


def _assign_result(
    variables: Variables, computation: tff.Computation, arguments: list[tf.Tensor], name: str
) -> list[tf.Operation]:
    results = inline(computation, arguments, name)
    # Nothing else would stop one variable from being assigned before it was read for another.
    with tf.control_dependencies([tf.group(results, name=f"{name}_done")]):
        return _assign(variables, results)


def _make_variables(specs: Mapping[str, tf.TensorSpec]) -> dict[str, tf.Variable]:
    return {name: _make_variable(name, spec) for name, spec in specs.items()}


def _read(*groups: Variables) -> list[tf.Tensor]:
    return [variable.read_value() for group in groups for variable in group.values()]


def _assign(variables: Variables, values: Iterable[tf.Tensor]) -> list[tf.Operation]:
    return [
        variable.assign(value, read_value=False)
        for variable, value in zip(variables.values(), values, strict=True)
    ]


def _initializers(*groups: Variables) -> list[tf.Operation]:
    return [variable.initializer for group in groups for variable in group.values()]


def _one_op(operations: list[tf.Operation], name: str) -> str:
    """Returns the name of an op that runs them all. With none it is empty: a step to skip."""
    return tf.group(operations, name=name).name if operations else ""


def _checkpoint_op(
    name: str, saved: Variables, restored: Variables | None = None
) -> plan_pb2.CheckpointOp:
    """Returns the ops that save variables to one file, and restore `restored` or else all."""
    if not saved:
        return plan_pb2.CheckpointOp()
    restored = saved if restored is None else restored
    with tf.name_scope(name):
        path = tf.compat.v1.placeholder_with_default("", (), "path")
        writes = graphs.save(path, dict(zip(saved, _read(saved), strict=True)), "save")
        with tf.control_dependencies([path.graph.get_operation_by_name(*writes)]):
            written = tf.identity(path, name="written")
        specs = {key: tf.TensorSpec(value.shape, value.dtype) for key, value in restored.items()}
        restore = _one_op(_assign(restored, graphs.restore(path, specs)), "restore_all")
    saver = plan_pb2.SaverDef(
        filename_tensor_name=path.name, save_tensor_name=written.name, restore_op_name=restore
    )
    return plan_pb2.CheckpointOp(saver_def=saver)


def _make_variable(name: str, spec: tf.TensorSpec) -> tf.Variable:
    smallest = [size or 0 for size in spec.shape.as_list()] if spec.shape.rank else []
    return tf.Variable(
        tf.zeros(smallest, spec.dtype),
        shape=spec.shape,
        trainable=False,
        name=re.sub(r"[^\w./-]|/$", "_", name, flags=re.ASCII),
    )


def _secure_sums(form: Form) -> list[_SecureTensor]:
    """Returns the securely summed tensors, in the order of the form's work result."""
    kinds = {
        "bit width": form.secure_sum_bitwidth,
        "maximum input": form.secure_sum_max_input,
        "modulus": form.secure_modular_sum_modulus,
    }
    intrinsics: dict[str, str] = {bound: uri for uri, bound in SECURE.items()}
    sums = []
    for position, (bound, parameters) in enumerate(kinds.items(), start=1):
        intrinsic, value_type = intrinsics[bound], form.work.type_signature.result[position]
        specs = tensor_specs(value_type, str(position))
        if not specs:
            continue
        given = parameters.type_signature.result
        numbers = dict(zip(dict(leaves(given, "")), evaluate(parameters), strict=True))
        for path, name in paired(nested_names(value_type, str(position)), nested_names(given, "")):
            spec, number = specs[path], numbers[name].item()
            if number < 0 or not spec.shape.is_fully_defined():
                raise PlanError(
                    f"A {intrinsic} has the parameter {number} and a value of shape {spec.shape}. "
                    "Give it a positive parameter and a fully known shape."
                )
            node = f"sidechannel_secagg_{intrinsic}_update{path.removeprefix(str(position))}"
            sums.append(_SecureTensor(bound, node, path, spec, number))
    return sums
