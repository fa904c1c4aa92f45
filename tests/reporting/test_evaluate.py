import csv
import json

import numpy as np
import pytest

import fedbeam
from fedbeam.errors import UsageError
from fedbeam.pipelines.runners.launcher import Launcher
from fedbeam.storage import read_file
from tests.simulation.records import write_clients
from tests.support import analytics
from tests.support.commands import fedbeam_command
from tests.support.corpus import Case, snapshot
from tests.support.plans import sum_run

EVALUATION = Case("fed_eval-v1").folder
PLAN = EVALUATION / "plan.pb"
CLIENTS = json.loads((EVALUATION / "round-1" / "examples.json").read_text())
LOSS = "server/client_work/eval/current_round_metrics/loss"


@pytest.fixture
def data(tmp_path):
    return write_clients(tmp_path / "held-out", CLIENTS)


def loss_by_hand(run, round):
    kernel, bias, last_kernel, last_bias = fedbeam.load_weights(run, round)
    x, y = (np.array([e[key] for own in CLIENTS.values() for e in own]) for key in "xy")
    return np.mean((np.tanh(x @ kernel + bias) @ last_kernel + last_bias - y) ** 2)


def test_one_job_gives_each_rounds_true_loss_and_changes_nothing_else(run, data, monkeypatch):
    before, jobs, launch = snapshot(run), [], Launcher.run
    monkeypatch.setattr(Launcher, "run", lambda *a, **k: jobs.append(launch(*a, **k)))

    results = fedbeam.evaluate(run, PLAN, data, "0,2-")

    assert len(jobs) == 1
    assert [(each.round, each.accepted) for each in results] == [(0, 5), (2, 5), (3, 5)]
    for each in results:
        assert each.metrics[LOSS] == pytest.approx(loss_by_hand(run, each.round), rel=1e-5)
    assert {p: d for p, d in snapshot(run).items() if "evaluations" not in p} == before


def test_results_appear_in_status_and_the_report(run, data, bucket, cli):
    url = bucket(run)

    assert (
        cli("evaluate", url, "--plan", PLAN, "--data", bucket(data), "--name", "test").status == 0
    )

    (stored,) = json.loads(cli("status", url, "--json").out)["evaluations"]
    loss = stored["metrics"][LOSS]
    assert f"test 3 5 0 {loss:.6g}" in " ".join(cli("status", url).out.split())
    *_, row = csv.DictReader(cli("status", url, "--csv").out.splitlines())
    assert float(row[f"test:{LOSS}"]) == loss
    assert LOSS in read_file(fedbeam.report(url, f"{url}.html")).decode()


def test_a_repeat_replaces_its_result_and_another_sample_does_not(run, data):
    for clients in (2, 2, 3):
        fedbeam.evaluate(run, PLAN, data, clients=clients)

    assert sorted(each.accepted for each in fedbeam.status(run).evaluations) == [2, 3]


def test_failing_clients_are_reported_and_left_out(run, data):
    (data / "broken.tfrecord").write_bytes(b"no records")
    write_clients(data, {"wild": [{"x": [np.nan] * 4, "y": [0.0]}]})
    warnings = []

    results = fedbeam.evaluate(run, PLAN, data, [2, 3], on_warning=warnings.append)

    assert [(each.accepted, each.failed) for each in results] == [(5, 2), (5, 2)]
    assert [text.split()[3] for text in warnings] == ["broken", "wild"]


def test_data_that_no_client_can_read_is_an_error(run, tmp_path):
    data = write_clients(tmp_path / "data", {"a": [{"other": [1]}]})

    with pytest.raises(fedbeam.FedbeamError, match="Every client failed, such as a: "):
        fedbeam.evaluate(run, PLAN, data)

    assert fedbeam.status(run).evaluations == []


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (
            [(4, 2), (3,), (3, 1), (1,)],
            "trainable/0 is float32[4, 2]; the plan needs float32[4, 3]",
        ),
        ([(4, 3), (3,)], "trainable/2 is missing"),
        (
            [(4, 3), (3,), (3, 1), (1,), (1,)],
            "no place for server/global_model_weights/trainable/4",
        ),
    ],
)
def test_a_model_that_does_not_fit_is_refused_by_tensor_name(tmp_path, data, cli, shapes, message):
    zeros = {f"global_model_weights/trainable/{n}": np.zeros(s, "f4") for n, s in enumerate(shapes)}
    sum_run(tmp_path / "run", zeros=zeros)

    done = cli("evaluate", tmp_path / "run", "--plan", PLAN, "--data", data)

    assert done.status == 1
    assert message in done.err


def test_wrong_requests_are_explained(run, data, tmp_path, cli):
    fedbeam.expire(run, keep_uploads=1, keep_savepoints=2, yes=True)
    (lone := tmp_path / "plan.pb").write_bytes(PLAN.read_bytes())

    def error(plan, *flags):
        return cli("evaluate", run, "--plan", plan, "--data", data, *flags).err

    assert "round 1 of" in error(PLAN, "--rounds", "1-3")
    assert "Give 1 to 5" in error(PLAN, "--clients", 6)
    assert "Cannot name" in error(PLAN, "--name", "../x")
    assert "with --checkpoint" in error(lone)
    assert error(lone, "--checkpoint", EVALUATION / "initial.ckpt") == ""
    assert "changes the model" in error(run / "plan.pb")


def test_metrics_of_uneven_length_are_explained(run):
    with pytest.raises(UsageError, match="Return a dict of numbers"):
        fedbeam.evaluate(run, function=lambda _: {"by_class": [[1], [1, 2]]})


def test_a_driver_refuses_at_once_to_evaluate_analytics(tmp_path):
    with pytest.raises(UsageError, match="no model to evaluate"):
        fedbeam.watch(analytics.start(tmp_path), 1, rounds=0, evaluate=lambda _: {})


@pytest.mark.slow
def test_workers_in_other_processes_get_the_same_loss(run, data):
    workers = ["--direct_num_workers=2", "--direct_running_mode=multi_processing"]

    done = fedbeam_command("evaluate", run, "--plan", PLAN, "--data", data, "--json", *workers)

    assert done.status == 0, done.err
    (result,) = json.loads(done.out)["evaluations"]
    assert result["metrics"][LOSS] == pytest.approx(loss_by_hand(run, 3), rel=1e-5)
