"""Parts of a plan, for people who write plans themselves. Only a measurement needs TFF."""

from typing import Any

import tensorflow as tf

from fedbeam.protos import plan_pb2


def make_metric(variable: tf.Variable, prefix: str) -> plan_pb2.Metric:
    """Returns a metric that reads a graph's variable.

    Its name is the variable's, with `prefix` in place of the first part.

    Raises:
        TypeError: `variable` is not a graph's variable, or `prefix` is not a string.
    """
    if not hasattr(variable, "read_value"):
        raise TypeError(f"A metric reads a tf.Variable, not a {type(variable).__name__}.")
    if not isinstance(prefix, str):
        raise TypeError(f"A metric's prefix is a string such as 'server', not {prefix!r}.")
    _, *path = variable.name.partition(":")[0].split("/")
    return plan_pb2.Metric(
        variable_name=_name_in_graph(variable.read_value()), stat_name="/".join([prefix, *path])
    )


def make_tensor_spec_from_tensor(tensor: tf.Tensor, shape_hint: Any = None) -> tf.TensorSpec:
    """Returns a tensor's spec. `shape_hint` fills in what its shape leaves unknown.

    Raises:
        TypeError: `tensor` is not a tensor, or the hint contradicts its shape.
    """
    if not tf.is_tensor(tensor):
        raise TypeError(f"Expected a tensor, not a {type(tensor).__name__}.")
    shape = tensor.shape
    if not shape.is_fully_defined():
        if not shape.is_compatible_with(shape_hint):
            raise TypeError(
                f"The shape hint {shape_hint} is incompatible with {tensor.name}, whose shape is "
                f"{shape}. Give a hint that only fills in unknown dimensions."
            )
        shape = shape.merge_with(shape_hint)
    # An eager tensor has no name.
    return tf.TensorSpec(shape, tensor.dtype, getattr(tensor, "name", None))


def make_measurement(t: tf.Tensor, name: str, tff_type: Any) -> plan_pb2.Measurement:
    """Returns a measurement, called `name`, that reads the graph's tensor `t`.

    Raises:
        ValueError: `tff_type` is not a `tff.TensorType` with the tensor's dtype and shape.
        TypeError: `t` is not a graph's tensor.
    """
    from fedbeam.compiler.federated import tff

    if not isinstance(tff_type, tff.TensorType):
        raise ValueError(f"The measurement {name} needs a tff.TensorType, not {tff_type}.")
    wanted = tff.types.type_to_tf_tensor_specs(tff_type)
    if t.dtype != wanted.dtype or not wanted.shape.is_compatible_with(t.shape):
        raise ValueError(
            f"The measurement {name} has dtype {t.dtype.name} and shape {t.shape}, which do not "
            f"match its TFF type {tff_type}. Change one of the two."
        )
    return plan_pb2.Measurement(
        read_op_name=_name_in_graph(t),
        name=name,
        tff_type=tff.types.serialize_type(tff_type).SerializeToString(),
    )


def _name_in_graph(tensor: tf.Tensor) -> str:
    if not hasattr(tensor, "name"):
        raise TypeError("A plan names tensors of a graph. Build it in `tf.Graph().as_default()`.")
    return tensor.name
