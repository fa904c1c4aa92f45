import gzip
import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedbeam
from fedbeam.engine.aggregators import robust
from fedbeam.engine.models import slices
from fedbeam.errors import NotReadyError, RoundError, UsageError
from fedbeam.formats.update import read_tensors
from fedbeam.steps import round as steps
from fedbeam.steps import tasks
from tests.support.corpus import Case
from tests.support.model_runs import ModelRun, floats, saved

RULES = ["median", "trimmed-mean", "krum"]


def reference(rule, deltas, liars):
    """Returns the aggregate of the rows, and the rows that are left out."""
    count = len(deltas)
    if rule == "median":
        return np.median(deltas, axis=0), []
    if rule == "trimmed-mean":
        return np.sort(deltas, axis=0)[liars : count - liars].mean(axis=0), []
    distances = ((deltas[:, None] - deltas) ** 2).sum(axis=2)
    order = np.argsort(np.sort(distances)[:, 1 : count - liars - 1].sum(axis=1), kind="stable")
    return deltas[order[: count - liars]].mean(axis=0), sorted(order[count - liars :])


def flat(tensors):
    return np.concatenate([np.ravel(tensor).astype(float) for tensor in tensors.values()])


def left_out(cli, run):
    uploads = json.loads(cli("status", run, "--round", 1, "--json").out)["uploads"]
    return [upload["client"] for upload in uploads if upload["verdict"] == "left out"]


def random_uploads(count, size=3000):
    random = np.random.default_rng(count)
    shapes = {"a": (size, "f4"), "b": (70, "f2"), "c": ((), "f4"), "d": (9, "f8")}
    draw = lambda: {n: np.array(random.normal(size=s), d) for n, (s, d) in shapes.items()}  # noqa: E731
    return draw(), [draw() for _ in range(count)]


@pytest.fixture
def slice_bytes(monkeypatch):
    def set_to(size):
        for module in (slices, tasks):
            monkeypatch.setattr(module, "SLICE_BYTES", size)

    return set_to


