import gzip
import json
import os
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import fedbeam
from fedbeam import checkpoints
from fedbeam.errors import RoundError, UsageError
from tests.support.corpus import Case, read_tensors, savepoint_path, snapshot
from tests.support.plans import SmallRun, sum_run, v1_plan, v2_plan

KINDS = ["fast", "graph", "v2"]
ZEROS = {"count": np.zeros((), "i8"), "w": np.zeros((3, 4), "f4")}


def good(number):
    weights = np.random.default_rng(number).normal(size=(3, 4)) * 10.0 ** (number % 7)
    return {"w": weights.astype("f4")}


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def bad_uploads(run):
    """Each with a part of the reason that it should get."""
    sound = run.encode(good(0))
    values = sound.index(good(0)["w"].tobytes())
    one_nan = np.array([1] * 11 + [np.nan], "f4").reshape(3, 4)
    return {
        "empty": (b"", "empty"),
        "truncated": (sound[:-9], "truncated"),
        "flipped": (flip(sound, values), "update/w"),
        "truncated-gzip": (gzip.compress(sound)[:-5], "truncated gzip"),
        "flipped-gzip": (flip(gzip.compress(sound), -6), "damaged gzip"),
        "text": (b"hello" * 99, "not a checkpoint"),
        "analytics": (b"FCv1" + bytes(99), "is missing"),
        "encrypted": (json.dumps({"encryptedPayload": "x" * 99}).encode(), "encrypted"),
        "joined": (sound + sound, "AppendSlices"),
        "missing": ({"w": None}, "update/w is missing"),
        "double": ({"w": np.ones((3, 4), "f8")}, "update/w is float64"),
        "half": ({"w": np.ones((3, 4), "f2")}, "update/w is float16"),
        "scalar": ({"w": np.float32(1)}, "update/w is float32[]"),
        "row": ({"w": np.ones((1, 4), "f4")}, "update/w is float32[1, 4]"),
        "row-again": ({"w": np.ones((1, 4), "f4")}, "update/w is float32[1, 4]"),
        "nan": ({"w": one_nan}, "update/w holds NaN"),
        "infinity": ({"w": np.full((3, 4), -np.inf, "f4")}, "update/w holds infinity"),
        "huge-1": ({"w": np.full((3, 4), 3e38, "f4")}, "a million times"),
        "huge-2": ({"w": np.full((3, 4), 3e38, "f4")}, "a million times"),
        "huge-count": ({"count": np.int64(2**63 - 1)}, "update/count"),
        "large": (bytes(9 << 20), "too large"),
        "bomb": (gzip.compress(bytes(20 << 20)), "too large"),
    }


def assert_as_if_excluded(folder, clients):
    """Runs round 1, and checks that these clients alone are rejected, and leave no trace."""
    twin = shutil.copytree(folder, folder.with_name("twin"))
    fedbeam.run_round(twin, exclude=clients)

    result = fedbeam.run_round(folder)

    assert result.rejected.keys() == set(clients)
    assert savepoint_path(folder, 1).read_bytes() == savepoint_path(twin, 1).read_bytes()
    assert fedbeam.replay(folder).ok
    return result


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shard_size", [None, 1, 100])
def test_each_bad_upload_is_rejected_alone(kind, shard_size, tmp_path):
    run = sum_run(tmp_path / "run", kind, ZEROS, shard_size=shard_size)
    bad = bad_uploads(run)
    if kind == "graph":  # This graph hides its integer sum from the analysis.
        del bad["huge-count"]
    run.upload({name: upload for name, (upload, _) in bad.items()})
    run.upload({f"{name}-good": good(number) for number, name in enumerate(bad)})

    result = assert_as_if_excluded(run.folder, list(bad))

    for name, (_, reason) in bad.items():
        assert reason in result.rejected[name], name


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_early_in_a_long_shard_is_found(kind, tmp_path):
    run = sum_run(tmp_path / "run", kind, shard_size=200)
    run.upload({f"c{n:03d}": np.nan if n in (3, 140) else n for n in range(150)})

    assert_as_if_excluded(run.folder, ["c003", "c140"])


def test_bad_weights_are_rejected(tmp_path):
    zeros = {"x": np.zeros((), "f4")}
    run = SmallRun(tmp_path / "run", v2_plan("federated_weighted_mean", zeros, "f4"), zeros)
    weights = {"good": 2, "negative": -1, "nan": np.nan, "infinite": np.inf}
    run.upload({name: {"weight": np.float32(weight)} for name, weight in weights.items()})
    run.upload({"product": {"weight": np.float32(1e30), "x": np.float32(1e30)}})

    result = assert_as_if_excluded(run.folder, ["negative", "nan", "infinite", "product"])

    assert all("update/" in reason for reason in result.rejected.values())


