"""The V2 intrinsics, and the accumulators that each one needs."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

import numpy as np

from fedbeam.checkpoints import TensorSpec
from fedbeam.engine.aggregation import Accumulator, Aggregation, SecureSum
from fedbeam.errors import PlanError
from fedbeam.protos import plan_pb2 as pb
from fedbeam.protos import tensors_pb2

MEAN, WEIGHTED_MEAN = "federated_mean", "federated_weighted_mean"
PLAIN: dict[str, Literal["sum", "min", "max"]] = {
    "federated_sum": "sum",
    "federated_min": "min",
    "federated_max": "max",
    MEAN: "sum",
}
SECURE: dict[str, Literal["bit width", "maximum input", "modulus"]] = {
    "federated_secure_sum_bitwidth": "bit width",
    "federated_secure_sum": "maximum input",
    "federated_secure_modular_sum": "modulus",
}
_DTYPE_KINDS = {"federated_sum": "iufc", MEAN: "f", WEIGHTED_MEAN: "f"} | dict.fromkeys(
    SECURE, "iu"
)
WEIGHT_TOTAL = "total_weight/"
"""A partial stores a weight's total under this prefix and the weight's name."""


def analyse(configs: Iterable[pb.ServerAggregationConfig]) -> Aggregation:
    """Returns what the intrinsics do with an update, or raises PlanError with the bare cause."""
    found = {each.total.name: each for config in configs for each in _accumulators(config)}
    if not found:
        raise PlanError("its V2 phase aggregates nothing")
    inputs = {each.source.name: each.source for each in found.values()}
    return Aggregation(inputs, tuple(found.values()))


def _accumulators(config: pb.ServerAggregationConfig) -> list[Accumulator]:
    uri, arguments = config.intrinsic_uri, config.intrinsic_args
    if uri not in (*PLAIN, *SECURE, WEIGHTED_MEAN):
        raise PlanError(f"it uses the unknown intrinsic {uri}")
    second = [] if uri in PLAIN else ["state_tensor" if uri in SECURE else "input_tensor"]
    kinds = [argument.WhichOneof("arg") for argument in arguments]
    if (
        kinds != ["input_tensor", *second]
        or len(config.output_tensors) != 1
        or config.inner_aggregations
    ):
        raise PlanError(f"its {uri} has the wrong arguments or outputs")
    source = _spec(arguments[0].input_tensor)
    if source.dtype.kind not in _DTYPE_KINDS.get(uri, "iuf") or source.size is None:
        what = "a mean over integers" if "mean" in uri and source.dtype.kind in "iu" else uri
        raise PlanError(f"it takes {what} of {source.name}, which is {source.type}")
    total = dataclasses.replace(source, name=config.output_tensors[0].name)
    if uri in PLAIN:
        return [Accumulator.of(PLAIN[uri], source, total)]
    if uri in SECURE:
        secure = SecureSum(SECURE[uri], arguments[1].state_tensor.name)
        return [Accumulator.of("sum", source, total, secure=secure)]
    weight = _spec(arguments[1].input_tensor)
    if weight.shape != () or weight.dtype.kind not in "iuf":
        raise PlanError(f"its weight {weight.name} is {weight.type}, not a real scalar")
    dtype = weight.dtype if weight.dtype.kind == "f" else np.dtype("int64")
    weights = TensorSpec(WEIGHT_TOTAL + weight.name, dtype, ())
    return [
        Accumulator.of("sum", source, total, weight=weight.name),
        Accumulator.of("sum", weight, weights, may_wrap=False),
    ]


def _spec(proto: tensors_pb2.TensorSpecProto) -> TensorSpec:
    return TensorSpec.from_proto(proto.name, proto.dtype, proto.shape)
