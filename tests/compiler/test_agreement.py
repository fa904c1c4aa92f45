"""Three rounds through compile, simulate and round give what TFF's own runtime gives."""

import pytest

import fedbeam
from fedbeam.errors import PlanError
from tests.compiler import counting, learning, reference

V1_ONLY = {"custom_aggregate", "compression", "quantized"}
IN_THE_DEFAULT_SUITE = {"momentum", "secure_sums", "custom_aggregate", "growing_state"}
# Eight-bit quantization rounds at random. One step is a 255th of an update's range.
TOLERANCES = {"quantized": 2e-2}


def cases(processes):
    return [
        pytest.param(name, marks=[] if name in IN_THE_DEFAULT_SUITE else pytest.mark.slow)
        for name in processes
    ]


def check(folder, name, initialize, next_round, rounds, **preprocess):
    compiled = fedbeam.compile_plan(initialize, next_round, **preprocess)
    assert compiled.plan.phase[0].HasField("server_phase_v2") == (name not in V1_ONLY)
    plans = [compiled]
    if name in V1_ONLY:
        with pytest.raises(PlanError, match="Use the phase v1"):
            fedbeam.compile_plan(initialize, next_round, phase="v2", **preprocess)
    else:
        v1 = fedbeam.compile_plan(initialize, next_round, phase="v1", **preprocess)
        plans.append(v1._replace(checkpoint=compiled.checkpoint))
    wanted = reference.in_tff(next_round, compiled.checkpoint, rounds, **preprocess)

    for index, plan in enumerate(plans):
        assert plan.plan.client_tflite_graph_bytes
        results = reference.in_fedbeam(folder / str(index), plan, rounds)
        for result, tensors in zip(results, wanted, strict=True):
            reference.assert_close(reference.savepoint(result), tensors, TOLERANCES.get(name, 1e-5))
            reported = {"metrics" + key.removeprefix("server") for key in result.metrics}
            assert reported == {key for key in tensors if key.startswith("metrics")}


@pytest.mark.parametrize("name", cases(learning.PROCESSES))
def test_learning_process_agrees_with_tff(tmp_path, name):
    process = learning.PROCESSES[name]()
    rounds = reference.three_rounds(learning.regression_examples)

    check(tmp_path, name, process.initialize, process.next, rounds, preprocess=learning.parser())


@pytest.mark.parametrize("name", cases(counting.PROCESSES))
def test_computation_agrees_with_tff(tmp_path, name):
    rounds = reference.three_rounds(counting.counted_examples)

    check(tmp_path, name, *counting.PROCESSES[name](), rounds)