def test_an_upload_that_makes_the_graph_raise_is_rejected(tmp_path):
    def accumulate(total, value):
        # The second condition depends on the uploads before.
        check = tf.Assert(tf.logical_and(value > 0, total + value < 100), [value])
        with tf.control_dependencies([check]):
            return total + value

    zeros = {"sum": np.zeros((), "f4")}
    run = SmallRun(tmp_path / "run", v1_plan(zeros, accumulate), zeros)
    run.upload({"a": 60, "b": -12345, "c": 70, "d": 5})

    result = assert_as_if_excluded(run.folder, ["b", "c"])

    assert result.metrics == {"server/sum": 65}
    assert "raised" in result.rejected["b"] and "12345" not in result.rejected["b"]


def rewrite(path, change):
    tensors = read_tensors(path)
    path.write_bytes(
        checkpoints.encode({n: change(n, t).astype(t.dtype) for n, t in tensors.items()})
    )


def test_a_compressed_update_with_a_huge_range_is_rejected(tmp_path):
    case = Case("compression-v1")
    uploads = case.upload(case.init(tmp_path / "run"), 1)
    ends = {"min_max": np.array([-3e38, 3e38])}
    rewrite(uploads / "client-2.ckpt", lambda name, tensor: ends.get(name.split("/")[-1], tensor))

    assert_as_if_excluded(tmp_path / "run", ["client-2"])


@pytest.mark.parametrize("name", ["fedavg_momentum-v1", "fedavg_momentum-v2", "compression-v1"])
def test_a_huge_example_count_does_not_block_fedavg(name, tmp_path):
    uploads = Case(name).upload(Case(name).init(tmp_path / "run"), 1)
    most = np.array(2**63 - 1)
    rewrite(uploads / "client-0.ckpt", lambda name, t: most if "num_examples" in name else t)

    assert_as_if_excluded(tmp_path / "run", ["client-0"])


@pytest.mark.parametrize("kind", KINDS)
def test_odd_but_sound_uploads_are_accepted(kind, tmp_path):
    run = sum_run(tmp_path, kind)
    plain = run.encode(1)
    names = ["plain.gz", "a b", "c[1].ckpt", "*", "é", "deep/er/x", "_x", "twin-1", "twin-2"]
    run.upload(dict.fromkeys([*names, os.fsdecode(b"latin-\xe9")], plain))
    run.upload({"bare": gzip.compress(plain), "UP.CKPT.GZ": gzip.compress(plain), "zero": 0})
    run.upload({"extra": {"other": np.array([np.nan])}})
    markers = [".DS_Store", "_SUCCESS", "x.tmp", "d_$folder$", ".hidden/x", "__MACOSX/y", "d/.z"]
    run.upload(dict.fromkeys(markers, 1000))
    os.mkfifo(run.uploads / "pipe")
    (run.uploads / "loop").symlink_to("loop")

    result = run.round()

    assert (result.accepted, result.rejected, result.metrics) == (14, {}, {"server/sum": 13})
    assert fedbeam.replay(tmp_path).ok


def test_a_client_with_two_files_counts_once_by_the_first_name(tmp_path):
    run = sum_run(tmp_path)
    run.upload({"a.ckpt": 1, "a.ckpt.gz": gzip.compress(run.encode(10)), "b": 100})

    result = run.round()

    assert (result.accepted, result.metrics) == (2, {"server/sum": 101})


def test_excluding_takes_a_name_or_a_path_and_refuses_a_typo(tmp_path):
    run = sum_run(tmp_path).upload({"a.ckpt": 1, "x/b.ckpt": 10, "e\u0301": 100, "d": 1000})

    with pytest.raises(UsageError, match="'b'"):
        run.round(exclude=["b"])
    assert run.round(exclude=["a", "x/b.ckpt", "\u00e9"]).metrics == {"server/sum": 1000}


@pytest.mark.slow
def test_huge_files_are_stopped_under_a_memory_cap(tmp_path):
    run = sum_run(tmp_path).upload(
        {"a": 1, "bomb": gzip.compress(bytes(1 << 24)) * 300, "big": b""}
    )
    os.truncate(run.uploads / "big", 20 << 30)
    code = """if True:
        import sys, fedbeam
        print(sorted(fedbeam.run_round(sys.argv[1]).rejected))
        print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
    """
    rejected, kilobytes = subprocess.check_output(
        [sys.executable, "-c", code, tmp_path],
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30)),
    ).splitlines()

    assert rejected == "['big', 'bomb']"
    assert int(kilobytes) < 1_000_000


