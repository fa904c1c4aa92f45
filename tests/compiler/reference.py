"""Runs a process both in TFF's own runtime and through compile, simulate and round."""

from pathlib import Path

import numpy as np
import tensorflow as tf

import fedbeam
from fedbeam import checkpoints
from fedbeam.compiler.federated import temporary_runtime, tff
from fedbeam.compiler.values import from_tensors, to_tensors
from tests.simulation.records import serialized, write_clients

SIZES = [[3, 9, 5, 14, 1], [8, 2, 11, 6, 4, 13, 7], [10, 5, 2, 12]]


def three_rounds(make_examples):
    random = np.random.default_rng(7)
    return [
        {f"client-{index}": make_examples(random, size) for index, size in enumerate(sizes)}
        for sizes in SIZES
    ]


def start(run, compiled):
    fedbeam.init_run(
        run,
        plan=compiled.plan.SerializeToString(),
        checkpoint=compiled.checkpoint,
        min_clients=1,
        clear_secure_sums=True,
    )
    return run


def savepoint(result):
    return checkpoints.decode(Path(result.savepoint).read_bytes())


def in_fedbeam(folder, compiled, rounds):
    run = start(folder / "run", compiled)
    results = []
    for number, clients in enumerate(rounds):
        data = write_clients(folder / f"data-{number}", clients)
        results += fedbeam.simulate(run, data, clients=len(clients), rounds=1)
        assert results[-1].accepted == len(clients)
    return results


def in_tff(next_round, checkpoint, rounds, preprocess=lambda examples: examples):
    """Each round's state and metrics, as a savepoint's tensors."""
    _, metrics_type = next_round.type_signature.result
    state = from_tensors(checkpoints.decode(checkpoint), next_round.type_signature.parameter[0])
    # TFF's runtime has no secure sums. Its tests replace them with plain ones, as this does.
    insecure = tff.backends.test.compiler.replace_secure_intrinsics_with_bodies
    runnable = tff.framework.ConcreteComputation.with_type(
        insecure(next_round), next_round.type_signature
    )
    savepoints = []
    with temporary_runtime():
        for clients in rounds:
            data = [
                preprocess(tf.data.Dataset.from_tensor_slices(list(map(serialized, examples))))
                for examples in clients.values()
            ]
            state, metrics = runnable(state, data)
            savepoints.append(
                to_tensors(state, next_round.type_signature.parameter[0])
                | to_tensors(metrics, metrics_type, "metrics")
            )
    return savepoints


def assert_close(found, wanted, tolerance=1e-5):
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        if tensor.dtype.kind == "f":
            np.testing.assert_allclose(found[name], tensor, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], tensor, err_msg=name)
