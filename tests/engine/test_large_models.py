"""What a round does to save memory changes no byte. Small models stand in for large ones."""

import gc
import os
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.function import Defun

import fedbeam
from fedbeam.compat.tensorflow import uses_onednn
from fedbeam.engine.graphs import runtime
from fedbeam.engine.graphs.graph import Graph
from fedbeam.errors import RoundError, StorageError
from fedbeam.privacy.seeds import Seed
from fedbeam.protos.graphs_pb2 import GraphDef
from tests.support.corpus import Case, savepoint_path, snapshot
from tests.support.plans import SmallRun, sum_run, v1_plan


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


def treat_as_large(monkeypatch):
    monkeypatch.setattr(runtime, "_MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr("fedbeam.engine.graphs.rewrites._LARGE_CONSTANT", 1)
    monkeypatch.setattr("fedbeam.steps.round._LARGEST_KEPT", 0)


@pytest.mark.parametrize(
    "name", ["compression-v1", "federated_select-v1", "fedavg_momentum-v1", "fedavg_momentum-v2"]
)
def test_files_go_through_disk_and_leave_nothing(name, tmp_path, temporary, monkeypatch):
    in_memory = Case(name).train(tmp_path / "memory", 2)
    treat_as_large(monkeypatch)

    on_disk = Case(name).train(tmp_path / "disk", 2)

    assert snapshot(on_disk / "clients") == snapshot(in_memory / "clients")
    assert savepoint_path(on_disk, 2).read_bytes() == savepoint_path(in_memory, 2).read_bytes()
    assert not list(temporary.glob("fedbeam*"))


@pytest.mark.parametrize("noisy", [False, True])
def test_a_function_that_is_called_by_name_gives_the_same_bytes(noisy, tmp_path, monkeypatch):
    @Defun(tf.float32, tf.float32)
    def step(state, total):
        return state - 0.1 * total + (tf.random.normal([3], seed=1) if noisy else 0)

    zeros = {name: np.zeros(3, "f4") for name in "ab"}
    SmallRun(tmp_path, v1_plan(zeros, apply=step), zeros).upload({"x": 1, "y": 0.3}).round()
    treat_as_large(monkeypatch)

    assert fedbeam.replay(tmp_path).ok


@pytest.mark.parametrize("kind", ["fast", "v2"])
def test_python_holds_no_copy_of_the_model_while_the_server_step_runs(kind, tmp_path, monkeypatch):
    zeros = {str(number): np.zeros(1 << 18, "f4") for number in range(8)}
    run, held = sum_run(tmp_path, kind, zeros).upload({"a": 1}), []
    run.round()
    run.upload({"a": 1, "b": 2})
    treat_as_large(monkeypatch)
    real = runtime.GraphSession.run

    def measuring(*arguments):
        held.append(tracemalloc.get_traced_memory()[0])
        return real(*arguments)

    monkeypatch.setattr(runtime.GraphSession, "run", measuring)
    gc.disable()
    tracemalloc.start()
    try:
        run.round()
    finally:
        tracemalloc.stop()
        gc.enable()

    assert held[0] < sum(zero.nbytes for zero in zeros.values()) / 2


@pytest.mark.slow
@pytest.mark.skipif(not uses_onednn(), reason="Only oneDNN calls for a child process.")
def test_a_child_process_gives_the_same_noise_and_the_same_errors(tmp_path, monkeypatch):
    def apply(state, total):
        with tf.control_dependencies([tf.Assert(total[0] < 5, [total])]):
            return state + total + tf.random.normal([3])

    zeros, replies, real = {"x": np.zeros(3, "f4")}, [], runtime.run_in_child
    run = SmallRun(tmp_path, v1_plan(zeros, apply=apply), zeros)
    run.upload({"a": 1}).round()
    treat_as_large(monkeypatch)
    monkeypatch.setattr(runtime, "_MOST_BYTES_IN_PROCESS", 0)
    monkeypatch.setattr(runtime, "run_in_child", lambda *a: replies.append(real(*a)) or replies[-1])

    assert fedbeam.replay(tmp_path).ok
    with pytest.raises(RoundError, match="InvalidArgumentError"):
        run.upload({"a": 9}).round()
    assert [reply is not None for reply in replies] == [True, True, False]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="It stands in for a full disk.")
def test_a_full_temporary_disk_is_not_blamed_on_the_plan():
    with tf.Graph().as_default() as graph:
        tf.io.write_file(tf.compat.v1.placeholder(tf.string, [], "path"), "x", name="write")
    definition = GraphDef.FromString(graph.as_graph_def().SerializeToString())

    with runtime.GraphRunner(Graph(definition), ["write"]).session(Seed.draw(), 1 << 30) as session:
        os.symlink("/dev/full", path := session.files.path("saved"))
        with pytest.raises(StorageError, match="disk is full"):
            session.run(["write"], {"path": path})
