import csv
import json
import subprocess
import sys

import pytest

import fedbeam
from fedbeam.reporting.status import round_uploads
from fedbeam.runs.evaluations import Evaluation, write_evaluation
from fedbeam.runs.run import Run
from fedbeam.steps.init import import_savepoint
from tests.reporting.histories import HOSTILE, LOSS, committed_metrics, extend
from tests.support import analytics
from tests.support.corpus import Case
from tests.support.faults import FaultyFileSystem


def words(text):
    return [line.split() for line in text.splitlines()]


def test_the_overview_has_the_plan_the_rounds_the_reasons_and_the_open_round(trained, cli):
    out = cli("status", trained).out

    assert "v2, fast path" in out.splitlines()[0]
    last = next(line for line in words(out) if line[:4] == ["3", "3", "4", "1"])
    assert f"{committed_metrics(trained, 3)[LOSS]:.6g}" in last
    assert ["3", "3", "empty", "file"] in [line[:2] + line[3:] for line in words(out)]
    assert "Round 3: 4 of 7 uploads were rejected" in out
    assert "Round 4 is open, with 2 uploads" in out


def test_json_has_the_last_twenty_rounds_unless_asked_for_all(run, cli):
    extend(run, 25)

    recent, whole = (json.loads(cli("status", run, "--json", *a).out) for a in ([], ["--all"]))

    assert (recent["round"], [each["round"] for each in recent["rounds"]]) == (25, [*range(6, 26)])
    third = whole["rounds"][2]
    assert (third["accepted"], third["late"]) == (3, 1)
    assert third["rejected"].keys() == {*HOSTILE, "cut"}
    assert third["metrics"] == committed_metrics(run, 3)


def test_a_round_lists_what_became_of_each_upload(trained):
    verdicts = {(each.client, each.verdict) for each in round_uploads(trained, 3).uploads}

    assert verdicts == {
        *((f"client-{n}", "accepted") for n in range(3)),
        *((name, "rejected") for name in [*HOSTILE, "cut"]),
        ("client-3", "excluded"),
        ("client-0", "duplicate"),
        ("straggler", "late"),
    }
    assert {each.verdict for each in round_uploads(trained, 4).uploads} == {"waiting"}


@pytest.mark.parametrize(
    "flags", ["", "--json", "--round 3", "--round 3 --csv", "--round 3 --json"]
)
def test_control_characters_do_not_reach_the_terminal(trained, cli, flags):
    out = cli("status", trained, *flags.split()).out

    assert "bell" in out
    assert out.replace("\n", "").isprintable()


def test_csv_keeps_numbers_exact_and_formulas_text(run, cli):
    extend(run, 30, lambda round: {"=cmd()": "@sum(1)", "a;=b": -1.5, "vector": [1, "NaN"]})

    rows = list(csv.DictReader(cli("status", run, "--csv").out.splitlines()))
    uploads = list(csv.DictReader(cli("status", run, "--csv", "--round", 3).out.splitlines()))

    assert len(rows) == 30
    assert float(rows[0][LOSS]) == committed_metrics(run, 1)[LOSS]
    assert (rows[-1]["'=cmd()"], rows[-1]["a;=b"], rows[-1][LOSS]) == ("'@sum(1)", "-1.5", "")
    assert json.loads(rows[-1]["vector"]) == [1, "NaN"]
    assert "'=cmd()" in [row["client"] for row in uploads]


def test_csv_has_the_evaluations_of_the_initial_model(run, cli):
    write_evaluation(Run.open(run), Evaluation(0, "held-out", 3, 0, {"auc": 0.5}, "", ""))

    first, *others = csv.DictReader(cli("status", run, "--csv").out.splitlines())

    assert {key: cell for key, cell in first.items() if cell} == {
        "round": "0",
        "held-out:auc": "0.5",
    }
    assert [row["round"] for row in others] == ["1", "2", "3"]


@pytest.mark.parametrize("value", ["NaN", [1, "NaN"], [[1.5, "NaN"]] * 20])
def test_a_metric_that_is_not_finite_is_named_where_that_starts(run, value):
    extend(run, 7, lambda round: {"losses": value if round >= 5 else 1})

    concern = fedbeam.status(run).concerns[-1]

    assert concern.round == 5
    assert concern.text.startswith("The metric losses")
    assert concern.text.endswith("NaN.")


