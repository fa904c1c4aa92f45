"""A plan that was compiled from JAX runs on current TensorFlow, with no JAX."""

import pathlib

import numpy as np

import fedbeam
from tests.support.corpus import read_tensors

DATA = pathlib.Path(__file__).parents[1] / "data" / "jax"


def test_a_round_gives_what_jax_gave(tmp_path):
    files = {"plan": DATA / "plan.pb", "checkpoint": DATA / "initial.ckpt"}
    fedbeam.init_run(tmp_path, **files, min_clients=5)

    [result] = fedbeam.simulate(tmp_path, DATA / "clients")

    found, wanted = map(read_tensors, (pathlib.Path(result.savepoint), DATA / "expected.ckpt"))
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        np.testing.assert_allclose(found[name], tensor, 1e-5, 1e-5, err_msg=name)
