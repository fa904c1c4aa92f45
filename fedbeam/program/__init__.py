"""Runs a `tff.program` against devices, each of its rounds an ordinary round of a run."""

from fedbeam.program.computation import FederatedComputation
from fedbeam.program.context import FederatedContext
from fedbeam.program.data_sources import FederatedDataSource, SimulatedDataSource

__all__ = ["FederatedComputation", "FederatedContext", "FederatedDataSource", "SimulatedDataSource"]