@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=15)
@given(count=st.integers(5, 14), seed=st.integers(0, 999), clip=st.sampled_from([None, 4.0]))
def test_each_rule_agrees_with_float64(tmp_path_factory, rule, count, seed, clip):
    random = np.random.default_rng(seed)
    kinds = {"w": ((3, 2), "f4"), "h": (4, "f2"), "b": (2, ml_dtypes.bfloat16), "s": ((), "f4")}

    def draw():  # From few values, so that there are many ties.
        spread = 0 if clip is None else 0.1
        values = {
            n: random.integers(-2, 3, s) + random.normal(0, spread, s)
            for n, (s, _) in kinds.items()
        }
        return {name: np.array(values[name]).astype(kinds[name][1]) for name in kinds}

    model, uploads = draw(), [draw() for _ in range(count - 2)]
    uploads += uploads[:2]
    run = ModelRun(
        tmp_path_factory.mktemp("run"),
        model,
        aggregate=rule,
        tolerate=0.25,
        clip=clip,
        shard_size=4,
    )
    for client, upload in enumerate(uploads):
        run.upload(f"c{client:02d}", upload, 1 + client**3)
    deltas = np.array([flat(upload) - flat(model) for upload in uploads])
    deltas *= np.minimum(1, (clip or np.inf) / np.linalg.norm(deltas, axis=1, keepdims=True))

    run.round()

    state = read_tensors(run.savepoint())
    found = flat({name: state[f"model_weights/{name}"] for name in kinds})
    np.testing.assert_allclose(
        found - flat(model), reference(rule, deltas, count // 4)[0], atol=2e-6
    )


@pytest.mark.parametrize("rule", RULES)
def test_slices_tiles_shards_workers_and_gzip_change_no_byte(start, slice_bytes, rule):
    model, uploads = random_uploads(11)
    savepoints = set()
    for size, shard_size, workers in [(64 << 20, 99, 1), (100_000, 3, 2), (16_000, 5, 3)]:
        slice_bytes(size)
        run = start(model, aggregate=rule, optimizer="yogi", clip=77, shard_size=shard_size)
        run.upload_all(uploads)
        if workers > 1:
            run.upload("c0003", gzip.compress(saved(uploads[3])))
            run.upload(
                "c0007", {n: t.astype("f8") for n, t in uploads[7].items()} | {"aa": floats(1)}
            )
            run.upload("c0005-bad", {**uploads[0], "c": np.array(np.nan, "f4")})
        assert run.round(options=[f"--direct_num_workers={workers}"]).accepted == 11
        assert fedbeam.replay(run.folder).ok
        assert not any("partials" in name for name in run.folder.list("private"))
        savepoints.add(run.savepoint())

    assert len(savepoints) == 1


@pytest.mark.parametrize("rule", RULES)
def test_the_passes_leave_the_merge_nothing_to_compute(start, slice_bytes, monkeypatch, rule):
    slice_bytes(16_000)
    model, uploads = random_uploads(11)
    run, merge = start(model, aggregate=rule), steps.merge
    run.upload_all(uploads)

    def merge_without_reading(*arguments):
        monkeypatch.delattr(slices.DeltaMatrix, "read")
        return merge(*arguments)

    monkeypatch.setattr(steps, "merge", merge_without_reading)

    assert run.round().accepted == 11


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("size", [64 << 20, 100_000, 16_000])
@pytest.mark.parametrize("change", ["swap", "truncate"])
def test_an_upload_that_changes_after_its_check_is_rejected(
    start, slice_bytes, monkeypatch, rule, size, change
):
    slice_bytes(size)
    model, uploads = random_uploads(11)
    run, without = start(model, aggregate=rule), start(model, aggregate=rule)
    for each in (run, without):
        each.upload_all(uploads)
    without.round(exclude=["c0004"])
    changed, compare = {**uploads[4], "a": uploads[4]["a"].copy()}, steps.compare_sizes
    changed["a"][-2:] = uploads[4]["a"][:-3:-1]

    def change_then_compare(partials):
        run.upload("c0004", changed if change == "swap" else b"short")
        return compare(partials)

    monkeypatch.setattr(steps, "compare_sizes", change_then_compare)

    assert run.round().rejected == {"c0004": "it changed while the round was reading it"}
    assert run.savepoint() == without.savepoint()


def test_krum_sees_tiny_deltas_beside_large_weights_and_one_huge_delta(start, cli, tmp_path):
    random, model = np.random.default_rng(0), np.full(500, 1000, "f4")
    steps_apart = random.integers(-2, 3, (15, 500)) + 3 * np.isin(range(15), [2, 9])[:, None]
    uploads = [{"w": (model + 2.0**-14 * row).astype("f4")} for row in steps_apart]
    uploads[6] = {"w": model * 1e30}
    run = start({"w": model}, aggregate="krum", outlier_factor=None)
    run.upload_all(uploads)

    result = run.round()

    assert left_out(cli, run) == ["c0002", "c0006", "c0009"]
    assert (result.accepted, result.commit.counts.left_out) == (15, 3)
    assert b"c0002" not in run.folder.read("rounds/000001/commit.json")
    assert "left out" in cli("status", run).out
    fedbeam.report(run.folder, tmp_path / "report.html")
    assert "Left out by Krum" in (tmp_path / "report.html").read_text()


def test_krum_breaks_ties_by_name(start, cli):
    base = np.random.default_rng(0).normal(size=2000).astype("f4")
    run = start({"w": 0 * base}, aggregate="krum")
    run.upload_all([{"w": np.roll(base, 200 * client)} for client in range(10)])  # All are alike.

    run.round()

    assert left_out(cli, run) == ["c0008", "c0009"]


def test_krum_waits_for_enough_clients_and_has_a_limit(start, monkeypatch):
    run = start({"w": floats(0)}, aggregate="krum", tolerate=0.4)
    run.upload_all([{"w": floats(1)}] * 6)
    with pytest.raises(NotReadyError, match=r"has 6 good uploads.*Krum needs 2 x 2 \+ 3 = 7"):
        run.round()

    run.upload("seventh", {"w": floats(1)}, None)
    with monkeypatch.context() as patch, pytest.raises(RoundError, match="Krum takes at most 6"):
        patch.setattr(robust, "MAX_KRUM_CLIENTS", 6)
        run.round()

    assert run.round().accepted == 7


def test_the_share_of_liars_is_rounded_down_exactly(start):
    run = start({"w": floats(0)}, aggregate="trimmed-mean", tolerate=0.29)
    run.upload_all([{"w": floats(1 if client < 71 else 50)} for client in range(100)])

    run.round()

    assert run.weights["w"] == 1  # In floating point, 0.29 times 100 is under 29.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"aggregate": "mode"}, "Give one of mean, median"),
        ({"aggregate": "krum", "tolerate": 0.5}, "from 0 to below 0.5"),
        ({"tolerate": 0.1}, "--tolerate does not go with the mean"),
        ({"aggregate": "krum", "min_clients": 10_001}, "Krum takes at most 10,000"),
    ],
)
def test_init_refuses_what_cannot_work(start, arguments, message):
    with pytest.raises(UsageError, match=message):
        start({"w": floats(0)}, **arguments)


def test_a_plan_fixes_its_own_arithmetic(tmp_path):
    with pytest.raises(UsageError, match="--aggregate does not go with a plan, which fixes"):
        Case("fedavg_adam-v1").init(tmp_path / "run", aggregate="median")


@pytest.mark.parametrize("rule", RULES)
def test_no_claim_of_examples_changes_the_result(start, rule):
    honest, inflated = (start({"w": floats(0)}, aggregate=rule) for _ in range(2))
    for client, examples in enumerate([10, 10, 10**12, -5, "1e300"]):
        honest.upload(client, {"w": floats(1 + client**2)}, 10)
        inflated.upload(client, {"w": floats(1 + client**2)}, examples)

    assert honest.round().accepted == inflated.round().accepted == 5
    assert honest.savepoint() == inflated.savepoint()
