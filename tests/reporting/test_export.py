import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import fedbeam
from fedbeam.errors import StorageError
from fedbeam.runs.expiry import Expiry
from fedbeam.storage import read_file
from tests.support.corpus import Case, read_tensors, savepoint_path, snapshot
from tests.support.model_runs import ModelRun, floats
from tests.support.plans import SmallRun, sum_run, v1_plan

MODEL = "server/global_model_weights"
INPUTS = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


def keras_model(normalized=False, depth=6, width=4):
    """Its layers are all alike, so weights in a wrong order would fit."""
    layers = [tf.keras.layers.Dense(width, "tanh") for _ in range(depth)]
    middle = [tf.keras.layers.BatchNormalization()] if normalized else []
    return tf.keras.Sequential([tf.keras.Input([4]), layers[0], *middle, *layers[1:]])


def trained_like(folder, model):
    """Gives the model random weights, and returns a run whose round 1 arrives at them."""
    random = np.random.default_rng(1)
    model.set_weights(
        [random.uniform(0.1, 1, w.shape) - (w.ndim - 1) / 2 for w in model.get_weights()]
    )
    groups = {"trainable": model.trainable_weights, "non_trainable": model.non_trainable_weights}
    state = {
        f"global_model_weights/{group}/{index}": variable.numpy()
        for group, variables in groups.items()
        for index, variable in enumerate(variables)
    } | {"finalizer/accumulator/0": np.ones(4, np.float32)}
    run = sum_run(folder, zeros={name: np.zeros_like(t) for name, t in state.items()})
    run.upload({"client": state}).round()
    return folder


def exported_weights(file):
    tensors = np.load(file) if file.suffix == ".npz" else safetensors.numpy.load_file(file)
    return [tensors[name] for name in sorted(tensors)]


@pytest.mark.parametrize("name", ["model.npz", "model.safetensors"])
def test_twelve_exported_tensors_predict_as_the_trained_model(tmp_path, cli, name):
    run = trained_like(tmp_path / "run", original := keras_model())

    assert "12 tensors of round 1" in cli("export", run, "--out", tmp_path / name).out

    (loaded := keras_model()).set_weights(exported_weights(tmp_path / name))
    np.testing.assert_array_equal(loaded(INPUTS), original(INPUTS))


def test_keras_gets_trainable_and_other_weights_each_in_their_place(tmp_path):
    run = trained_like(tmp_path, original := keras_model(normalized=True))

    loaded = fedbeam.load_into_keras(keras_model(normalized=True), run)

    np.testing.assert_array_equal(loaded(INPUTS), original(INPUTS))


@pytest.mark.slow
@pytest.mark.tff
@pytest.mark.parametrize("phase", ["v1", "v2"])
def test_a_model_that_tff_compiled_predicts_as_its_trained_state(tmp_path, phase):
    from fedbeam.compiler.federated import tff
    from fedbeam.compiler.values import from_tensors
    from tests.simulation.records import write_clients

    def model():
        batch, loss = (tf.TensorSpec([None, 4]),) * 2, tf.keras.losses.MeanSquaredError()
        return tff.learning.models.from_keras_model(keras_model(normalized=True), loss, batch)

    def preprocess(examples):
        features = {"x": tf.io.FixedLenFeature([4], tf.float32)}
        return examples.batch(4).map(lambda batch: (tf.io.parse_example(batch, features)["x"],) * 2)

    optimizer = tff.learning.optimizers.build_sgdm(0.1)
    process = tff.learning.algorithms.build_weighted_fed_avg(model, optimizer)
    plan, checkpoint = fedbeam.compile_plan(
        process, preprocess=preprocess, phase=phase, tflite=False
    )
    fedbeam.init_run(run := tmp_path / "run", plan=plan, checkpoint=checkpoint, min_clients=1)
    data = write_clients(tmp_path / "data", {"a": [{"x": x} for x in INPUTS.tolist()]})
    fedbeam.simulate(run, data, clients=1, rounds=2)

    state = from_tensors(fedbeam.load_savepoint(run), process.state_type)
    state.global_model_weights.assign_weights_to(original := keras_model(normalized=True))
    loaded = fedbeam.load_into_keras(keras_model(normalized=True), run)
    fedbeam.export(run, tmp_path / "model.safetensors")

    np.testing.assert_array_equal(loaded(INPUTS), original(INPUTS))
    np.testing.assert_equal(
        exported_weights(tmp_path / "model.safetensors"),
        [*state.global_model_weights.trainable, *state.global_model_weights.non_trainable],
    )


