import numpy as np
import pytest
import tensorflow as tf
from tensorflow.lite.python.convert import register_custom_opdefs

import fedbeam
from fedbeam import checkpoints
from fedbeam.protos import plan_pb2 as pb
from tests.support.corpus import Case, read_tensors
from tests.support.plans import v1_plan

SERVE_SLICES = """
    name: "ServeSlices" is_stateful: true
    input_arg { name: "token" type: DT_STRING }
    input_arg { name: "values" type_list_attr: "ServerValType" }
    input_arg { name: "max_key" type: DT_INT32 }
    input_arg { name: "initialize" type: DT_STRING }
    input_arg { name: "names" type: DT_STRING number_attr: "NumTensorsInServerVal" }
    input_arg { name: "key" type: DT_STRING }
    input_arg { name: "file" type: DT_STRING }
    input_arg { name: "target" type: DT_STRING }
    output_arg { name: "served_at_id" type: DT_STRING }
    attr { name: "NumTensorsInServerVal" type: "int" has_minimum: true }
    attr { name: "ServerValType" type: "list(type)" has_minimum: true }
"""


def serve_slices(token, value, max_key, initialize, value_name, key, file, target):
    from tensorflow.python.framework import op_def_library, op_def_registry

    if not op_def_registry.get("ServeSlices"):
        register_custom_opdefs([SERVE_SLICES])
    return op_def_library.apply_op(
        "ServeSlices", token=token, values=[value], max_key=max_key, initialize=initialize,
        names=[value_name], key=key, file=file, target=target,
    )  # fmt: skip


def logging_plan(log_path, cond=None):
    """Every op appends its name to a file. No output is a checkpoint but the savepoint."""
    cond = cond or (lambda condition, then, otherwise: then())
    with tf.Graph().as_default() as graph:
        path, token = (
            tf.compat.v1.placeholder(tf.string, []),
            tf.compat.v1.placeholder_with_default("", []),
        )
        state = tf.Variable("nothing")

        def logged(name, *ops):
            with tf.control_dependencies(ops):
                return tf.raw_ops.PrintV2(input=name, output_stream=f"file://{log_path}").name

        def checkpoint_op(name, save=(), restore=(), **fields):
            return pb.CheckpointOp(
                before_restore_op=logged(f"{name} before-restore"),
                after_restore_op=logged(f"{name} after-restore"),
                before_save_op=logged(f"{name} before-save"),
                after_save_op=logged(f"{name} after-save"),
                saver_def={
                    "filename_tensor_name": path.name,
                    "restore_op_name": logged(f"{name} restore", *restore),
                    "save_tensor_name": logged(f"{name} save", *save),
                },
                **fields,
            )

        value, key = tf.compat.v1.placeholder(tf.string, []), tf.compat.v1.placeholder(tf.int32, [])
        initialize = logged("slice initialize")
        target = logged("slice save", tf.io.write_file(path, value + tf.as_string(key)))
        current = state.read_value()
        served_at = cond(
            tf.not_equal(token, ""),
            lambda: serve_slices(
                token, current, 1, initialize, value.name, key.name, path.name, target
            ),
            lambda: tf.constant("no slices"),
        )
        restored = tf.raw_ops.Restore(file_pattern=path, tensor_name="state", dt=tf.string)
        plan = pb.Plan(
            server_savepoint=checkpoint_op(
                "savepoint",
                save=[tf.raw_ops.Save(filename=path, tensor_names=["state"], data=[current])],
                restore=[state.assign(tf.reshape(restored, []))],
            )
        )
        phase = pb.ServerPhase(
            phase_init_op=logged("phase init"),
            write_client_init=checkpoint_op(
                "client init",
                save=[tf.io.write_file(path, served_at)],
                session_token_tensor_name=token.name,
            ),
            read_intermediate_update=checkpoint_op(
                "intermediate", restore=[state.assign(current + tf.io.read_file(path))]
            ),
            apply_aggregrated_updates_op=logged("apply"),
        )
    plan.phase.add(server_phase=phase)
    plan.server_graph_bytes.Pack(graph.as_graph_def())
    return plan


def old_cond(*arguments):
    tf.compat.v1.disable_control_flow_v2()
    try:
        return tf.compat.v1.cond(*arguments)
    finally:
        tf.compat.v1.enable_control_flow_v2()


