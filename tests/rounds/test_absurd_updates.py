import json
import shutil
import statistics

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import fedbeam
from fedbeam import checkpoints
from fedbeam.engine import sizes
from fedbeam.engine.plans import open_plan
from fedbeam.errors import RoundError, UsageError
from fedbeam.steps import round as steps
from tests.serving.servers import serving
from tests.serving.wire import Device
from tests.support.corpus import Case, read_tensors, savepoint_path
from tests.support.plans import sum_run

FEDAVG = ["fedavg_momentum-v1", "fedavg_momentum-v2", "fedavg_adam-v1", "graph"]
OTHERS = ["robust-v2", "mime_lite-v1", "fedavg_unweighted-both"]
DP = ["dp_noise-v1", "dp_noise-v2", "dp_noise0-v1"]


def on_the_graph_path(plan):
    """The same plan, with each float sum written as a difference."""
    opened = open_plan(plan)
    graph = opened.roles["shard"][0]
    for node in graph.dependencies([opened.ops.aggregate_into_accumulators_op]):
        if node.op == "AddV2" and node.attr["T"].type == tf.float32:
            negated = graph.definition.node.add(name=f"{node.name}/neg", op="Neg")
            negated.input.append(node.input[1])
            negated.attr["T"].CopyFrom(node.attr["T"])
            node.op, node.input[1] = "Sub", negated.name
    opened.message.server_graph_bytes.value = graph.definition.SerializeToString()
    return opened.message.SerializeToString()


class Round:
    """Round 1 of a corpus plan, with 20 honest uploads."""

    def __init__(self, name, folder, **settings):
        case = Case("fedavg_momentum-v1" if name == "graph" else name)
        if name == "graph":
            settings["plan"] = on_the_graph_path((case.folder / "plan.pb").read_bytes())
        self.run = case.init(folder / "run", shard_size=8, **settings)
        (self.run / "uploads" / "000001").mkdir(parents=True)
        self.honest = [read_tensors(path) for path in sorted(case.updates(1).iterdir())]
        for number in range(20):
            self.upload(f"c{number:02d}", self.honest[number % len(self.honest)])

    def upload(self, client, tensors):
        (self.run / "uploads" / "000001" / client).write_bytes(checkpoints.encode(tensors))

    def changed(self, change):
        return {n: np.asarray(change(n, t), t.dtype) for n, t in self.honest[0].items()}

    def assert_rejects(self, change, reason):
        self.upload("c10-odd", self.changed(change))
        twin = shutil.copytree(self.run, self.run.with_name("twin"))
        fedbeam.run_round(twin, exclude=["c10-odd"])
        result = fedbeam.run_round(self.run)
        assert list(result.rejected) == ["c10-odd"]
        assert reason in result.rejected["c10-odd"]
        if not result.commit.config.task.noise:
            assert savepoint_path(self.run, 1).read_bytes() == savepoint_path(twin, 1).read_bytes()
        assert fedbeam.replay(self.run).ok

    def assert_accepts(self, change):
        self.upload("c10-odd", self.changed(change))
        assert fedbeam.run_round(self.run).accepted == 21


def deltas(function):
    return lambda name, tensor: function(tensor) if tensor.ndim else tensor


def setting(ending, value):
    return lambda name, tensor: value if name.endswith(ending) else tensor


@pytest.mark.parametrize("name", FEDAVG + OTHERS + DP)
@pytest.mark.parametrize("value", [1e10, 1e25])
def test_huge_values_are_rejected(name, value, tmp_path):
    reason = "clip" if name in DP else "over 100 times"
    Round(name, tmp_path).assert_rejects(deltas(lambda t: np.full_like(t, value)), reason)


def test_a_huge_delta_that_only_the_graph_can_unpack_is_rejected(tmp_path):
    change = setting("min_max", [-1e10, 1e10])
    Round("compression-v1", tmp_path).assert_rejects(change, "over 100 times")


