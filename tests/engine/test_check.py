import json

import numpy as np
import pytest

import fedbeam
from fedbeam import checkpoints
from fedbeam.errors import PlanError
from fedbeam.protos import plan_pb2 as pb
from fedbeam.protos.graphs_pb2 import GraphDef
from tests.support.corpus import Case, read_tensors
from tests.support.plans import SmallRun, v1_plan, v2_plan

ZEROS = {"x": np.zeros(2, "f4")}


def with_op(op):
    plan = v1_plan(ZEROS)
    graph = GraphDef.FromString(plan.server_graph_bytes.value)
    graph.node.add(name="custom", op=op)
    plan.server_graph_bytes.value = graph.SerializeToString()
    return plan


def with_a_huge_tensor():
    plan = v2_plan("federated_sum", ZEROS)
    (aggregation,) = plan.phase[0].server_phase_v2.aggregations
    aggregation.intrinsic_args[0].input_tensor.shape.dim[0].size = 2**29
    return plan


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: with_op("Frobnicate"), "unknown custom ops: Frobnicate"),
        (lambda: v2_plan("fedsql_top_k", ZEROS), "fedsql_top_k"),
        (lambda: v2_plan("GoogleSQL:max", ZEROS), "GoogleSQL:max"),
        (lambda: v2_plan("federated_median", ZEROS), "federated_median"),
        (lambda: v2_plan("federated_mean", {"n": np.zeros((), "i4")}), "integers of update/n"),
        (with_a_huge_tensor, "update/x .* 2 GiB"),
        (lambda: pb.Plan(), "0 phases"),
        (lambda: pb.Plan(phase=[{}, {}]), "2 phases"),
    ],
)
def test_check_and_init_refuse_by_name(make, named, tmp_path):
    with pytest.raises(PlanError, match=named):
        fedbeam.check(make())
    with pytest.raises(PlanError, match=named):
        fedbeam.init_run(tmp_path / "run", plan=make(), min_clients=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("fedavg_unweighted-both", {"phases": ["v1", "v2"], "phase": "v2", "path": "fast"}),
        ("compression-v1", {"path": "graph", "select": False}),
        ("federated_select-v1", {"select": True}),
        ("dp_noise-v2", {"replayable": True}),
        ("secure_sums-v1", {"path": "fast"}),
    ],
)
def test_check_describes_the_plan(name, facts, cli):
    case = Case(name)

    report = json.loads(cli("check", case.folder / "plan.pb", "--json").out)

    assert {key: report[key] for key in facts} == facts
    assert report["update_tensors"] == case.facts["update_tensors"]
    assert set(report["metrics"]) == set(case.facts["metrics"])
    assert set(report["secure_sums"]) == set(case.facts["side_channel_tensors"])
    assert bool(report["noise"]["secret"]) == name.startswith("dp")


@pytest.mark.parametrize("name", ["secure_sums-v1", "secure_sums-v2"])
def test_secure_sums_in_the_clear_keep_their_bounds(name, tmp_path):
    case = Case(name)
    uploads = case.upload(case.init(tmp_path), 1)
    tensors = read_tensors(uploads / "client-0.ckpt")
    highest = {(2,): 255, (): 500, (3,): 96}
    bad = {}
    for number, channel in enumerate(case.facts["side_channel_tensors"]):
        top = highest[tensors[channel].shape]
        for label, value in {"top": top, "over": top + 1, "under": -1}.items():
            changed = tensors | {channel: np.full_like(tensors[channel], value)}
            (uploads / f"{label}-{number}").write_bytes(checkpoints.encode(changed))
        bad |= {f"over-{number}": channel, f"under-{number}": channel}

    rejected = fedbeam.run_round(tmp_path).rejected

    assert {client: reason.split()[0] for client, reason in rejected.items()} == bad


@pytest.mark.parametrize("shard_size", [1, 100])
def test_a_modulus_near_the_end_of_the_range_sums_right(shard_size, tmp_path):
    modulus, zeros = 2**31 - 1, {"secure": np.zeros((), "i4")}
    channel = pb.SideChannel.SecureAggregand(dtype="DT_INT32", fixed_modulus={"modulus": modulus})
    plan = v1_plan(zeros, merge=lambda total, value: (total + value) % modulus, channel=channel)
    run = SmallRun(tmp_path, plan, zeros, clear_secure_sums=True, shard_size=shard_size)

    result = run.upload(dict.fromkeys("abc", modulus - 2)).round()

    assert result.metrics == {"server/secure": modulus - 6}


def test_a_metric_may_name_a_variable(tmp_path):
    plan = v1_plan(ZEROS)
    plan.phase[0].server_phase.metrics[0].variable_name = "total/x:0"

    assert SmallRun(tmp_path, plan, ZEROS).upload({"a": 3}).round().metrics == {"server/x": [3, 3]}


def test_a_saver_of_bundles_is_refused():
    plan = v1_plan(ZEROS)
    graph = GraphDef.FromString(plan.server_graph_bytes.value)
    graph.node.add(name="bundle", op="SaveV2")
    plan.server_graph_bytes.value = graph.SerializeToString()
    plan.server_savepoint.saver_def.save_tensor_name = "bundle"

    with pytest.raises(PlanError, match="cannot run: it saves with SaveV2"):
        fedbeam.check(plan)
