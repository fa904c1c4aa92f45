"""Small plans, written by hand. Each reports its aggregates as the metrics `server/<name>`."""

import numpy as np
import tensorflow as tf

import fedbeam
from fedbeam import checkpoints
from fedbeam.protos import plan_pb2 as pb
from fedbeam.protos import tensors_pb2


def saver(variables):
    """A CheckpointOp over a mapping of names to variables."""
    path = tf.compat.v1.placeholder(tf.string, [])
    names, slicings = list(variables), [""] * len(variables)
    values = [variable.read_value() for variable in variables.values()]
    save = tf.raw_ops.SaveSlices(
        filename=path, tensor_names=names, shapes_and_slices=slicings, data=values
    )
    restored = _restore(path, {name: variable.dtype for name, variable in variables.items()})
    restore = tf.group(
        [v.assign(restored[name], read_value=False) for name, v in variables.items()]
    )
    return pb.CheckpointOp(
        saver_def={
            "filename_tensor_name": path.name,
            "save_tensor_name": save.name,
            "restore_op_name": restore.name,
        }
    )


def v1_plan(zeros, accumulate=tf.add, merge=tf.add, apply=tf.add, channel=None):
    """The accumulators start at `zeros`, and `apply(state, total)` gives each new state tensor.

    `channel`, a SecureAggregand, makes the tensor "secure" a side channel.
    """
    with tf.Graph().as_default() as graph:
        state, update, partial, total = (
            {name: tf.Variable(zero, name=f"{prefix}/{name}") for name, zero in zeros.items()}
            for prefix in ("server", "update", "partial", "total")
        )

        def named(prefix, variables):
            return saver({f"{prefix}/{name}": variable for name, variable in variables.items()})

        def combine(function, into, other):
            pairs = [(into[name], variable) for name, variable in other.items()]
            return tf.group(
                [
                    a.assign(function(a.read_value(), b.read_value()), read_value=False)
                    for a, b in pairs
                ]
            ).name

        side = pb.CheckpointOp()
        if channel:
            del update["secure"]
            fed = tf.compat.v1.placeholder(partial["secure"].dtype)
            side.before_restore_op = partial["secure"].assign(fed, read_value=False).name
            entry = pb.SideChannel(secure_aggregand=channel, restore_name=fed.name)
            side.side_channel_tensors["update/secure"].CopyFrom(entry)
        accumulators = [*partial.values(), *total.values()]
        phase = pb.ServerPhase(
            phase_init_op=tf.group([variable.initializer for variable in accumulators]).name,
            write_client_init=named("client", state),
            read_update=named("update", update) if update else None,
            aggregate_into_accumulators_op=combine(accumulate, partial, update),
            read_aggregated_update=side,
            write_intermediate_update=named("intermediate_update", partial),
            read_intermediate_update=named("intermediate_update", partial),
            intermediate_aggregate_into_accumulators_op=combine(merge, total, partial),
            apply_aggregrated_updates_op=combine(apply, state, total),
            metrics=[
                pb.Metric(variable_name=variable.read_value().name, stat_name=f"server/{name}")
                for name, variable in total.items()
            ],
        )
        plan = pb.Plan(server_savepoint=named("server", state), phase=[{"server_phase": phase}])
    plan.server_graph_bytes.Pack(graph.as_graph_def())
    return plan


def v2_plan(intrinsic, zeros, weight=None):
    """A plan with no state that applies one intrinsic to each tensor. `weight` is a dtype."""
    weights = (
        [] if weight is None else [{"input_tensor": spec("update/weight", np.zeros((), weight))}]
    )
    aggregations = [
        pb.ServerAggregationConfig(
            intrinsic_uri=intrinsic,
            intrinsic_args=[{"input_tensor": spec(f"update/{name}", zero)}, *weights],
            output_tensors=[spec(name, zero)],
        )
        for name, zero in zeros.items()
    ]
    with tf.Graph().as_default() as graph:
        paths = [tf.compat.v1.placeholder(tf.string, []).name for _ in range(3)]
        dtypes = {name: tf.as_dtype(zero.dtype) for name, zero in zeros.items()}
        totals = _restore(graph.get_tensor_by_name(paths[1]), dtypes)
        outputs = [tf.identity(total, name=f"server/{name}") for name, total in totals.items()]
        save = tf.raw_ops.SaveSlices(
            filename=graph.get_tensor_by_name(paths[2]),
            tensor_names=[f"metrics/{name}" for name in zeros],
            shapes_and_slices=[""] * len(zeros),
            data=outputs,
        )
    fields = [field.name for field in pb.ServerResultIORouter.DESCRIPTOR.fields]
    phase = pb.ServerPhaseV2(
        aggregations=aggregations,
        result_router=dict(zip(fields, paths, strict=True)),
        tensorflow_spec_result={
            "target_node_names": [save.name],
            "output_tensor_specs": [{"name": output.name} for output in outputs],
        },
    )
    plan = pb.Plan(phase=[{"server_phase_v2": phase}])
    plan.server_graph_result_bytes.Pack(graph.as_graph_def())
    return plan


def spec(name, example):
    proto = tf.TensorSpec(example.shape, example.dtype, name).experimental_as_proto()
    return tensors_pb2.TensorSpecProto.FromString(proto.SerializeToString())


def add_by_graph(total, value):
    """The same sum, written so that the analysis does not recognise it."""
    return total - (-value)


class SmallRun:
    """A local run of one of these plans."""

    def __init__(self, folder, plan, zeros, min_clients=1, **settings):
        self.folder, self.zeros, self.open_round = folder, zeros, 1
        state = checkpoints.encode({f"server/{name}": zero for name, zero in zeros.items()})
        fedbeam.init_run(folder, plan=plan, checkpoint=state, min_clients=min_clients, **settings)

    @property
    def uploads(self):
        return self.folder / "uploads" / f"{self.open_round:06d}"

    def encode(self, value):
        """A number fills every tensor. A mapping gives some tensors, and the others are ones."""
        given = value if isinstance(value, dict) else {}
        filler = 1 if isinstance(value, dict) else value
        tensors = {name: np.full_like(zero, filler) for name, zero in self.zeros.items()} | given
        return checkpoints.encode({f"update/{n}": t for n, t in tensors.items() if t is not None})

    def upload(self, uploads):
        """Takes file names to bytes, or to what `encode` takes."""
        for name, value in uploads.items():
            (path := self.uploads / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(value if isinstance(value, bytes) else self.encode(value))
        return self

    def round(self, **arguments):
        result = fedbeam.run_round(self.folder, **arguments)
        self.open_round = result.round + 1
        return result

    def savepoint(self):
        return (
            self.folder / "rounds" / f"{self.open_round - 1:06d}" / "savepoint.ckpt"
        ).read_bytes()


def sum_run(folder, kind="fast", zeros=None, **settings):
    """A run that sums its updates: on V1's "fast" path, on its "graph" path, or in "v2"."""
    zeros = zeros or {"sum": np.zeros((), np.float32)}
    if kind == "v2":
        plan = v2_plan("federated_sum", zeros)
    else:
        plan = v1_plan(zeros, accumulate={"fast": tf.add, "graph": add_by_graph}[kind])
    return SmallRun(folder, plan, zeros, **settings)


def _restore(path, dtypes):
    tensors = tf.raw_ops.RestoreV2(
        prefix=path,
        tensor_names=list(dtypes),
        shape_and_slices=[""] * len(dtypes),
        dtypes=list(dtypes.values()),
    )
    return dict(zip(dtypes, tensors, strict=True))
