"""Small parts of a plan, for the compiler and for people who write plans themselves."""

from typing import Any

import tensorflow as tf
from google.protobuf import any_pb2

from fedbeam.compiler.federated import tff
from fedbeam.protos import plan_pb2, tensors_pb2


def make_metric(variable: tf.Variable, prefix: str) -> plan_pb2.Metric:
    """Reports a graph's variable, with `prefix` in place of the first part of its name."""
    if not hasattr(variable, "read_value"):
        raise TypeError(f"A metric reads a tf.Variable, not a {type(variable).__name__}.")
    if not isinstance(prefix, str):
        raise TypeError(f"A metric's prefix is a string such as 'server', not {prefix!r}.")
    _, *path = variable.name.partition(":")[0].split("/")
    return plan_pb2.Metric(
        variable_name=_name_in_graph(variable.read_value()), stat_name="/".join([prefix, *path])
    )


def make_tensor_spec_from_tensor(tensor: tf.Tensor, shape_hint: Any = None) -> tf.TensorSpec:
    """Describes a tensor. The hint fills in what its shape leaves unknown."""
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


def make_measurement(t: tf.Tensor, name: str, tff_type: tff.TensorType) -> plan_pb2.Measurement:
    """Names a graph's tensor as a measurement of the given TFF type."""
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


def spec_message(spec: tf.TensorSpec, name: str | None = None) -> tensors_pb2.TensorSpecProto:
    """The spec as a plan holds it, under its own name or another."""
    return tensors_pb2.TensorSpecProto(
        name=name or spec.name,
        dtype=spec.dtype.as_datatype_enum,
        shape=tensors_pb2.TensorShapeProto.FromString(spec.shape.as_proto().SerializeToString()),
    )


def tensor_message(tensor: tf.Tensor, shape_hint: Any = None) -> tensors_pb2.TensorSpecProto:
    return spec_message(make_tensor_spec_from_tensor(tensor, shape_hint))


def packed(graph: tf.compat.v1.GraphDef) -> any_pb2.Any:
    message = any_pb2.Any()
    message.Pack(graph, deterministic=True)
    return message


def _name_in_graph(tensor: tf.Tensor) -> str:
    if not hasattr(tensor, "name"):
        raise TypeError("A plan names tensors of a graph. Build it in `tf.Graph().as_default()`.")
    return tensor.name
