"""What works in the compiling process, and would not on a device, is refused or warned of."""

import numpy as np
import pytest
import tensorflow as tf

import fedbeam
from fedbeam.compiler import plans
from fedbeam.compiler.federated import tff
from fedbeam.errors import PlanError, RoundError
from tests.compiler import counting, learning, reference


def with_a_vocabulary_file(examples):
    lines = tf.lookup.TextFileInitializer(__file__, tf.string, -2, tf.int64, -1)
    table = tf.lookup.StaticHashTable(lines, 0)
    return examples.filter(lambda example: table.lookup(example) == 0)


def from_a_generator(examples):
    strings = tf.TensorSpec((), tf.string)
    return examples.concatenate(tf.data.Dataset.from_generator(list, output_signature=strings))


def calling(wrapper):
    return lambda data: data.map(lambda x: tf.reshape(wrapper(lambda y: y, [x], tf.string), ()))


UNPORTABLE = [
    (lambda examples: examples.cache("cached"), r"in a file.*\.cache\(\) with no path"),
    (lambda examples: examples.snapshot("kept"), "keeps a dataset in a file"),
    (calling(tf.numpy_function), "calls Python.*TensorFlow's ops"),
    (calling(tf.py_function), "calls Python"),
    (from_a_generator, "calls Python"),
]


@pytest.mark.parametrize(
    ("preprocess", "message"),
    [
        *UNPORTABLE,
        (with_a_vocabulary_file, "reads a file.*KeyValueTensorInitializer"),
        (lambda examples: examples.map(lambda _: tf.io.read_file("mine")), "reads a file"),
    ],
)
def test_compile_refuses_client_work_that_needs_this_machine(preprocess, message):
    with pytest.raises(PlanError, match=message):
        fedbeam.compile_plan(counting.no_broadcast, preprocess=preprocess)


@pytest.mark.parametrize(("preprocess", "message"), UNPORTABLE[0:3:2])
def test_check_refuses_it_in_the_plan_of_another_builder(preprocess, message, monkeypatch):
    monkeypatch.setattr(plans, "review", lambda plan: None)
    plan, _ = fedbeam.compile_plan(counting.no_broadcast, preprocess=preprocess, tflite=False)

    with pytest.raises(PlanError, match=f"cannot run: its client graph .*{message}"):
        fedbeam.check(plan)


def test_python_on_the_server_is_refused():
    def body(state, data):
        step = counting.local(lambda x: tf.reshape(tf.numpy_function(abs, [x], tf.int32), ()))
        return tff.federated_map(step, tff.federated_sum(counting.totals(data))), ()

    with pytest.raises(PlanError, match="The server's work calls Python"):
        fedbeam.compile_plan(counting.process(body))


@pytest.mark.parametrize("phase", ["v1", "v2"])
def test_an_assertion_on_the_server_still_stops_the_round(tmp_path, phase):
    @counting.local(np.int32)
    def checked(total):
        with tf.control_dependencies([tf.Assert(total < 5, [tf.cast(total, tf.float32)])]):
            return tf.identity(total)

    def body(state, data):
        return tff.federated_map(checked, tff.federated_sum(counting.totals(data))), ()

    compiled = fedbeam.compile_plan(counting.process(body), phase=phase, tflite=False)

    with pytest.raises(RoundError, match="server step failed"):
        reference.in_fedbeam(tmp_path, compiled, [{"a": [{"count": [9]}]}])


def test_a_cache_in_memory_is_each_clients_own(tmp_path):
    compiled = fedbeam.compile_plan(counting.empty_state, preprocess=lambda data: data.cache())
    clients = {name: [{"count": [count]}] for name, count in zip("abc", (1, 10, 100), strict=True)}

    results = reference.in_fedbeam(tmp_path, compiled, [clients, clients])

    assert [each.metrics["server"] for each in results] == [111, 111]


def make_table():
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], ["b"]), "c").lookup


@pytest.mark.parametrize("make", [make_table, lambda: tf.Variable("a").__add__])
def test_a_table_or_variable_from_outside_the_preprocessing_is_named(make):
    outside = make()

    with pytest.raises(PlanError, match=r"made outside it.*Make it inside"):
        fedbeam.compile_plan(counting.no_broadcast, preprocess=lambda data: data.map(outside))
    assert fedbeam.compile_plan(
        counting.no_broadcast, preprocess=lambda data: data.map(make_table()), tflite=False
    )


def with_norm(layer):
    def build():
        # Within a nested model, TFF itself does not notice it.
        inner = tf.keras.Sequential([tf.keras.layers.Dense(3), layer()])
        model = tf.keras.Sequential([tf.keras.Input([4]), inner, tf.keras.layers.Dense(1)])
        spec = counting.Fields(x=tf.TensorSpec([None, 4]), y=tf.TensorSpec([None, 1]))
        return tff.learning.models.from_keras_model(model, tf.keras.losses.MeanSquaredError(), spec)

    return build


@pytest.mark.parametrize(
    ("layer", "trains", "warns"),
    [
        (tf.keras.layers.BatchNormalization, True, True),
        pytest.param(tf.keras.layers.BatchNormalization, False, False, marks=pytest.mark.slow),
        pytest.param(tf.keras.layers.LayerNormalization, True, False, marks=pytest.mark.slow),
    ],
)
def test_statistics_that_never_reach_the_server_are_warned_of(layer, trains, warns, caplog):
    if trains:
        sgd = learning.optimizers.build_sgdm(0.1)
        process = learning.algorithms.build_unweighted_fed_avg(with_norm(layer), sgd)
    else:
        process = learning.algorithms.build_fed_eval(with_norm(layer))

    fedbeam.compile_plan(process, preprocess=learning.parser(), tflite=False)

    assert ("GroupNormalization" in caplog.text and "init --model" in caplog.text) == warns


def test_a_functional_model_can_be_saved_and_loaded(tmp_path):
    models, keras = (
        tff.learning.models,
        tf.keras.Sequential([tf.keras.layers.Dense(1, input_dim=2)]),
    )
    batch = (tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1]))
    model = models.functional_model_from_keras(keras, tf.keras.losses.MeanSquaredError(), batch)

    models.save_functional_model(model, str(tmp_path))

    loaded = models.load_functional_model(str(tmp_path))
    np.testing.assert_equal(loaded.initial_weights, model.initial_weights)
