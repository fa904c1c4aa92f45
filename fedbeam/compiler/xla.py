"""Turns JAX computations into TensorFlow ones, each a single op that holds the same program."""

import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from fedbeam.compat.jax import call_module, stablehlo_of
from fedbeam.compiler.checks import Block, parts_of, refusing
from fedbeam.compiler.federated import tff
from fedbeam.compiler.values import leaves
from fedbeam.errors import PlanError

_CUSTOM_CALL = re.compile(r'custom_call_target="([^"]*)"')


def holds_jax(computation: tff.Computation) -> bool:
    compiled = parts_of(computation.to_building_block(), tff.framework.CompiledComputation)
    return any(part.proto.HasField("xla") for part in compiled)


def without_jax(computation: tff.Computation) -> tff.Computation:
    """Returns the computation with a TensorFlow computation in place of each of JAX's."""
    if not holds_jax(computation):
        return computation

    def convert(part: Block) -> tuple[Block, bool]:
        if not (isinstance(part, tff.framework.CompiledComputation) and part.proto.HasField("xla")):
            return part, False
        remedy = "Write that part with tff.tensorflow.computation."
        with refusing(f"The JAX computation {part.type_signature} cannot be converted", remedy):
            message = _as_tensorflow(part.proto)
        return tff.framework.CompiledComputation(message, type_signature=part.type_signature), True

    block, _ = tff.framework.transform_postorder(computation.to_building_block(), convert)
    return tff.framework.ConcreteComputation.from_building_block(block)


def _as_tensorflow(message: Any) -> Any:
    signature = tff.types.deserialize_type(message.type)
    text, module = stablehlo_of(message.xla.hlo_module.value)
    if targets := set(_CUSTOM_CALL.findall(text)) - {"Sharding"}:
        raise PlanError(
            f"The JAX computation {signature} calls {min(targets)}, which only JAX's own process "
            "has. Callbacks, jax.debug and most of jnp.linalg do that. Leave the call out, or "
            "write that step with tff.tensorflow.computation."
        )
    results = [tff.types.type_to_tf_tensor_specs(leaf) for _, leaf in leaves(signature.result, "")]
    places = list(_indices(message.xla.result))
    specs = [spec for _, spec in sorted(zip(places, results, strict=True))]

    def call(*argument: Any) -> Any:
        given = tff.structure.flatten(tff.structure.Struct.unnamed(*argument))
        by_place = dict(zip(_indices(message.xla.parameter), given, strict=True))
        outputs = call_module(module, [by_place[place] for place in sorted(by_place)], specs)
        flat = [tf.ensure_shape(outputs[place], specs[place].shape) for place in places]
        if isinstance(signature.result, tff.StructType):
            return tff.structure.pack_sequence_as(signature.result, flat)
        return flat[0]

    if signature.parameter is None:
        converted = tff.tensorflow.computation(lambda: call())
    else:
        converted = tff.tensorflow.computation(lambda whole: call(whole), signature.parameter)
    return tff.framework.serialize_computation(converted)


def _indices(binding: Any) -> Iterator[int]:
    """Yields, in TFF's order, the place of each tensor among the program's arguments or results."""
    if binding.HasField("tensor"):
        yield binding.tensor.index
    for element in binding.struct.element:
        yield from _indices(element)
