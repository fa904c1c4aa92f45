"""Checkpoints that a device wrote one tensor at a time, and the plans that do so."""

import contextlib
import gzip
import shutil
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedbeam
from fedbeam import checkpoints
from fedbeam.clients.graphs.runner import ClientRunner
from fedbeam.engine.graphs.graph import Graph, string_constant
from fedbeam.errors import CheckpointError, DataError
from fedbeam.formats.update import read_tensors
from fedbeam.protos import plan_pb2
from fedbeam.protos.graphs_pb2 import GraphDef, NodeDef
from tests.checkpoints.test_format import assert_same, contents
from tests.simulation.records import serialized
from tests.support.corpus import Case
from tests.support.plans import sum_run
from tests.support.tables import appended, tensorflow_writes

PAIR = [checkpoints.encode({"a": np.ones(3, "f4")}), checkpoints.encode({"b": np.int64(300)})]


def one_at_a_time(checkpoint):
    tensors = checkpoints.decode(checkpoint)
    return appended([checkpoints.encode({name: tensors[name]}) for name in reversed(tensors)])


@given(contents, st.integers(1, 4), st.booleans())
@settings(max_examples=30)
def test_chunks_that_tensorflow_wrote_read_as_one_file(tmp_path_factory, content, step, gzipped):
    path, names = tmp_path_factory.getbasetemp() / "chunk.ckpt", list(content)
    groups = [names[at : at + step] for at in range(0, len(names), step)]
    data = appended([tensorflow_writes(path, each, map(content.get, each)) for each in groups])

    assert_same(read_tensors(gzip.compress(data) if gzipped else data), content)


def test_no_chunk_is_taken_for_safetensors():
    # One of these lengths puts a brace where safetensors has its own.
    for size in range(100, 140):
        assert "n" * size in read_tensors(appended([checkpoints.encode({"n" * size: np.int32(1)})]))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (appended([*PAIR, PAIR[0]]), "a is in two"),
        (appended(PAIR)[:-8] + struct.pack("<q", -1), "offset"),
        (appended(PAIR)[:-8] + struct.pack("<q", len(appended(PAIR))), "offset"),
        (appended(PAIR)[:-8] + struct.pack("<q", 60), "no footer"),
        (appended(PAIR)[:-8] + bytes(8), "malformed"),
        (appended(PAIR)[:-20], "truncated"),
        (appended(PAIR[:1] * 20_001), "over 20,000 appended chunks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_chunks_are_named(data, reason):
    with pytest.raises(CheckpointError, match=reason):
        checkpoints.decode(data)


def test_no_flipped_byte_changes_a_value_unnoticed():
    data, reader = appended(PAIR), checkpoints.CheckpointReader()
    wanted = checkpoints.decode(data)
    reader.open(data)
    for at in range(len(data)):
        with contextlib.suppress(DataError):
            opened = reader.open(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
            assert_same({name: opened.tensor(name) for name in opened.specs}, wanted)


@pytest.mark.parametrize("kind", ["fast", "graph", "v2"])
def test_large_appended_uploads_count(tmp_path, kind):
    zeros = {"a": np.zeros(300_000, "f4"), "b": np.zeros(300_000, "f4"), "n": np.zeros((), "i8")}
    run = sum_run(tmp_path, kind, zeros)
    uploads = {str(number): checkpoints.decode(run.encode(number)) for number in range(1, 6)}
    chunks = {c: [checkpoints.encode({n: u[n]}) for n in sorted(u)] for c, u in uploads.items()}

    result = run.upload({client: appended(each) for client, each in chunks.items()}).round()

    assert (result.accepted, result.metrics["server/n"]) == (5, 15)
    totals = checkpoints.decode(run.savepoint())
    assert all((total == 15).all() for total in totals.values())


@pytest.mark.both
@pytest.mark.parametrize("name", ["fedavg_momentum-v1", "compression-v1"])
def test_a_server_graph_that_merges_chunks_gives_the_same_bytes(tmp_path, name):
    case = Case(name)
    plan = plan_pb2.Plan.FromString((case.folder / "plan.pb").read_bytes())
    graph = GraphDef.FromString(plan.server_graph_bytes.value)
    reading = plan.phase[0].server_phase.read_update
    graph.node.add(
        name="merge", op="MergeAppendedSlices", input=[reading.saver_def.filename_tensor_name]
    )
    reading.before_restore_op, plan.server_graph_bytes.value = "merge", graph.SerializeToString()
    uploads = shutil.copytree(case.updates(1), tmp_path / "uploads")
    for path in uploads.iterdir():
        path.write_bytes(one_at_a_time(path.read_bytes()))
    checkpoint = case.folder / "initial.ckpt"
    fedbeam.init_run(tmp_path / "run", plan=plan, checkpoint=checkpoint, min_clients=1)

    result = fedbeam.run_round(tmp_path / "run", 1, uploads)

    plain = fedbeam.run_round(case.init(tmp_path / "plain"), 1, case.updates(1))
    assert fedbeam.check(plan).path == fedbeam.check(case.folder / "plan.pb").path
    assert (result.accepted, result.metrics) == (5, plain.metrics)
    np.testing.assert_equal(*(fedbeam.load_weights(tmp_path / run) for run in ("run", "plain")))


def appending(client_plan, merge):
    """Returns the plan with its one save made a DeleteFile, and an AppendSlices for each tensor."""
    plan = plan_pb2.ClientOnlyPlan.FromString(client_plan)
    graph = Graph(GraphDef.FromString(plan.graph))
    [save] = [node for node in graph.nodes.values() if node.op == "SaveSlices"]
    path, names, _, *tensors = save.input
    nodes = [string_constant("whole", [""], [1]), NodeDef(name="d", op="DeleteFile", input=[path])]
    for index, name in enumerate(graph.strings(names)):
        inputs = [path, f"name{index}", "whole", tensors[index], f"^{nodes[-1].name}"]
        nodes += [string_constant(inputs[1], [name], [1])]
        nodes += [NodeDef(name=f"append{index}", op="AppendSlices", input=inputs)]
        nodes[-1].attr["T"].list.type.append(save.attr["T"].list.type[index])
    op, inputs = ("MergeAppendedSlices", [path]) if merge else ("NoOp", [])
    save.CopyFrom(NodeDef(name=save.name, op=op, input=[*inputs, f"^{nodes[-1].name}"]))
    graph.definition.node.extend(nodes)
    plan.graph = graph.definition.SerializeToString()
    return plan.SerializeToString()


@pytest.mark.both
@pytest.mark.parametrize("merge", [False, True])
def test_a_client_graph_that_appends_gives_the_same_update(merge):
    folder = Case("fedavg_momentum-v2").folder
    files = ((folder / name).read_bytes() for name in ("plan.pb", "initial.ckpt"))
    with fedbeam.Session(*files) as session:
        plan, client_init = session.client_plan, session.client_checkpoint
    plain, appends = ClientRunner(plan), ClientRunner(appending(plan, merge))

    for y in (1.0, -2.0):
        examples = {"app:/corpus": [serialized({"x": [0.5, 1.0, -1.0, 2.0], "y": [y]})] * 5}.get

        assert_same(
            appends.run(examples, client_init).plain, plain.run(examples, client_init).plain
        )
