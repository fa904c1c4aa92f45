import numpy as np

from tests.support.model_runs import ModelRun


def test_threads_with_no_shuffle_drop_the_same_outliers_as_several_workers(tmp_path):
    deltas = np.random.default_rng(0).standard_normal((11, 100_000), "f4")
    deltas[[2, 9]] *= 1e6

    def outcome(*options):
        run = ModelRun(
            tmp_path / "".join(["run", *options]), {"w": np.zeros(100_000, "f4")}, shard_size=3
        )
        run.upload_all({"w": delta} for delta in deltas)
        return run.round(options=options).rejected, run.savepoint()

    rejected, _ = alone = outcome()

    assert rejected.keys() == {"c0002", "c0009"}
    assert outcome("--direct_num_workers=1") == outcome("--direct_num_workers=3") == alone
