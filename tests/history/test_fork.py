import shutil

import numpy as np
import pytest
import tensorflow as tf

import fedbeam
from fedbeam.errors import FedbeamError, RunError
from tests.support.corpus import Case, savepoint_path, snapshot
from tests.support.model_runs import ModelRun, floats
from tests.support.plans import SmallRun, sum_run, v1_plan


@pytest.mark.parametrize("name", ["fedavg_momentum-v2", "federated_select-v1", "empty_state-v2"])
def test_a_fork_goes_on_as_its_parent_did_and_needs_nothing_of_it(name, tmp_path):
    case, fork = Case(name), tmp_path / "fork"
    parent = case.train(tmp_path / "parent")
    expected = savepoint_path(parent, 3).read_bytes(), snapshot(parent / "clients" / "000002")

    assert fedbeam.fork(parent, fork, 2).open_round == 2
    shutil.rmtree(parent)

    assert not (fork / "uploads").exists()
    for round in (2, 3):
        case.upload(fork, round)
        assert fedbeam.run_round(fork).round == round
    assert (savepoint_path(fork, 3).read_bytes(), snapshot(fork / "clients" / "000002")) == expected
    assert [each.status for each in fedbeam.replay(fork).rounds] == ["same", "same"]


def test_excluding_redoes_the_round_without_that_client(tmp_path, cli):
    case, fork = Case("fedavg_momentum-v1"), tmp_path / "fork"
    parent, twin = (
        case.train(tmp_path / "parent", shard_size=2),
        case.train(tmp_path / "twin", 1, shard_size=2),
    )
    case.upload(twin, 2)
    fedbeam.run_round(twin, exclude=["client-1"])
    before = snapshot(parent)

    done = cli("fork", parent, fork, "--round", 2, "--exclude", "client-1")

    assert "The model moved" in done.out and "its own `fedbeam expire`" in done.out
    assert savepoint_path(fork, 2).read_bytes() == savepoint_path(twin, 2).read_bytes()
    assert sorted(snapshot(fork / "uploads")) == [
        f"000002/client-{n}.ckpt" for n in (0, 2, 3, 4, 5, 6)
    ]
    assert snapshot(parent) == before
    shutil.rmtree(parent)
    assert fedbeam.replay(fork).ok


@pytest.mark.parametrize(
    ("round", "exclude", "message"),
    [
        (4, [], "Round 4 is not among"),
        (3, ["client-0"], "Round 3 is not among"),
        (2, ["nobody"], "nobody"),
        (1, [f"client-{n}" for n in range(4)], "needs 2"),
        (2, ["client-0"], "client-3.ckpt changed"),
    ],
)
def test_a_fork_that_cannot_be_made_leaves_nothing(round, exclude, message, tmp_path):
    parent = Case("count_sum-v2").train(tmp_path / "parent", 2)
    uploads = parent / "uploads" / "000002"
    shutil.copy(uploads / "client-4.ckpt", uploads / "client-3.ckpt")

    with pytest.raises(FedbeamError, match=message):
        fedbeam.fork(parent, tmp_path / "fork", round, exclude)

    assert not snapshot(tmp_path / "fork")


def test_a_fork_that_leaves_krum_too_few_uploads_is_not_started(tmp_path):
    run = ModelRun(tmp_path / "run", {"w": floats(0)}, aggregate="krum")
    run.upload_all([{"w": floats(n)} for n in range(3)])
    run.round()

    with pytest.raises(RunError, match=r"Krum needs .* 3\. Exclude fewer"):
        fedbeam.fork(run.folder, tmp_path / "fork", 1, ["c0000"])

    assert not (tmp_path / "fork").exists()


def test_a_round_may_be_given_as_a_numpy_integer(tmp_path):
    run = ModelRun(tmp_path / "run", {"w": floats(0)})
    run.upload("a", {"w": floats(1)})

    assert run.round(round=np.int64(1)).round == 1
    fedbeam.fork(run.folder, tmp_path / "fork", np.int64(2))
    assert fedbeam.status(tmp_path / "fork").round == 1


def test_a_change_of_plan_does_not_let_a_fork_repeat_earlier_noise(tmp_path):
    def with_noise(state, total):
        return total + tf.cast(tf.random.stateless_normal([2], seed=state), tf.int64)

    zeros = {"seed": np.zeros(2, "i8")}
    run = SmallRun(tmp_path / "run", v1_plan(zeros, apply=with_noise), zeros)
    run.upload({"a": 1}).round()
    fedbeam.configure(run.folder, plan=v1_plan(zeros), yes=True)

    with pytest.raises(RunError, match="noise seed"):
        fedbeam.fork(run.folder, tmp_path / "fork", 1)


def test_a_fork_does_not_replace_a_run(tmp_path):
    parent = Case("count_sum-v2").train(tmp_path, 1)

    with pytest.raises(RunError, match="already holds a run"):
        fedbeam.fork(parent, parent, 1)


def test_a_fork_gets_out_from_behind_a_damaged_round(tmp_path):
    parent = Case("count_sum-v2").train(tmp_path / "parent")
    savepoint_path(parent, 3).with_name("commit.json").write_text("{")

    assert fedbeam.fork(parent, tmp_path / "fork", 3).open_round == 3


def test_uploads_are_not_reused_with_noise(tmp_path):
    parent, fork = Case("dp_noise-v2").train(tmp_path / "parent", 2), tmp_path / "fork"

    with pytest.raises(RunError, match="privacy twice"):
        fedbeam.fork(parent, fork, 2, ["client-0"])
    fedbeam.fork(parent, fork, 2)
    for name in ("parent", "moved"):
        parent = parent.rename(tmp_path / name)
        with pytest.raises(RunError, match="already counted"):
            fedbeam.run_round(fork, 2, parent / "uploads" / "000002", exclude=["client-0"])


def test_a_client_cannot_hide_behind_anothers_name(tmp_path):
    run = sum_run(tmp_path / "run").upload({"evil.ckpt": 100, "evil.ckpt.ckpt": 10, "good": 1})
    run.round()

    redone = fedbeam.fork(run.folder, tmp_path / "fork", 1, ["evil"]).redone

    assert redone.metrics == {"server/sum": 11}
