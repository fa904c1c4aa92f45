import json
import subprocess
import sys

import numpy as np
import pytest

import fedbeam
from tests.support.model_runs import ModelRun, floats, saved

MODEL = {"w": np.zeros(40, "f4"), "half": np.zeros(3, "f2"), "steps": np.array(0)}


def train_all(run, clients=8):
    random, sent = np.random.default_rng(run.open_round), run.weights
    for client in range(clients):
        step = (-1 if client == 3 else 1) + random.normal(0, 0.1, 40)
        run.upload(f"c{client}", {**sent, "w": sent["w"] + step}, 10, loss=1 / run.open_round)


@pytest.fixture
def run(tmp_path):
    run = ModelRun(tmp_path / "run", MODEL, 2, optimizer="adam", shard_size=3)
    for _ in range(2):
        train_all(run)
        run.upload("junk", b"junk")
        run.round()
    return run


def test_status_and_report_describe_the_run(run, cli, tmp_path):
    status = cli("status", run)
    assert "weighted mean, adam" in status.out
    assert "loss" in status.out
    assert json.loads(cli("status", run, "--json").out)["round"] == 2
    assert "c3" in cli("status", run, "--round", 1, "--outliers").out
    assert cli("report", run, "--out", tmp_path / "report.html").status == 0
    assert "weighted mean, adam" in (tmp_path / "report.html").read_text()
    assert cli("export", run, "--tensorboard", tmp_path / "board").status == 0
    assert b"loss" in next((tmp_path / "board").rglob("events*")).read_bytes()


def test_inspect_says_whether_the_run_would_take_a_file(run, cli, tmp_path):
    (tmp_path / "good").write_bytes(saved(MODEL, num_examples=3))
    (tmp_path / "bad").write_bytes(saved(MODEL))

    assert cli("inspect", tmp_path / "good", "--run", run).status == 0
    assert "num_examples is missing" in cli("inspect", tmp_path / "bad", "--run", run).out


def test_replay_names_a_changed_upload(run, cli):
    assert cli("replay", run).status == 0
    run.folder.write("uploads/000002/c1.safetensors", saved(MODEL, num_examples=10))

    done = cli("replay", run)

    assert done.status == 3
    assert "c1.safetensors changed after it was counted" in done.out


def test_a_fork_gives_the_round_without_a_client(run, tmp_path):
    other = ModelRun(tmp_path / "other", MODEL, 2, optimizer="adam", shard_size=3)
    train_all(other)
    other.round(exclude=["c3"])

    forked = fedbeam.fork(run.folder, tmp_path / "fork", 1, ["c3"])

    assert (tmp_path / "fork/rounds/000001/savepoint.safetensors").read_bytes() == other.savepoint()
    assert forked.distance > 0
    assert (tmp_path / "fork/clients/000002/model.safetensors").exists()


def test_a_run_goes_on_after_expire_and_under_watch(run, cli):
    assert cli("expire", run, "--keep-uploads", 0, "--keep-savepoints", 1, "--yes").status == 0
    assert not run.folder.list("uploads")
    assert not run.folder.exists("rounds/000001/savepoint.safetensors")
    assert not run.folder.exists("clients/000001/model.safetensors")
    train_all(run)

    assert cli("watch", run, "--goal", 8, "--rounds", 1).status == 0

    assert [each.status for each in fedbeam.replay(run.folder).rounds] == ["expired"] * 2 + ["same"]


def test_no_verb_imports_tensorflow_or_ml_dtypes_for_a_float32_model(tmp_path):
    (tmp_path / "model").write_bytes(saved({"w": floats(0)}))
    (tmp_path / "run/uploads/000001").mkdir(parents=True)
    for client in "abc":
        (tmp_path / "run/uploads/000001" / client).write_bytes(
            saved({"w": floats(1)}, num_examples=1)
        )
    script = """
import sys
from fedbeam.cli import run
for line in sys.argv[1:]:
    assert run(line.split()) == 0, line
assert not {"tensorflow", "ml_dtypes"} & set(sys.modules)
"""
    commands = [
        "init run --model model --min-clients 1",
        "round run",
        "replay run",
        "fork run fork --round 1 --exclude a",
        "export run --tensorboard board",
        "status run --round 1 --outliers",
        "report run --out report.html",
        "inspect model",
        "export run --out out.safetensors",
        "expire run --keep-uploads 0 --yes",
    ]

    subprocess.run([sys.executable, "-c", script, *commands], cwd=tmp_path, check=True)