@pytest.mark.parametrize("name", [*FEDAVG, "compression-v1"])
@pytest.mark.parametrize(
    ("tensor", "value", "reason"),
    [
        ("update/2", -5, "update/2 is negative"),
        ("update/2", 1e30, "update/2 is over a million times"),
        ("update/2", 0, "over 100 times"),
        ("num_examples/0", -1e9, "num_examples/0 is negative"),
    ],
)
def test_absurd_weights_and_counts_are_rejected(name, tensor, value, reason, tmp_path):
    Round(name, tmp_path).assert_rejects(setting(tensor, value), reason)


def test_a_weight_cannot_cancel_the_others(tmp_path):
    round = Round("fedavg_momentum-v2", tmp_path)
    total = sum(round.honest[n % len(round.honest)]["update/2"] for n in range(20))
    round.assert_rejects(setting("update/2", -total), "negative")


@pytest.mark.parametrize("name", FEDAVG)
@pytest.mark.parametrize(
    "change",
    [lambda _, tensor: 1000 * tensor, deltas(lambda t: 30 * t), lambda _, tensor: 0 * tensor],
    ids=["many examples", "a long delta", "no data"],
)
def test_unusual_but_honest_clients_count(name, change, tmp_path):
    Round(name, tmp_path).assert_accepts(change)


def test_one_real_delta_counts_in_a_converged_round(tmp_path):
    round = Round("fedavg_momentum-v2", tmp_path)
    for number in range(20):
        round.upload(f"c{number:02d}", round.changed(deltas(lambda t: 1e-9 * t)))
    round.assert_accepts(deltas(lambda t: t / 10))


@pytest.mark.parametrize("name", DP)
@pytest.mark.parametrize("scale", [1.0001, 1.01])
def test_the_clip_is_enforced_with_a_margin_for_rounding(name, scale, tmp_path):
    round = Round(name, tmp_path)
    norm = np.sqrt(sum((t**2).sum() for t in round.honest[0].values() if t.ndim))
    change = deltas(lambda t: t * (0.1 * scale / norm))
    round.assert_rejects(change, "clip") if scale > 1.001 else round.assert_accepts(change)


def test_with_noise_no_upload_is_compared_with_another(tmp_path):
    Round("dp_noise-v2", tmp_path / "a").assert_accepts(setting("num_examples/0", 10**12))
    Round("dp_noise-v2", tmp_path / "b").assert_rejects(
        setting("num_examples/0", 2**63 - 1), "might overflow"
    )
    Round("dp_noise-v2", tmp_path / "c").assert_rejects(setting("estimator_state", 1e10), "clip")


def test_the_factor_can_be_changed_or_turned_off(tmp_path, cli):
    strict = Round("fedavg_momentum-v2", tmp_path / "a", outlier_factor=5)
    strict.assert_rejects(deltas(lambda t: 30 * t), "over 5 times")
    loose = Round("fedavg_momentum-v2", tmp_path / "b", outlier_factor=None)
    loose.assert_accepts(deltas(lambda t: np.full_like(t, 1e25)))
    assert fedbeam.status(loose.run).rounds[0].commit.moved > 1e22

    folder = Case("count_sum-v2").folder
    files = ["--plan", folder / "plan.pb", "--checkpoint", folder / "initial.ckpt"]
    cli("init", tmp_path / "c", *files, "--min-clients=1", "--outlier-factor=off")
    assert fedbeam.status(tmp_path / "c").config.settings.outlier_factor is None
    with pytest.raises(UsageError, match="above 1"):
        Round("fedavg_momentum-v2", tmp_path / "d", outlier_factor=-3)


@pytest.mark.parametrize("kind", ["fast", "v2"])
def test_the_sums_of_a_plan_that_trains_nothing_may_be_unequal(kind, tmp_path):
    run = sum_run(tmp_path, kind, {"n": np.zeros((), "i8"), "x": np.zeros(3, "f4")})
    result = run.upload({"big": 10**9, **dict.fromkeys("abcd", 1)}).round()
    assert result.metrics["server/n"] == 10**9 + 4


