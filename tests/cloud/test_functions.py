import numpy as np
import pytest

import fedbeam
from tests.support import cloud


def train(weights, config):
    if config["client"] == "0":
        raise KeyError("no data")
    return [weights[0] + np.random.default_rng(config["seed"]).random(4)], 3, {}


@pytest.mark.slow
def test_functions_give_the_same_model_on_a_cluster_and_a_bucket_as_here(s3, name, tmp_path):
    def trained(run, options):
        notes = []
        fedbeam.init_run(run, model=[np.zeros(4, "f4")], min_clients=2)
        fedbeam.simulate(run, None, 5, 2, options, train=train, on_setback=notes.append)
        (found,) = fedbeam.evaluate(run, options=options, function=lambda w: {"w": w[0]})
        assert ["KeyError: 'no data'" in note for note in notes] == [True, True]
        return found.metrics["w"]

    with cloud.dask_cluster() as cluster:
        flags = ["--runner=DaskRunner", f"--dask_client_address={cluster.scheduler_address}"]
        there = trained(s3.folder(name), flags)

    assert there == trained(tmp_path / "run", None) != [0] * 4
