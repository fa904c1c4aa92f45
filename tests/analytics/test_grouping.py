"""Rounds of group-bys: their arithmetic, their partitions, and the traps that they avoid."""

import collections
import gzip
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedbeam
from fedbeam import checkpoints
from fedbeam.compiler import compile_query
from fedbeam.engine.aggregators import group_by
from fedbeam.engine.queries import groups
from fedbeam.errors import PlanError, RoundError
from fedbeam.formats import columns
from fedbeam.formats.tables import MAX_ROWS
from tests.support.analytics import (
    CASES,
    COUNTS,
    FORMATS,
    private,
    rows,
    run_query,
    start,
    upload,
    words,
)

WIDE = COUNTS | {
    "min_contributors": 2,
    "keys": {"word": "string", "day": "int32"},
    "sums": {"count": "int64", "seconds": "float64"},
}
PARAMETERS = "intermediate_state/0/"


def random_reports(count):
    random = np.random.default_rng(0)
    return [
        {
            "word": np.array(
                [f"word, {n}" * (n % 3) for n in random.integers(0, 60, size)], object
            ),
            "day": random.integers(-1, 2, size).astype("i4"),
            "count": random.integers(-9, 9, size),
            "seconds": random.random(size),
        }
        for size in random.integers(0, 30, count)
    ]


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr(group_by, "PARTITION_BYTES", 2000)
    monkeypatch.setattr(group_by, "BATCH_BYTES", 1500)


@pytest.mark.parametrize("shard_size", [4, 50])
def test_partitions_give_what_a_dictionary_does(tmp_path, small_partitions, shard_size):
    reports, totals = random_reports(45), collections.defaultdict(lambda: [0, 0.0, set()])
    for client, report in enumerate(reports):
        for word, day, count, seconds in zip(*(c.tolist() for c in report.values()), strict=True):
            total = totals[word.encode(), day]
            total[:] = total[0] + count, total[1] + seconds, total[2] | {client}

    run_query(tmp_path, reports, WIDE, shard_size=shard_size)

    assert rows(tmp_path) == [
        (*key, count, pytest.approx(seconds, rel=1e-12))
        for key, (count, seconds, clients) in sorted(totals.items())
        if len(clients) > 1
    ]


def test_a_domain_is_released_once_across_partitions(tmp_path, small_partitions):
    domain = [f"w{n:03}" for n in range(300)]
    query = private(5, epsilon=1e20, max_groups=2, domain={"word": domain})

    run_query(tmp_path, [words(w007=9, outside=1), words(w007=1, w299=2)], query)

    assert rows(tmp_path) == [(w.encode(), {"w007": 6, "w299": 2}.get(w, 0)) for w in domain]


def test_every_format_gives_the_same_bytes(tmp_path):
    reports, found = random_reports(8), set()
    for name, encode in {**FORMATS, "csv.gz": lambda r: gzip.compress(FORMATS["csv"](r))}.items():
        uploads = {f"{n}.{name}": encode(report) for n, report in enumerate(reports)}
        done = run_query(tmp_path / name, uploads, WIDE)
        found.add((done.accepted, done.commit.outputs["savepoint.ckpt"].sha256))

    assert [accepted for accepted, _ in found] == [8]


def test_a_client_counts_once_though_it_sends_two_formats(tmp_path):
    uploads = {f"a.{name}": encode(words(x=1)) for name, encode in FORMATS.items()}

    assert run_query(tmp_path, uploads).accepted == 1


KEYS = st.lists(st.sampled_from([b"", b"\0", b"a", b"12345678", b"\xff"]), max_size=4).map(b"".join)


@given(st.lists(st.tuples(KEYS, st.floats())), KEYS)
def test_rows_sort_by_bytes_with_negative_zero_first_and_nan_last(table, prefix):
    def rank(x):
        return (1, 0, 0) if math.isnan(x) else (0, x, math.copysign(1, x))

    keys = columns.from_array(np.array([prefix + key for key, _ in table], object))
    floats = np.array([x for _, x in table], float)
    ranked = [(key, rank(x)) for key, x in table]

    assert [ranked[n] for n in groups.sort_order([keys, floats])] == sorted(ranked)
    assert [ranked[n][1] for n in groups.sort_order([floats])] == sorted(x for _, x in ranked)


