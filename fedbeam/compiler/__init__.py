"""Compiles TensorFlow Federated computations into plans."""

from fedbeam.compiler.plan_parts import make_measurement, make_metric, make_tensor_spec_from_tensor
from fedbeam.compiler.plans import CompiledPlan, compile_next, compile_plan

__all__ = [
    "CompiledPlan",
    "compile_next",
    "compile_plan",
    "make_measurement",
    "make_metric",
    "make_tensor_spec_from_tensor",
]
