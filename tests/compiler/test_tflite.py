"""The TFLite graph, in TFLite's interpreter, gives the update that the TensorFlow graph gives."""

import os
import pathlib

import numpy as np
import pytest
import tensorflow as tf
from flatbuffers import flexbuffers

import fedbeam
from fedbeam import checkpoints
from fedbeam.clients.graphs.runner import ClientRunner
from fedbeam.protos import Plan
from tests.compiler import counting, learning, reference
from tests.simulation.records import serialized


def with_examples_as_the_token(flatbuffer):
    """Swaps the device's dataset op for one that yields the elements of the token."""
    from tensorflow.lite.tools import flatbuffer_utils

    model = flatbuffer_utils.convert_bytearray_to_object(flatbuffer)
    [index] = [
        i for i, c in enumerate(model.operatorCodes) if c.customCode == b"FlexExternalDataset"
    ]
    model.operatorCodes[index].customCode = b"FlexTensorSliceDataset"
    node = tf.compat.v1.NodeDef(name="examples", op="TensorSliceDataset", input=["token"])
    node.attr["Toutput_types"].list.type.append(tf.string.as_datatype_enum)
    node.attr["output_shapes"].list.shape.add()
    for operator in model.subgraphs[0].operators:
        if operator.opcodeIndex == index:
            operator.inputs = operator.inputs[:1]
            options = flexbuffers.Dumps([node.op, node.SerializeToString().decode()])
            operator.customOptions = list(options)
    return flatbuffer_utils.convert_object_to_bytearray(model)


def inputs_of(plan):
    """Returns the model's input for each thing that a device feeds, found by name as it does."""
    phase = plan.phase[0].client_phase
    names = {
        "token": phase.tensorflow_spec.dataset_token_tensor_name,
        "init": phase.federated_compute.input_filepath_tensor_name,
        "update": phase.federated_compute.output_filepath_tensor_name,
    }
    model = tf.lite.Interpreter(model_content=plan.client_tflite_graph_bytes)
    inputs = {tensor["name"]: tensor["index"] for tensor in model.get_input_details()}
    assert inputs.keys() == set(filter(None, names.values())), "Unexpected input tensor"
    return {role: inputs[name] for role, name in names.items() if name}


def in_tflite(folder, plan, client_init, examples):
    interpreter = tf.lite.Interpreter(
        model_content=with_examples_as_the_token(plan.client_tflite_graph_bytes)
    )
    (folder / "init").write_bytes(client_init)
    inputs = inputs_of(plan)
    interpreter.resize_tensor_input(inputs["token"], [len(examples)])
    interpreter.allocate_tensors()
    for role, index in inputs.items():
        fed = np.array(examples, object) if role == "token" else np.array(bytes(folder / role))
        interpreter.set_tensor(index, fed)
    interpreter.invoke()
    outputs = interpreter.get_output_details()
    secure = {tensor["name"]: interpreter.get_tensor(tensor["index"]) for tensor in outputs}
    return checkpoints.decode((folder / "update").read_bytes()), secure


def compare(folder, compiled, examples):
    examples = list(map(serialized, examples))
    with fedbeam.Session(*compiled) as session:
        client_init = session.client_checkpoint
        wanted = ClientRunner(session.client_plan).run(lambda uri: examples, client_init)

    plain, secure = in_tflite(folder, compiled.plan, client_init, examples)

    reference.assert_close(plain, wanted.plain, 1e-6)
    reference.assert_close(secure, wanted.secure, 1e-6)


@pytest.mark.parametrize(
    ("name", "phase"),
    [
        ("weighted", "v1"),
        ("weighted", "v2"),
        *(
            pytest.param(name, None, marks=pytest.mark.slow)
            for name in ["client_adam", "fed_prox", "mime_lite", "evaluation", "robust", "dp"]
        ),
    ],
)
def test_training_gives_the_same_update(tmp_path, name, phase):
    compiled = fedbeam.compile_plan(
        learning.PROCESSES[name], phase=phase, preprocess=learning.parser()
    )

    compare(tmp_path, compiled, learning.regression_examples(np.random.default_rng(0), 11))


@pytest.mark.parametrize("phase", ["v1", "v2"])
def test_secure_tensors_are_outputs(tmp_path, phase):
    def body(state, data):
        totals = counting.totals(data)
        secure = counting.tff.federated_secure_sum(totals, 10_000)
        return counting.plus(state, secure), counting.tff.federated_sum(totals)

    compiled = fedbeam.compile_plan(counting.process(body), phase=phase)

    assert compiled.plan.phase[0].client_phase.tensorflow_spec.output_tensor_specs
    compare(tmp_path, compiled, counting.counted_examples(np.random.default_rng(0), 5))


@pytest.mark.skipif(not os.environ.get("FEDBEAM_TEST_ODP"), reason="needs ODP's plans")
@pytest.mark.parametrize("name", ["eval", "train"])
def test_the_plans_that_real_devices_run_are_fed_by_the_same_rule(name):
    path = pathlib.Path(os.environ["FEDBEAM_TEST_ODP"], name, "plan.pb")

    assert inputs_of(Plan.FromString(path.read_bytes())).keys() == {"token", "init", "update"}
