"""JAX computations compile, and give what JAX itself gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedbeam
from fedbeam.compiler.federated import tff
from fedbeam.errors import PlanError
from tests.compiler import counting, learning, reference, with_jax


@pytest.mark.parametrize("phase", [pytest.param("v1", marks=pytest.mark.slow), "v2"])
def test_three_rounds_agree_with_jax(tmp_path, phase, caplog):
    rounds = reference.three_rounds(learning.regression_examples)
    compiled = fedbeam.compile_plan(with_jax.process, phase=phase)

    results = reference.in_fedbeam(tmp_path, compiled, rounds)

    for result, wanted in zip(results, with_jax.in_jax(rounds), strict=True):
        reference.assert_close(reference.savepoint(result), wanted)
    assert fedbeam.replay(tmp_path / "run").ok
    assert not compiled.plan.client_tflite_graph_bytes
    assert "Android devices cannot run it: its clients run JAX" in caplog.text


def on_the_server(function):
    def body(state, data):
        total = tff.federated_sum(counting.totals(data))
        step = tff.jax.computation(function, np.int32, np.int32)
        return tff.federated_map(step, (state, total)), ()

    return counting.process(body)


def test_jax_on_the_server_alone_leaves_devices_their_graph(tmp_path):
    compiled = fedbeam.compile_plan(on_the_server(lambda unused, total: 2 * total))

    [result] = reference.in_fedbeam(tmp_path, compiled, [{"a": [{"count": [21]}]}])

    assert reference.savepoint(result) == {"server": 42}
    assert compiled.plan.client_tflite_graph_bytes


@pytest.mark.parametrize(
    "function",
    [
        lambda state, total: jnp.int32(jnp.linalg.cholesky(jnp.eye(3) * total)[0, 0]),
        lambda state, total: jax.pure_callback(abs, total, total),
    ],
)
def test_a_call_into_the_process_of_jax_is_refused(function):
    with pytest.raises(PlanError, match=r"calls \w+, which only JAX's own process has"):
        fedbeam.compile_plan(on_the_server(function))
