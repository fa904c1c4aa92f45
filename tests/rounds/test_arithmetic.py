import dataclasses
import random
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import fedbeam
from fedbeam.engine.plans import open_plan
from fedbeam.errors import NotReadyError, RoundError
from fedbeam.runs.run import Run
from fedbeam.steps.tasks import load_plan
from fedbeam.storage.local import LocalFolder
from tests.support.corpus import NAMES, Case, savepoint_path, snapshot
from tests.support.plans import SmallRun, add_by_graph, sum_run, v1_plan, v2_plan

KINDS = ["fast", "graph", "v2"]
GRAPH_CASES = {"compression-v1", "custom_aggregate-v1"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shard_size", [None, 1, 2, 7, 25, 49, 50, 1000])
def test_fifty_ones_total_fifty(kind, shard_size, tmp_path):
    run = sum_run(tmp_path, kind, shard_size=shard_size).upload({f"c{n}": 1 for n in range(50)})

    assert run.round().metrics == {"server/sum": 50}


@pytest.mark.parametrize("kind", KINDS)
def test_the_savepoint_ignores_workers_and_listing_order(kind, tmp_path, monkeypatch):
    values = np.random.default_rng(0).normal(size=50) * 10.0 ** (np.arange(50) % 9)
    listed = LocalFolder.list

    def shuffled(folder, path=""):
        files = list(listed(folder, path).items())
        return dict(random.sample(files, len(files)))

    monkeypatch.setattr(LocalFolder, "list", shuffled)
    savepoints = set()
    for number, options in enumerate(
        [
            ["--direct_num_workers=1"],
            ["--direct_num_workers=2", "--runner=DirectRunner"],
            ["--direct_num_workers=2", "--direct_running_mode=multi_threading"],
        ]
    ):
        run = sum_run(tmp_path / str(number), kind, shard_size=4)
        run.upload({f"c{n}": value for n, value in enumerate(values)}).round(options=options)
        savepoints.add(run.savepoint())

    assert len(savepoints) == 1


@pytest.mark.slow
def test_worker_processes_give_the_same_savepoint(tmp_path):
    case = Case("fedavg_momentum-v1")
    first, second = (
        case.train(tmp_path / "a", 1, shard_size=2),
        case.init(tmp_path / "b", shard_size=2),
    )
    options = ["--direct_num_workers=2", "--direct_running_mode=multi_processing"]

    fedbeam.run_round(second, 1, case.updates(1), options)

    assert savepoint_path(first, 1).read_bytes() == savepoint_path(second, 1).read_bytes()


@pytest.mark.parametrize("start", [0, 3])
def test_both_paths_give_the_same_bits(start, tmp_path):
    shapes = {"f2": (5,), "f4": (300, 70), "f8": (), "i4": (3,), "i8": (), "c8": (2,)}
    zeros = {dtype: np.full(shape, start, dtype) for dtype, shape in shapes.items()}
    zeros["subnormal"] = np.zeros(40_000, "f4")
    generator = np.random.default_rng(start)

    def update():
        tensors = {n: generator.normal(0, 99, z.shape).astype(z.dtype) for n, z in zeros.items()}
        return tensors | {"subnormal": (tensors["subnormal"].astype("f8") * 1e-42).astype("f4")}

    uploads = {f"c{n}": update() for n in range(23)}
    runs = [sum_run(tmp_path / kind, kind, zeros, shard_size=5) for kind in ("fast", "graph")]
    results = [run.upload(uploads).round() for run in runs]

    assert [fedbeam.check(run.folder / "plan.pb").path for run in runs] == ["fast", "graph"]
    assert any(results[0].metrics["server/subnormal"])
    assert runs[0].savepoint() == runs[1].savepoint()


@pytest.mark.parametrize("name", [n for n in NAMES if n.endswith("v1") and "dp_noise-" not in n])
@pytest.mark.slow
def test_corpus_plans_give_the_same_bits_on_the_graph_path(name, tmp_path, monkeypatch):
    case = Case(name)
    fast = case.train(tmp_path / "fast", 2, shard_size=3)
    plan = load_plan(Run.open(fast))
    assert (plan.aggregation.graph_reason is not None) == (name in GRAPH_CASES)
    monkeypatch.setattr(
        plan, "aggregation", dataclasses.replace(plan.aggregation, graph_reason="!")
    )

    graph = case.train(tmp_path / "graph", 2, shard_size=3)

    assert savepoint_path(fast, 2).read_bytes() == savepoint_path(graph, 2).read_bytes()


@pytest.mark.parametrize(
    ("accumulate", "merge", "is_plain"),
    [
        (lambda total, value: value + total, tf.add, True),
        (tf.function(lambda total, value: total + value), tf.add, True),
        (lambda total, value: total + total, tf.add, False),
        (lambda total, value: value + value, tf.add, False),
        (lambda total, value: total + value + 1, tf.add, False),
        (lambda total, value: total + tf.debugging.check_numerics(value, ""), tf.add, False),
        (tf.add, tf.maximum, False),
        (add_by_graph, tf.add, False),
    ],
)
def test_only_plain_sums_take_the_fast_path(accumulate, merge, is_plain):
    plan = v1_plan({"w": np.zeros(2, "f4")}, accumulate, merge)

    assert (open_plan(plan.SerializeToString()).aggregation.graph_reason is None) == is_plain


@pytest.mark.parametrize("name", ["fedavg_momentum-v1", "secure_sums-v2"])
def test_a_fast_path_worker_loads_no_tensorflow(name, tmp_path):
    run = Case(name).init(tmp_path / "run")
    Case(name).upload(run, 1)
    code = """if True:
        import sys, fedbeam
        from fedbeam.steps.round import fold_shard
        attempt = fedbeam.begin_round(sys.argv[1])
        print(fold_shard(attempt.shards[0]).accepted, "tensorflow" in sys.modules)
    """

    assert subprocess.check_output([sys.executable, "-c", code, run], text=True) == "5 False\n"


@pytest.mark.parametrize("weight", ["f4", "i4", "i8"])
def test_a_weighted_mean_takes_any_real_weight(weight, tmp_path):
    zeros = {"x": np.zeros(2, "f4")}
    run = SmallRun(tmp_path, v2_plan("federated_weighted_mean", zeros, weight), zeros, shard_size=1)
    pairs = {"a": (1, 3), "b": (5, 1), "none": (100, 0)}
    run.upload(
        {
            n: {"x": np.full(2, x, "f4"), "weight": np.array(w, weight)}
            for n, (x, w) in pairs.items()
        }
    )

    assert run.round().metrics == {"server/x": [2, 2]}


def test_a_maximum_may_be_infinite_and_is_written_as_text(tmp_path):
    zeros = {"x": np.zeros((), "f4")}
    run = SmallRun(tmp_path, v2_plan("federated_max", zeros), zeros)

    result = run.upload({"a": -np.inf, "b": np.inf, "c": np.nan}).round()

    assert (result.metrics, result.rejected) == (
        {"server/x": "Infinity"},
        {"c": "update/x holds NaN"},
    )


@pytest.mark.parametrize("kind", ["fast", "v2"])
@pytest.mark.parametrize("shard_size", [None, 1])
@pytest.mark.parametrize(
    ("dtype", "value"), [("i4", 2**30), ("i4", -(2**30)), ("i8", 2**62), ("f2", 3e4)]
)
def test_ordinary_values_that_overflow_stop_the_round(kind, shard_size, dtype, value, tmp_path):
    run = sum_run(tmp_path, kind, {"n": np.zeros(2, dtype)}, shard_size=shard_size)
    before = snapshot(run.upload(dict.fromkeys("abcde", value)).folder)

    with pytest.raises(RoundError, match=r"update/n .* overflows"):
        run.round()

    assert snapshot(run.folder) == before


@pytest.mark.parametrize("kind", ["fast", "v2"])
def test_integers_wrap_only_when_asked(kind, tmp_path):
    run = sum_run(tmp_path, kind, {"n": np.zeros((), "i4")}, wrap_integers=True)

    assert run.upload(dict.fromkeys("abcde", 2**30)).round().metrics == {"server/n": 2**30}


def test_a_sum_may_reach_the_very_end_of_its_range(tmp_path):
    run = sum_run(tmp_path, "v2", {"n": np.zeros((), "i8")}).upload({"a": 2**62, "b": 2**62 - 1})

    assert run.round().metrics == {"server/n": 2**63 - 1}


def test_too_few_good_uploads_change_nothing(tmp_path):
    run = sum_run(tmp_path, min_clients=3).upload({"a": 1, "b": 1, "c": np.nan})
    before = snapshot(tmp_path)

    with pytest.raises(NotReadyError, match=r"2 good uploads .* needs 3.*NaN"):
        run.round()

    assert snapshot(tmp_path) == before
    assert run.upload({"d": 1}).round().accepted == 3


@pytest.mark.parametrize("kind", KINDS)
def test_large_uploads_add_up_and_are_checked(kind, tmp_path):
    zeros = {"a": np.zeros(70_001, "f4"), "b": np.zeros(40_003, "f8"), "c": np.zeros(3, "f4")}
    zeros |= {"m": np.zeros((), "i8"), "n": np.zeros((), "i8")}
    generator = np.random.default_rng(0)
    # Two of these layouts have the same length.
    counts = [(1, 1), (1, 300), (300, 1)] * 6
    updates = [
        {name: generator.normal(size=zero.shape).astype(zero.dtype) for name, zero in zeros.items()}
        | {"m": np.int64(m), "n": np.int64(n)}
        for m, n in counts
    ]
    run = sum_run(tmp_path, kind, zeros).upload({f"{n:02d}": u for n, u in enumerate(updates)})
    sound = run.encode(updates[0])
    run.upload({"flipped": sound[:300_000] + b"?" + sound[300_001:], "zeros": bytes(len(sound))})

    result = run.round()

    assert result.rejected.keys() == {"flipped", "zeros"}
    assert "update/b" in result.rejected["flipped"]
    assert result.metrics == {f"server/{n}": sum(u[n] for u in updates).tolist() for n in zeros}
    assert fedbeam.fork(tmp_path, tmp_path.with_suffix(".fork"), 1, ["00"]).redone.accepted == 17


def test_a_graph_may_keep_an_update_while_the_next_is_read(tmp_path):
    def keep_the_first(kept, value):
        return tf.cond(tf.equal(kept[0], 0), lambda: value, lambda: kept)

    zeros = {"x": np.zeros(100_000, "f4")}
    run = SmallRun(tmp_path, v1_plan(zeros, keep_the_first), zeros)

    result = run.upload({"a": 0, "b": 0, "c": 0, "d": 4, "e": 5}).round()

    assert set(result.metrics["server/x"]) == {4}
