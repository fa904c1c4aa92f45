"""The ops of a V1 plan, in the order in which each role runs them."""

from fedbeam.protos import plan_pb2 as pb


def restore_ops(op: pb.CheckpointOp) -> list[str]:
    return [op.before_restore_op, op.saver_def.restore_op_name, op.after_restore_op]


def save_ops(op: pb.CheckpointOp) -> list[str]:
    return [op.before_save_op, op.saver_def.save_tensor_name, op.after_save_op]


def accumulate_ops(phase: pb.ServerPhase) -> list[str]:
    return [*restore_ops(phase.read_update), phase.aggregate_into_accumulators_op]


def partial_ops(phase: pb.ServerPhase) -> list[str]:
    return [*restore_ops(phase.read_aggregated_update), *save_ops(phase.write_intermediate_update)]


def merge_ops(phase: pb.ServerPhase) -> list[str]:
    return [
        *restore_ops(phase.read_intermediate_update),
        phase.intermediate_aggregate_into_accumulators_op,
    ]


def shard_roots(phase: pb.ServerPhase) -> list[str]:
    """Every op and tensor that a shard runs, feeds or fetches."""
    channels = phase.read_aggregated_update.side_channel_tensors.values()
    return [
        phase.phase_init_op,
        *accumulate_ops(phase),
        *partial_ops(phase),
        *_feeds(phase.write_intermediate_update),
        *(channel.restore_name for channel in channels),
    ]


def prepare_roots(savepoint: pb.CheckpointOp, phase: pb.ServerPhase) -> list[str]:
    return [
        *restore_ops(savepoint),
        phase.phase_init_op,
        *save_ops(phase.write_client_init),
        *_feeds(savepoint),
        *_feeds(phase.write_client_init),
    ]


def server_roots(savepoint: pb.CheckpointOp, phase: pb.ServerPhase) -> list[str]:
    return [
        *prepare_roots(savepoint, phase),
        *merge_ops(phase),
        *_feeds(phase.read_intermediate_update),
        phase.apply_aggregrated_updates_op,
        *(metric.variable_name for metric in phase.metrics),
        *save_ops(savepoint),
    ]


def _feeds(op: pb.CheckpointOp) -> list[str]:
    return [op.saver_def.filename_tensor_name, op.session_token_tensor_name]
