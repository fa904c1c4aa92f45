"""The variables in which a V1 graph keeps values between calls, and their checkpoint ops."""

import re
from collections.abc import Iterable, Mapping

import tensorflow as tf

from fedbeam.compiler import graph_io
from fedbeam.protos import plan_pb2

# By the name that each has in a checkpoint.
Variables = Mapping[str, tf.Variable]


def make_variables(specs: Mapping[str, tf.TensorSpec]) -> dict[str, tf.Variable]:
    return {name: _make_variable(name, spec) for name, spec in specs.items()}


def read(*groups: Variables) -> list[tf.Tensor]:
    return [variable.read_value() for group in groups for variable in group.values()]


def assign(variables: Variables, values: Iterable[tf.Tensor]) -> list[tf.Operation]:
    return [
        variable.assign(value, read_value=False)
        for variable, value in zip(variables.values(), values, strict=True)
    ]


def initializers(*groups: Variables) -> list[tf.Operation]:
    return [variable.initializer for group in groups for variable in group.values()]


def one_op(operations: list[tf.Operation], name: str) -> str:
    """The name of an op that runs them all; with none, the empty name of a step to skip."""
    return tf.group(operations, name=name).name if operations else ""


def checkpoint_op(
    name: str, saved: Variables, restored: Variables | None = None
) -> plan_pb2.CheckpointOp:
    """Saves the variables to one file. Restoring reads them all, or only those in `restored`."""
    if not saved:
        return plan_pb2.CheckpointOp()
    restored = saved if restored is None else restored
    with tf.name_scope(name):
        path = tf.compat.v1.placeholder_with_default("", (), "path")
        writes = graph_io.save(path, dict(zip(saved, read(saved), strict=True)), "save")
        with tf.control_dependencies([path.graph.get_operation_by_name(*writes)]):
            written = tf.identity(path, name="written")
        specs = {key: tf.TensorSpec(value.shape, value.dtype) for key, value in restored.items()}
        restore = one_op(assign(restored, graph_io.restore(path, specs)), "restore_all")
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
