import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from fedbeam.clients.population import name_population
from fedbeam.clients.simulation import FunctionSimulator, SimulatedRound
from fedbeam.clients.workers import TrainingFunction
from fedbeam.runs.run import Run
from fedbeam.transforms.simulate import SimulateClients
from tests.support.model_runs import ModelRun


@pytest.mark.both
def test_the_job_does_not_hold_the_model(tmp_path):
    run = Run.open(ModelRun(tmp_path, {"w": np.random.default_rng(0).random(100_000)}).folder)
    simulator = FunctionSimulator(TrainingFunction(), seed=0)
    round = SimulatedRound(run, 1, run.inputs(1).files, simulator, "failures")

    pipeline = beam.Pipeline(FnApiRunner())
    _ = pipeline | SimulateClients(round, name_population(3).clients)

    assert pipeline.to_runner_api().ByteSize() < 100_000
