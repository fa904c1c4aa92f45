import numpy as np

from tests.support.model_runs import ModelRun


def test_one_worker_with_no_shuffle_drops_the_same_outliers_as_several(tmp_path):
    deltas = np.random.default_rng(0).standard_normal((11, 5), "f4")
    deltas[[2, 9]] *= 1e6

    def outcome(workers):
        run = ModelRun(tmp_path / str(workers), {"w": np.zeros(5, "f4")}, shard_size=3)
        run.upload_all({"w": delta} for delta in deltas)
        return run.round(options=[f"--direct_num_workers={workers}"]).rejected, run.savepoint()

    rejected, _ = alone = outcome(1)

    assert rejected.keys() == {"c0002", "c0009"}
    assert outcome(3) == alone