def assert_stops(folder, message):
    before = snapshot(folder)
    with pytest.raises(RoundError, match=message):
        fedbeam.run_round(folder)
    assert snapshot(folder) == before


def test_a_total_weight_of_zero_stops_the_round(tmp_path):
    zeros = {"x": np.zeros((), "f4")}
    run = SmallRun(tmp_path, v2_plan("federated_weighted_mean", zeros, "i4"), zeros)

    assert_stops(run.upload({"a": {"weight": np.int32(0)}}).folder, "update/weight add up to zero")


@pytest.mark.parametrize("name", ["fedavg_momentum-v1", "fedavg_momentum-v2"])
def test_a_discarded_update_stops_the_round(name, tmp_path):
    for path in Case(name).upload(Case(name).init(tmp_path), 1).iterdir():
        rewrite(path, lambda _, tensor: tensor * 0)

    assert_stops(tmp_path, "update_non_finite")


def test_a_newly_infinite_state_stops_the_round(tmp_path):
    run = sum_run(tmp_path)
    run.upload({"a": 3e38}).round()

    assert_stops(run.upload({"a": 3e38}).folder, "server/sum NaN or infinite")


def test_a_state_may_keep_an_infinity_that_it_had(tmp_path):
    zeros = {"top": np.full(2, -np.inf, "f4")}
    run = SmallRun(tmp_path, v1_plan(zeros, tf.maximum, tf.maximum, tf.maximum), zeros)

    result = run.upload({"a": {"top": np.array([1, -np.inf], "f4")}}).round()

    assert result.metrics == {"server/top": [1, "-Infinity"]}


def test_a_late_upload_is_counted_as_late_and_never_used(tmp_path, cli):
    run = sum_run(tmp_path).upload({"a": 1})
    late = run.uploads / "late"
    run.round()
    late.write_bytes(run.encode(100))

    assert run.upload({"b": 1}).round().metrics == {"server/sum": 1}
    assert fedbeam.replay(tmp_path).ok
    assert [r["late"] for r in json.loads(cli("status", tmp_path, "--json").out)["rounds"]] == [
        1,
        0,
    ]


def test_an_error_that_quotes_raw_bytes_rejects_only_its_upload(tmp_path):
    def accumulate(total, text):
        return tf.as_string(tf.strings.to_number(total) + tf.strings.to_number(text))

    zeros = {"text": np.array(b"0", object)}
    run = SmallRun(tmp_path / "run", v1_plan(zeros, accumulate), zeros)

    run.upload(
        {name: {"text": np.array(text, object)} for name, text in [("a", b"1"), ("b", b"\xff")]}
    )

    assert_as_if_excluded(run.folder, ["b"])


def test_a_weight_too_large_for_its_values_is_rejected(tmp_path):
    zeros = {"x": np.zeros((), "f2")}
    run = SmallRun(tmp_path / "run", v2_plan("federated_weighted_mean", zeros, "i4"), zeros)
    run.upload(
        {n: {"x": np.float16(0.01), "weight": np.int32(w)} for n, w in [("a", 2), ("b", 70_000)]}
    )

    assert_as_if_excluded(run.folder, ["b"])


def test_a_device_does_not_choose_the_length_of_its_reason(tmp_path):
    run = sum_run(tmp_path).upload({"a": 1, "b": {"x" * 100_000: np.ones(())}})

    assert len(run.round().rejected["b"]) < 200


@pytest.mark.parametrize(
    "name", ["no\u00a0break", "tab\there", "zero\u200bwidth", os.fsdecode(b"latin-\xe9"), "end "]
)
def test_excluding_takes_a_name_as_status_prints_it(name, tmp_path, cli):
    sum_run(tmp_path).upload({f"{name}.ckpt": 1, "other": 10})
    row = next(r for r in cli("status", tmp_path, "--round", 1).out.splitlines()[3:] if r[0] != "o")

    done = cli("round", tmp_path, "--json", "--exclude", row.partition("waiting")[0].rstrip())

    assert json.loads(done.out)["metrics"] == {"server/sum": 10}


def test_an_upload_that_was_finished_after_its_rejection_does_not_spoil_a_replay(tmp_path):
    run = sum_run(tmp_path)
    whole, path = run.encode(5), run.uploads / "slow"
    assert run.upload({"a": 1, "slow": whole[:50]}).round().rejected.keys() == {"slow"}

    path.write_bytes(whole)
    assert fedbeam.replay(tmp_path).ok
    path.unlink()
    assert fedbeam.replay(tmp_path).ok