def test_partitions_are_even_and_nested_for_keys_that_differ_only_within():
    keys = np.array([f"https://example.org/{n}/index.html" for n in range(8000)], object)
    table = groups.Groups([columns.from_array(keys)], [])

    places = groups.partition_of(table, 8)

    assert abs(np.bincount(places) - 1000).max() < 150
    assert (groups.partition_of(table[100:], 4) == places[100:] // 2).all()


def test_a_rejected_upload_leaves_no_key_or_sum(tmp_path):
    query = COUNTS | {"sums": {"count": "float64"}}
    uploads = {
        "good": {"word": ["a"], "count": [1.0]},
        "nan": {"word": ["a", "b"], "count": [1, np.nan]},
        "infinite": {"word": ["c"], "count": [np.inf]},
        "long": {"word": ["d" * 70_000], "count": [1.0]},
        "rows": {"word": np.full(MAX_ROWS + 1, b"", object), "count": np.ones(MAX_ROWS + 1)},
        "bomb": gzip.compress(bytes(17 << 20), 1),
    }

    done = run_query(tmp_path, uploads, query, max_upload_bytes=16 << 20)

    assert rows(tmp_path) == [(b"a", 1.0)]
    assert done.rejected == {
        "nan": "count holds NaN",
        "infinite": "count holds infinity",
        "long": "word holds a key that is longer than 65,536 bytes",
        "rows": "too large: it has more than 1,048,576 rows",
        "bomb": "too large: its gzip expands past 16,777,216 bytes",
    }


@pytest.mark.parametrize("shard_size", [1, 9])
def test_an_overflow_is_blamed_on_an_absurd_upload(tmp_path, shard_size):
    uploads = [words(a=1), words(a=2), words(a=2**63 - 1)]

    done = run_query(tmp_path, uploads, shard_size=shard_size)

    assert (list(done.rejected), rows(tmp_path)) == (["00002"], [(b"a", 3)])


def test_an_honest_overflow_stops_the_round_and_names_no_key(tmp_path):
    uploads = [words(secret=2**62)] * 3

    with pytest.raises(RoundError, match=r"count \(int64\) overflows") as caught:
        run_query(tmp_path / "a", uploads)
    run_query(tmp_path / "b", uploads, wrap_integers=True)

    assert "secret" not in str(caught.value)
    assert rows(tmp_path / "b") == [(b"secret", -(2**62))]


def test_bounds_neither_wrap_nor_round_large_integers(tmp_path):
    query = private(epsilon=1e20, max_groups=3)
    query["sums"] = {"count": {"type": "int64", "max": 2**53 + 3, "l1": 1e19}}
    report = {"word": ["a", "b", "b"], "count": [2**53 + 1, 2**62, 2**62]}

    run_query(tmp_path, [report], query)

    assert rows(tmp_path) == [(b"a", 2**53 + 1), (b"b", 2**53 + 3)]


def test_a_norm_bounds_values_whose_squares_overflow(tmp_path):
    query = COUNTS | {"sums": {"count": {"type": "float64", "l2": 5}}}

    run_query(tmp_path, [{"word": ["a", "b"], "count": [3e300, -4e300]}], query)

    assert rows(tmp_path) == [(b"a", pytest.approx(3)), (b"b", pytest.approx(-4))]


def test_a_client_cannot_meet_the_minimum_by_repeating_a_key(tmp_path):
    report = {"word": ["a"] * 200, "count": [1] * 200}

    run_query(tmp_path, [report], private(minimum=2, epsilon=50))

    assert rows(tmp_path) == []


def test_noise_with_no_keys_and_no_rows_gives_a_noisy_zero(tmp_path):
    query = private() | {"keys": {}, "sums": {"count": {"type": "float64", "max": 1}}}

    run_query(tmp_path, [{"count": np.zeros(0)}], query)

    ((total,),) = rows(tmp_path)
    assert 0 < abs(total) < 100


def test_each_round_has_the_parameters_and_only_its_own_rows(tmp_path):
    run = start(tmp_path, COUNTS | {"min_contributors": 2})
    for round, word in enumerate("ab", 1):
        upload(run, [words(**{word: 1}), words(**{word: 2}, lone=1)], round)
        fedbeam.run_round(run)

    assert (rows(run, 1), rows(run)) == ([(b"a", 3)], [(b"b", 3)])


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("epsilon", np.nan, "epsilon is not one number"),
        ("epsilon", 0.0, "epsilon is 0.0"),
        ("delta", 1.0, "delta is 1.0"),
        ("delta", 1e-300, "must be from 1e-200"),
        ("max_groups_contributed", 0, "whole number above 0"),
        ("key", np.array([b"a", b"b", b"a"], object), "repeats a value"),
        ("key_names", np.array([b"other"], object), "key_names"),
        ("sum_1/2", -1.0, "signed needs a bound"),
    ],
)
def test_init_refuses_parameters_that_would_break_the_promise(tmp_path, name, value, cause):
    case = CASES / "dp_closed_noisy"
    tensors = checkpoints.decode((case / "initial.ckpt").read_bytes()) | {PARAMETERS + name: value}

    with pytest.raises(PlanError, match=cause):
        fedbeam.init_run(
            tmp_path, plan=case / "plan.pb", checkpoint=checkpoints.encode(tensors), min_clients=1
        )


def test_init_refuses_a_fractional_bound_on_integers(tmp_path):
    plan, initial = compile_query(private())
    (inner,) = plan.phase[0].server_phase_v2.aggregations[0].inner_aggregations
    inner.intrinsic_args[1].state_tensor.dtype = 2
    initial = checkpoints.encode(checkpoints.decode(initial) | {PARAMETERS + "sum_0/0": 2.5})

    with pytest.raises(PlanError, match=r"cannot be 2\.5"):
        fedbeam.init_run(tmp_path, plan=plan, checkpoint=initial, min_clients=1)


def test_check_refuses_an_open_release_of_keys_alone():
    plan, _ = compile_query(private())
    plan.phase[0].server_phase_v2.aggregations[0].ClearField("inner_aggregations")

    with pytest.raises(PlanError, match="nothing would hide a rare key"):
        fedbeam.check(plan)
