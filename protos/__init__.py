"""The plan schema. `make protos` regenerates the `_pb2` modules from the `.proto` files."""

from fedbeam.protos.plan_pb2 import ClientOnlyPlan, ExampleSelector, Plan

__all__ = ["ClientOnlyPlan", "ExampleSelector", "Plan"]