@pytest.mark.parametrize(
    ("shape", "message"), [({"width": 5}, "trainable/0 of"), ({"depth": 5}, "has 12 weights")]
)
def test_a_keras_model_that_does_not_fit_is_left_alone(tmp_path, shape, message):
    run, other = trained_like(tmp_path, keras_model()), keras_model(**shape)
    before = other.get_weights()

    with pytest.raises(fedbeam.FedbeamError, match=message):
        fedbeam.load_into_keras(other, run)

    np.testing.assert_equal(other.get_weights(), before)


def test_a_savepoint_loads_from_a_run_a_bucket_or_a_file(trained, bucket):
    file = savepoint_path(trained, 2)

    for arguments in [(trained, 2), (bucket(trained), 2), (file,)]:
        loaded = fedbeam.load_savepoint(*arguments)
        np.testing.assert_equal(loaded, read_tensors(file))
        assert all(tensor.flags.writeable for tensor in loaded.values())


def test_the_initial_model_exports_into_a_bucket(trained, bucket):
    url = bucket(trained)

    fedbeam.export(url, f"{url}.safetensors", round=0)

    initial = read_tensors(savepoint_path(trained, 0))
    np.testing.assert_equal(
        safetensors.numpy.load(read_file(f"{url}.safetensors")),
        {f"00{n}_trainable_{n}": initial[f"{MODEL}/trainable/{n}"] for n in range(4)},
    )


def test_a_round_is_not_silently_ignored(trained, tmp_path, cli):
    done = cli("export", trained, "--round", 2, "--tensorboard", tmp_path / "events")

    assert done.status == 2
    assert "Add --out" in done.err


def test_what_cannot_be_exported_is_explained(run, tmp_path, cli):
    fedbeam.expire(run, keep_uploads=1, keep_savepoints=1, yes=True)
    stateless, out = Case("empty_state-v2").init(tmp_path / "stateless"), tmp_path / "model.npz"

    assert "has expired. Choose round 3" in cli("export", run, "--round", 2, "--out", out).err
    assert "rounds 0 to 3" in cli("export", run, "--round", 4, "--out", out).err
    assert ".safetensors or .npz" in cli("export", run, "--out", tmp_path / "model.h5").err
    assert "no model" in cli("export", stateless, "--out", out).err
    assert not out.exists()


def test_an_export_replaces_no_file_of_the_run(tmp_path, cli):
    ModelRun(tmp_path, {"w": floats(1)})
    before = snapshot(tmp_path)

    done = cli("export", tmp_path, "--out", tmp_path / "rounds/000000/savepoint.safetensors")

    assert (done.status, "the run's own files" in done.err) == (2, True)
    assert snapshot(tmp_path) == before
    assert cli("export", tmp_path, "--out", tmp_path / "model.safetensors").status == 0


def test_a_past_model_keeps_the_tensors_that_a_later_plan_drops(tmp_path):
    zeros = {"a": np.zeros(2, "f4"), "b": np.zeros(3, "f4")}
    sum_run(tmp_path, zeros=zeros).upload({"client": 1}).round()
    fedbeam.configure(tmp_path, plan=v1_plan({"a": zeros["a"]}))

    assert [each.tolist() for each in fedbeam.load_weights(tmp_path, 1)] == [[1] * 2, [1] * 3]


def test_an_earlier_model_loads_by_a_numpy_integer_and_without_private_files(tmp_path, monkeypatch):
    def refuse(_run):
        raise StorageError("Permission denied.")

    run = ModelRun(tmp_path, {"w": floats(1)})
    run.upload("a", {"w": floats(2)})
    run.round()
    monkeypatch.setattr(Expiry, "read", refuse)

    assert fedbeam.load_weights(tmp_path, np.argmax([0.9, 0.8]))["w"] == 1


@pytest.mark.parametrize("is_replaced", [False, True])
def test_an_export_never_holds_a_noise_seed(is_replaced, tmp_path, cli):
    def with_noise(state, total):
        return total + tf.cast(tf.random.stateless_normal([2], seed=state), tf.int64)

    zeros = {"seed": np.zeros(2, "i8")}
    run = SmallRun(tmp_path / "run", v1_plan(zeros, apply=with_noise), zeros)

    if is_replaced:
        fedbeam.configure(run.folder, plan=v1_plan(zeros), yes=True)

    done = cli("export", run.folder, "--out", tmp_path / "model.npz")

    assert (done.status, "noise seed" in done.err) == (1, True)
    assert not (tmp_path / "model.npz").exists()
