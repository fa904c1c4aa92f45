"""What else TensorFlow calls a checkpoint is named, when it is given as a plan's."""

import pytest
import tensorflow as tf

from tests.support.corpus import Case


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("saved"), tf.Module()
    module.weights = tf.Variable([1.0])
    tf.train.Checkpoint(module).save(str(folder / "bundles/model"))
    tf.saved_model.save(module, str(folder / "model"))
    return folder


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("bundles/model-1", "is the prefix of a TensorFlow bundle"),
        ("bundles/model-1.index", "the index of a TensorFlow bundle"),
        ("bundles/model-1.data-00000-of-00001", "is a part of a TensorFlow bundle"),
        ("bundles/", "is a folder of TensorFlow bundles"),
        ("model", "is a SavedModel folder"),
        ("model/saved_model.pb", "is the graph of a SavedModel"),
        ("bundles/model-2", "does not exist"),
    ],
)
def test_init_names_the_real_cause(cli, saved, tmp_path, path, cause):
    files = ["--plan", Case("count_sum-v2").folder / "plan.pb", "--checkpoint", f"{saved}/{path}"]

    finished = cli("init", tmp_path / "run", *files, "--min-clients", 1)

    assert (finished.status, (tmp_path / "run").exists()) == (1, False)
    assert cause in finished.err
