"""The TFLite graph, in TFLite's interpreter, gives the update that the TensorFlow graph gives."""

import numpy as np
import pytest
import tensorflow as tf
from flatbuffers import flexbuffers

import fedbeam
from fedbeam import checkpoints
from fedbeam.clients.graphs.runner import ClientRunner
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


def in_tflite(folder, plan, client_init, examples):
    interpreter = tf.lite.Interpreter(
        model_content=with_examples_as_the_token(plan.client_tflite_graph_bytes)
    )
    (folder / "init.ckpt").write_bytes(client_init)
    feeds = {
        "data_token": np.array(examples, object),
        "input_filepath": np.array(bytes(folder / "init.ckpt")),
        "output_filepath": np.array(bytes(folder / "update.ckpt")),
    }
    inputs = {tensor["name"]: tensor["index"] for tensor in interpreter.get_input_details()}
    interpreter.resize_tensor_input(inputs["data_token"], [len(examples)])
    interpreter.allocate_tensors()
    for name, index in inputs.items():
        interpreter.set_tensor(index, feeds[name])
    interpreter.invoke()
    outputs = interpreter.get_output_details()
    secure = {f"{tensor['name']}:0": interpreter.get_tensor(tensor["index"]) for tensor in outputs}
    return checkpoints.decode((folder / "update.ckpt").read_bytes()), secure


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