STATE = checkpoints.encode({"state": np.array(b"old", object)})


@pytest.mark.parametrize("cond", [None, tf.cond, old_cond])
def test_ops_run_in_the_documented_order(cond, tmp_path):
    with fedbeam.Session(logging_plan(tmp_path / "log", cond), STATE) as session:
        assert session.slices == {session.client_checkpoint.decode(): [b"old0", b"old1"]}
        savepoint = session.finalize(b"+new")

    assert checkpoints.decode(savepoint)["state"] == b"old+new"
    assert (tmp_path / "log").read_text().splitlines() == [
        *("savepoint before-restore", "savepoint restore", "savepoint after-restore"),
        "phase init",
        *("client init before-save", "client init save", "client init after-save"),
        *("slice initialize", "slice save") * 2,
        *("intermediate before-restore", "intermediate restore", "intermediate after-restore"),
        "apply",
        *("savepoint before-save", "savepoint save", "savepoint after-save"),
    ]


@pytest.mark.parametrize("cond", [tf.cond, old_cond])
def test_no_session_token_means_no_slices(cond, tmp_path):
    plan = logging_plan(tmp_path / "log", cond)
    plan.phase[0].server_phase.write_client_init.session_token_tensor_name = ""

    with fedbeam.Session(plan, STATE) as session:
        assert (session.slices, session.client_checkpoint) == ({}, b"no slices")


def test_without_a_savepoint_op_the_checkpoint_is_not_loaded():
    plan = v1_plan({"w": np.full((), 7, "f4")})
    plan.ClearField("server_savepoint")
    plan.phase[0].server_phase.phase_init_op = "server/w/Assign"

    with fedbeam.Session(plan.SerializeToString(), b"no checkpoint") as session:
        assert checkpoints.decode(session.client_checkpoint) == {"client/w": 7}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda plan: plan.ClearField("phase"),
        lambda plan: plan.phase.append(plan.phase[0]),
        lambda plan: plan.phase[0].ClearField("server_phase"),
        lambda plan: setattr(plan.phase[0].server_phase, "apply_aggregrated_updates_op", "absent"),
        lambda plan: setattr(plan.server_savepoint, "after_save_op", "absent"),
    ],
)
def test_a_broken_plan_is_a_value_error(spoil):
    plan = v1_plan({"w": np.zeros((), "f4")})
    spoil(plan)

    with pytest.raises(ValueError, match="The plan cannot run"):
        fedbeam.Session(plan, b"")


def test_the_client_plan_has_only_what_the_plan_has():
    plan = v1_plan({"w": np.zeros((), "f4")})
    plan.client_graph_bytes.value = b"graph"
    plan.phase[0].client_phase.MergeFromString(b"\x4a\x02hi")  # A field that we do not know.
    bare = pb.ClientOnlyPlan.FromString(fedbeam.Session(plan).client_plan)
    plan.client_tflite_graph_bytes, plan.tensorflow_config_proto.value = b"lite", b"config"
    full = pb.ClientOnlyPlan.FromString(fedbeam.Session(plan).client_plan)

    assert [field.name for field, _ in bare.ListFields()] == ["graph", "phase"]
    assert (bare.graph, bare.phase.SerializeToString()) == (b"graph", b"\x4a\x02hi")
    assert (full.tflite_graph, full.tensorflow_config_proto.value) == (b"lite", b"config")


@pytest.mark.parametrize("name", ["count_sum-v1", "count_sum-v2"])
def test_finalize_gives_the_corpus_savepoint_once(name):
    case = Case(name)
    updates = [read_tensors(path) for path in case.updates(1).iterdir()]
    totals = {
        f"intermediate_update/0/{n}": np.int32(sum(update[f"update/{n}"] for update in updates))
        for n in range(2)
    }
    files = [(case.folder / file).read_bytes() for file in ("plan.pb", "initial.ckpt")]

    with fedbeam.Session(*files) as session:
        savepoint = session.finalize(checkpoints.encode(totals))
        with pytest.raises(ValueError, match="over"):
            session.finalize(checkpoints.encode(totals))

    assert savepoint == (case.folder / "round-1" / "savepoint.ckpt").read_bytes()
