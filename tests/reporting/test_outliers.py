import os
import subprocess

import numpy as np
import pytest

import fedbeam
from fedbeam import checkpoints
from fedbeam.reporting.outliers import find_outliers
from tests.support.corpus import NAMES, Case, read_tensors
from tests.support.plans import SmallRun, v2_plan


def fedavg_round(run, name="fedavg_momentum-v2", **special):
    """Twelve ordinary clients, and others that are given as (examples, scale of the delta)."""
    case, random = Case(name), np.random.default_rng(0)
    template = read_tensors(case.updates(1) / "client-0.ckpt")
    trend = {key: random.normal(size=t.shape) for key, t in template.items() if t.ndim}
    clients = {f"client-{n}": (20 + n % 4, 1) for n in range(12)} | special
    (uploads := case.init(run) / "uploads" / "000001").mkdir(parents=True)
    for client, (examples, scale) in clients.items():
        update = {k: examples * scale * random.normal(t, 0.5) for k, t in trend.items()}
        update |= {"update/2": examples, "update/0/num_examples/0": examples}
        typed = {key: np.asarray(update.get(key, t), t.dtype) for key, t in template.items()}
        (uploads / f"{client}.ckpt").write_bytes(checkpoints.encode(typed))
    fedbeam.run_round(run)
    return run


def verdicts(run, round=1):
    return {each.client: each.stands_out for each in find_outliers(run, round).outliers}


@pytest.mark.parametrize("name", ["fedavg_momentum-v1", "fedavg_momentum-v2"])
def test_poisoners_stand_out_and_a_client_with_much_data_does_not(tmp_path, name):
    run = fedavg_round(
        tmp_path, name, whale=(20_000, 1), loud=(20, 10), contrary=(21, -1), idle=(20, 0)
    )

    assert verdicts(run) == {"loud": ["size"], "contrary": ["direction"]}


def test_more_data_may_mean_more_steps_and_a_longer_delta(tmp_path):
    run = fedavg_round(tmp_path, large=(200, 5), whale=(2000, 25), loud=(20, 8))

    assert verdicts(run) == {"loud": ["size"]}


def test_a_claim_of_much_data_does_not_hide_a_contrary_update(tmp_path, cli):
    run = fedavg_round(tmp_path, **{"-liar $(x)": (1_000_000, -1)})

    out = cli("status", run, "--round", 1, "--outliers").out

    assert "One client claims 100% of the round's examples" in out
    assert find_outliers(run, 1).dominant.client == "-liar $(x)"
    assert f"fedbeam fork {run} NEW --round 1 '--exclude=-liar $(x)'" in out
    assert "'-liar $(x),direction," in cli("status", run, "--round", 1, "--outliers", "--csv").out


@pytest.mark.parametrize("name", ["it's\\n\x1b[2Ja", "zoë\u200b", "-\t$(x)", "a\udcff"])
def test_the_suggested_command_excludes_a_client_of_any_name(tmp_path, cli, name):
    run = fedavg_round(tmp_path / "run", **{name: (20, 100)})
    command = cli("status", run, "--round", 1, "--outliers").out.splitlines()[-1]

    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"], cwd=tmp_path)

    assert os.fsdecode(words).split("\0")[-2].removeprefix("--exclude=") == name


def test_a_weight_that_the_server_applies_is_not_divided_out(tmp_path):
    zeros = {"delta": np.zeros(3, np.float32)}
    plan = v2_plan("federated_weighted_mean", zeros, np.float32)
    run = SmallRun(tmp_path, plan, zeros | {"weight": np.zeros((), np.float32)})
    weights = {"a": 1, "b": 400, "c": 500, "d": 500, "e": 600}
    run.upload({name: {"weight": np.array(w, np.float32)} for name, w in weights.items()})
    run.upload({"loud": {"weight": np.array(500, "f4"), "delta": np.full(3, 9, "f4")}}).round()

    assert verdicts(tmp_path) == {"loud": ["size"]}


def test_an_upload_that_was_swapped_or_removed_afterwards_is_named(tmp_path, bucket):
    run = fedavg_round(tmp_path / "run", sly=(20, 100), gone=(20, 100))
    uploads = run / "uploads" / "000001"
    (uploads / "sly.ckpt").write_bytes((uploads / "client-0.ckpt").read_bytes())
    (uploads / "gone.ckpt").unlink()

    found = find_outliers(bucket(run), 1)

    assert (found.compared, found.outliers, found.changed) == (12, [], ["gone", "sly"])


def test_a_compressed_update_is_judged_as_the_plan_unpacks_it(tmp_path):
    case = Case("compression-v1")
    uploads = case.upload(case.init(tmp_path / "run"), 1)
    update = read_tensors(uploads / "client-0.ckpt")
    loud = {name: 40 * t if name.endswith("min_max") else t for name, t in update.items()}
    (uploads / "loud.ckpt").write_bytes(checkpoints.encode(loud))
    fedbeam.run_round(tmp_path / "run")

    assert next(iter(verdicts(tmp_path / "run"))) == "loud"


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_kind_of_plan_can_be_looked_into(tmp_path, cli, name):
    run = Case(name).train(tmp_path / "run", rounds=2)

    assert find_outliers(run, 2).compared == fedbeam.status(run).rounds[1].accepted >= 5
    for flags in ("", "--csv", "--round 2 --outliers --json"):
        assert cli("status", run, *flags.split()).status == 0
    assert cli("report", run, "--out", tmp_path / "report.html").status == 0
    exported = cli("export", run, "--out", tmp_path / "model.safetensors")
    assert exported.status == (name == "empty_state-v2"), exported.err