def test_expired_rounds_keep_their_counts(run, cli):
    fedbeam.expire(run, keep_uploads=0, yes=True)

    last = json.loads(cli("status", run, "--json").out)["rounds"][-1]

    assert (last["accepted"], last["rejected"], last["late"]) == (3, None, 1)
    assert ["3", "3", "4", "1"] in [line[:4] for line in words(cli("status", run).out)]
    assert "expired" in cli("status", run, "--round", 3).out
    assert "expired" in cli("status", run, "--round", 3, "--outliers").err


def test_a_fork_with_no_rounds_names_its_parent(trained, tmp_path, cli):
    fedbeam.fork(trained, tmp_path / "fork", 3)

    out = cli("status", tmp_path / "fork").out

    assert f"Forked from {trained} after round 2" in out
    assert "Round 3 is open, with 0 uploads" in out
    assert len(cli("status", tmp_path / "fork", "--csv").out.splitlines()) == 1


def test_requests_grow_only_with_the_logarithm_of_the_rounds(tmp_path, bucket):
    run, requests = Case("count_sum-v2").train(tmp_path / "run", rounds=1), []
    for last in (30, 480):
        url = bucket(extend(run, last, clients=["a", "b"]))
        before = FaultyFileSystem.fault.calls
        assert fedbeam.status(url).round == last
        requests.append(FaultyFileSystem.fault.calls - before)

    assert requests[1] <= requests[0] + 8 < 150


def test_large_rounds_are_searched_for_late_uploads_newest_first(trained, monkeypatch, cli):
    monkeypatch.setattr("fedbeam.reporting.status._MOST_UPLOADS_LISTED", 2)

    assert fedbeam.status(trained).late == {1: None, 2: None, 3: 1}
    assert fedbeam.status(trained, all=True).late == {1: 0, 2: 0, 3: 1}
    assert "Not every round was searched" in cli("status", trained).out


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--round 9", 1, "rounds 1 to 4"),
        ("--round 4 --outliers", 1, "rounds 1 to 3"),
        ("--outliers", 2, "Add --round"),
        ("--json --csv", 2, "Choose one"),
    ],
)
def test_wrong_requests_are_explained(trained, cli, flags, status, message):
    done = cli("status", trained, *flags.split())

    assert (done.status, done.out) == (status, "")
    assert message in done.err


def test_looking_loads_neither_tensorflow_nor_beam(trained, tmp_path):
    analytics.run_query(tmp_path, [analytics.words(a=1)])
    upload, plan = trained / "uploads" / "000001" / "client-0.ckpt", trained / "plan.pb"
    script = f"""
import sys
from fedbeam.cli import run
assert run(["status", "{tmp_path}"]) == 0
assert not {{"ml_dtypes", "pyarrow.compute"}} & set(sys.modules)
for flags in ([], ["--round", "3"], ["--round", "2", "--outliers"]):
    assert run(["status", "{trained}", *flags]) == 0
assert run(["inspect", "{upload}", "--plan", "{plan}"]) == 0
assert not {{"tensorflow", "apache_beam", "matplotlib"}} & set(sys.modules)
"""

    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, "")


def test_uploads_from_before_an_imported_state_are_not_waiting(run):
    import_savepoint(Run.open(run), (run / "rounds/000002/savepoint.ckpt").read_bytes())
    (run / "uploads/000004/fresh.ckpt").write_bytes(b"12345")

    assert fedbeam.status(run).waiting == 1
    assert [(each.client, each.bytes) for each in round_uploads(run, 4).uploads] == [("fresh", 5)]


@pytest.mark.parametrize(("delta", "is_the_limit"), [(1e-6, True), (1e-3, False)])
def test_a_query_whose_deltas_end_its_budget_says_so(delta, is_the_limit, tmp_path, cli):
    budget = {"max_epsilon": 1.5, "delta": delta}
    analytics.run_query(tmp_path, [analytics.words(a=1)], analytics.private(), **budget)

    status, refused = cli("status", tmp_path), cli("round", tmp_path)

    assert "0 rounds left" in status.out and refused.status == 4
    assert ("--delta" in status.out, "--delta" in refused.err) == (is_the_limit, is_the_limit)


def test_a_query_is_not_described_as_a_model(tmp_path, cli):
    analytics.run_query(tmp_path, [analytics.words(a=1)])

    assert ["round", "accepted", "rejected", "late", "time"] in words(cli("status", tmp_path).out)
    assert "2 columns; an upload may take" in cli("check", tmp_path / "plan.pb").out
