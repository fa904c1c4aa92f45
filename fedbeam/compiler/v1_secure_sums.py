"""The side channels through which a V1 graph receives secure sums."""

import dataclasses
from typing import Any

import tensorflow as tf

from fedbeam.compiler.federated import tff
from fedbeam.compiler.inlining import evaluate
from fedbeam.compiler.values import leaves, tensor_specs
from fedbeam.errors import PlanError
from fedbeam.protos import plan_pb2

_BITWIDTH = "federated_secure_sum_bitwidth"
_MAX_INPUT = "federated_secure_sum"
_MODULAR = "federated_secure_modular_sum"


@dataclasses.dataclass(frozen=True)
class SecureSum:
    """One securely summed tensor."""

    intrinsic: str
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
        if self.intrinsic == _BITWIDTH:
            aggregand.quantized_input_bitwidth = self.parameter
        elif self.intrinsic == _MAX_INPUT:
            aggregand.modulus_times_shard_size.base_modulus = self.parameter + 1
        else:
            aggregand.fixed_modulus.modulus = self.parameter
        return channel

    def merge(self, total: tf.Tensor, partial: tf.Tensor) -> tf.Tensor:
        if self.intrinsic != _MODULAR:
            return total + partial
        # Two residues can overflow their own dtype.
        wide = tf.cast(total, tf.int64) + tf.cast(partial, tf.int64)
        return tf.cast(wide % self.parameter, self.spec.dtype)


def secure_sums(form: tff.backends.mapreduce.MapReduceForm) -> list[SecureSum]:
    """In the order of the form's work result."""
    kinds = {
        _BITWIDTH: form.secure_sum_bitwidth,
        _MAX_INPUT: form.secure_sum_max_input,
        _MODULAR: form.secure_modular_sum_modulus,
    }
    sums = []
    for position, (intrinsic, parameters) in enumerate(kinds.items(), start=1):
        value_type = form.work.type_signature.result[position]
        specs = tensor_specs(value_type, str(position))
        if not specs:
            continue
        numbers = iter(number.item() for number in evaluate(parameters))
        spread = _spread(parameters.type_signature.result, value_type, numbers)
        for (path, spec), number in zip(specs.items(), spread, strict=True):
            if number < 0 or not spec.shape.is_fully_defined():
                raise PlanError(
                    f"A {intrinsic} has the parameter {number} and a value of shape {spec.shape}. "
                    "Give it a positive parameter and a fully known shape."
                )
            node = f"sidechannel_secagg_{intrinsic}_update{path.removeprefix(str(position))}"
            sums.append(SecureSum(intrinsic, node, path, spec, number))
    return sums


def _spread(parameter_type: tff.Type, value_type: tff.Type, numbers: Any) -> list[int]:
    """A number for each tensor, where one parameter may stand for a whole struct."""
    if isinstance(parameter_type, tff.TensorType):
        return [next(numbers)] * len(list(leaves(value_type, "")))
    pairs = zip(parameter_type, value_type, strict=True)
    return [number for pair in pairs for number in _spread(*pair, numbers)]
