import dataclasses
import pathlib
import shutil

import pytest

import fedbeam
from fedbeam import checkpoints
from fedbeam.errors import CorruptRunError
from fedbeam.runs import records
from fedbeam.runs.run import Run
from fedbeam.steps.init import import_savepoint
from fedbeam.steps.replay import Replayer
from fedbeam.steps.round import apply, fold_shard
from fedbeam.storage import open_folder
from tests.support.corpus import Case, read_tensors, savepoint_path, snapshot


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Case("fedavg_momentum-v2").train(tmp_path_factory.mktemp("trained"), shard_size=3)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def change_a_byte(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def double(path):
    path.write_bytes(checkpoints.encode({n: t + t for n, t in read_tensors(path).items()}))


def differing(run):
    return {each.round: " ".join(each.causes) for each in fedbeam.replay(run).rounds if each.causes}


def test_replay_writes_nothing(run, cli):
    before = snapshot(run)

    done = cli("replay", run)

    assert (done.status, done.out) == (0, "Rounds 1-3: the same, bit for bit\n")
    assert snapshot(run) == before


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [
        ("2", [2]),
        ("2-3", [2, 3]),
        ("2-", [2, 3]),
        (" 3, 1 ", [1, 3]),
        (2, [2]),
        (range(1, 3), [1, 2]),
    ],
)
def test_rounds_can_be_chosen(trained, rounds, expected):
    assert [each.round for each in fedbeam.replay(trained, rounds).rounds] == expected


@pytest.mark.parametrize(("rounds", "status"), [("4", 1), ("0-2", 1), ("3-2", 2), ("two", 2)])
def test_rounds_that_the_run_lacks_are_an_error(trained, rounds, status, cli):
    assert cli("replay", trained, "--rounds", rounds).status == status


@pytest.mark.parametrize(
    ("pattern", "rounds"),
    [
        ("uploads/000002/client-4.ckpt", {2}),
        ("rounds/000000/savepoint.ckpt", {1}),
        ("rounds/000001/savepoint.ckpt", {1, 2}),
        ("rounds/000003/savepoint.ckpt", {3}),
        ("rounds/000002/metrics.json", {2}),
        ("rounds/000000/commit.json", {1}),
        ("rounds/000002/commit.json", {2, 3}),
        ("rounds/000003/commit.json", {3}),
        ("clients/000003/client_init.ckpt", {2}),
        ("private/attempts/000002/*/seed", {2}),
        ("private/attempts/000002/*/listings/0001.json", {2}),
    ],
)
@pytest.mark.parametrize("damage", [change_a_byte, pathlib.Path.unlink])
def test_damage_is_caught_and_named(run, pattern, rounds, damage):
    (path,) = run.glob(pattern)
    damage(path)

    found = differing(run)

    assert found.keys() == rounds
    assert all(str(path) in causes for causes in found.values())


def test_every_byte_of_the_last_commit_matters(run):
    path = run / "rounds" / "000003" / "commit.json"
    for at in range(path.stat().st_size):
        change_a_byte(path, at)
        with pytest.raises(CorruptRunError):
            Run.open(run).commit(3)
        change_a_byte(path, at)


def reseal(run, round, **changes):
    commit = dataclasses.replace(Run.open(run).commit(round), **changes)
    savepoint_path(run, round).with_name("commit.json").write_bytes(records.dump_with_hash(commit))


def test_a_rewritten_commit_breaks_the_chain(run):
    reseal(run, 2, seconds=0.0)

    assert "Broken commit chain" in differing(run)[2]


def test_a_lost_commit_is_not_taken_for_the_end_of_the_run(run):
    (run / "rounds" / "000002" / "commit.json").unlink()

    with pytest.raises(CorruptRunError, match=r"000002/commit\.json is missing"):
        fedbeam.run_round(run)


def test_other_library_versions_are_named_when_nothing_else_explains(run, monkeypatch):
    reseal(run, 3, versions={"tensorflow": "0.1"})
    assert fedbeam.replay(run).ok
    monkeypatch.setattr("fedbeam.steps.round.encode_metrics", lambda _: b"{}")

    assert "ran with tensorflow 0.1" in differing(run)[3]


@pytest.mark.parametrize(("name", "shown"), [("fedavg_momentum-v1", True), ("dp_noise-v1", False)])
def test_differing_tensors_are_shown_only_without_noise(name, shown, tmp_path, cli):
    double(Case(name).train(tmp_path, 1) / "uploads" / "000001" / "client-0.ckpt")

    done = cli("replay", tmp_path)

    assert done.status == 3
    assert "client-0.ckpt changed" in done.out
    assert ("trainable/0" in done.out and "by up to" in done.out) == shown


def test_a_round_from_an_imported_state_replays_and_forks(run, tmp_path):
    case = Case("fedavg_momentum-v2")
    (case.upload(run, 4) / "client-0.ckpt").rename(run / "uploads" / "000004" / "stale")
    for path in (run / "uploads" / "000004").glob("client-*"):
        path.unlink()
    import_savepoint(Run.open(run), savepoint_path(run, 1).read_bytes())
    shutil.copytree(case.updates(2), run / "uploads" / "000004", dirs_exist_ok=True)

    result = fedbeam.run_round(run)
    fedbeam.fork(run, tmp_path / "fork", 4)

    assert (result.accepted, result.commit.counts.excluded) == (7, 1)
    case.assert_close(read_tensors(savepoint_path(run, 4)), read_tensors(savepoint_path(run, 2)))
    assert savepoint_path(tmp_path / "fork", 3).read_bytes() == savepoint_path(run, 1).read_bytes()
    assert fedbeam.replay(run).ok


def test_a_comparison_that_a_runner_repeats_keeps_its_finding(trained, tmp_path):
    replayer = Replayer(Run.open(trained), open_folder(tmp_path))
    partials = [fold_shard(shard) for shard in replayer.shards(1)]

    for _ in range(2):
        replayer.compare(partials)

    assert replayer.result(1).status == "same"


def test_a_long_replay_holds_few_partials_at_a_time(tmp_path, monkeypatch):
    run, held = Case("count_sum-v2").train(tmp_path, 6, shard_size=4), []

    def count_then_apply(partials):
        scratch = pathlib.Path(partials[0].shard.attempt.workspace.url).parent
        held.append(len(list(scratch.glob("*/partials/*"))))
        return apply(partials)

    monkeypatch.setattr("fedbeam.steps.replay.apply", count_then_apply)
    monkeypatch.setattr("fedbeam.pipelines.replay.cores", lambda: 2)

    assert [each.status for each in fedbeam.replay(run).rounds] == ["same"] * 6
    assert max(held) == 2