@pytest.mark.parametrize("kind", ["fast", "v2"])
@pytest.mark.parametrize("shard_size", [None, 1])
def test_an_overflow_is_blamed_only_on_an_upload_a_million_times_the_median(
    kind, shard_size, tmp_path
):
    zeros = {"n": np.zeros((), "i4")}
    honest = sum_run(tmp_path / "a", kind, zeros, shard_size=shard_size)
    with pytest.raises(RoundError, match="no upload is to blame"):
        honest.upload({"a": 2_100_000_000, "b": 50_000_000}).round()

    absurd = sum_run(tmp_path / "b", kind, zeros, shard_size=shard_size)
    result = absurd.upload({"a": 2**31 - 1, "b": 2000, "c": 0}).round()
    assert (list(result.rejected), result.metrics) == (["a"], {"server/n": 2000})


def test_only_the_shard_that_loses_an_upload_is_read_again(tmp_path, monkeypatch):
    round, folded, fold = Round("fedavg_momentum-v2", tmp_path), [], steps._fold
    round.upload("c10-odd", round.changed(deltas(lambda t: 1e6 * t)))
    monkeypatch.setattr(
        steps, "_fold", lambda s, *more: folded.append(s.position) or fold(s, *more)
    )

    fedbeam.run_round(round.run)

    assert sorted(folded) == [0, 1, 1, 2]


def test_an_upload_that_changes_before_its_refold_does_not_count(tmp_path):
    round = Round("fedavg_momentum-v2", tmp_path)
    round.upload("c00-odd", absurd := round.changed(deltas(lambda t: 1e6 * t)))
    compared = steps.compare_sizes(
        list(map(steps.fold_shard, fedbeam.begin_round(round.run).shards))
    )
    round.upload("c01", absurd)

    rejected = steps.read_rejected([steps.refold(*each) for each in compared])

    assert rejected.keys() == {"c00-odd", "c01"}
    assert "changed" in rejected["c01"]


@pytest.mark.parametrize("name", ["fedavg_adam-v1", "fedavg_momentum-v2", "graph"])
def test_watch_and_serve_go_on_past_an_absurd_update(name, tmp_path, cli):
    round = Round(name, tmp_path)
    absurd = round.changed(deltas(lambda t: np.full_like(t, 1e25)))
    round.upload("odd", absurd)
    assert cli("watch", round.run, "--goal=21", "--rounds=1").status == 0
    assert json.loads(cli("status", round.run, "--json").out)["rounds"][0]["accepted"] == 20

    with serving(round.run, goal=4) as server:
        negative = checkpoints.encode(round.changed(setting("update/2", -5)))
        assert Device(server.url).ready(negative).submit().status == 400
        for update in [absurd, *round.honest[:3]]:
            assert Device(server.url).ready(checkpoints.encode(update)).submit().status == 200
        result = server.next_round()

    assert (result.accepted, len(result.rejected), result.commit.moved < 1) == (3, 1, True)


def test_the_outlier_hint_does_not_offer_to_redo_a_noisy_round(tmp_path, cli):
    round = Round("dp_noise-v2", tmp_path)
    for number in range(20):
        round.upload(f"c{number:02d}", round.changed(deltas(lambda t: t / 50)))
    round.assert_accepts(deltas(lambda t: -t))

    command = cli("status", round.run, "--round", 1, "--outliers").out.splitlines()[-1].split()

    assert "--exclude" not in command
    assert cli(*command[1:3], tmp_path / "new", *command[4:]).status == 0


SIZES = st.lists(st.sampled_from([0, 0, 1, 1, 2, 3, 150, 1e4, 1e7, np.inf]), max_size=9)


@given(SIZES)
def test_the_median_of_the_others_is_that_of_their_nonzero_sizes(values):
    medians = sizes.median_of_others(np.array(values, float))
    for at in np.flatnonzero(values):
        others = [value for value in values[:at] + values[at + 1 :] if value]
        assert medians[at] == (statistics.median(others) if others else np.inf)


@given(SIZES)
def test_the_uploads_that_remain_would_all_count_by_themselves(values):
    table, rules = np.array(values, float).reshape(-1, 1), [sizes.delta_rule(0, 100, lambda: 20)]
    rejected = sizes.find_outliers(table, rules)
    assert not sizes.find_outliers(np.delete(table, list(rejected), axis=0), rules)
    assert all(values[row] > 100 for row in rejected)
