"""Every verb on an analytics run."""

import csv
import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import fedbeam
from fedbeam.clients.device import run_device
from fedbeam.compiler import compile_query
from fedbeam.errors import FedbeamError, NotReadyError, UsageError
from fedbeam.formats import fcv1
from fedbeam.protos import ClientOnlyPlan
from tests.serving.servers import serving
from tests.serving.wire import POPULATION, Device, request, text
from tests.support import cloud
from tests.support.analytics import (
    COUNTS,
    as_csv,
    private,
    rows,
    run_query,
    start,
    start_case,
    upload,
    words,
)
from tests.support.pages import ROOT

HOSTILE = ["=1+1", "'=1+1", " @x", "<script>alert(1)</script>", "\x1b[2J", 'a,"b";\nc', "👩‍🔬", ""]


def crowd(count=50):
    """Returns uploads that share two words. Each also has a word of its own."""
    return [words(common=3, rarer=1, **{f"secret{n}": 3}) for n in range(count)]


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    run = tmp_path_factory.mktemp("noisy") / "run"
    junk = {"junk.csv": b"word,count\nsecret-a,secret-b\n", "bare.csv": b"secret-c,1\n"}
    upload(start(run, private(3, epsilon=60, delta=1e-15, max_groups=3)), junk)
    upload(run, crowd())
    fedbeam.run_round(run)
    return run


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    run = tmp_path_factory.mktemp("hostile") / "run"
    keys = [*(key.encode() for key in HOSTILE), b"\xff"]
    run_query(run, [{"word": keys, "count": np.arange(len(keys)) - 1}])
    return run


def test_a_suppressed_key_appears_nowhere_but_in_the_uploads(noisy, tmp_path, cli):
    shown = [cli("status", noisy, *flags).out for flags in ([], ["--json"], ["--round", 1])]
    fedbeam.report(noisy, tmp_path / "report.html")
    files = [p for p in [*noisy.rglob("*"), tmp_path / "report.html"] if p.is_file()]

    assert [word for word, _ in rows(noisy)] == [b"common", b"rarer"]
    assert not any("secret" in each for each in shown)
    assert {p.parent.parent.name for p in files if b"secret" in p.read_bytes()} == {"uploads"}


def test_a_round_that_is_not_ready_quotes_no_upload(tmp_path):
    bad = [b"secret,1\n", fcv1.encode({"secret": [1]})[:-6], b"word,count\na,secret\n"]

    with pytest.raises(NotReadyError) as caught:
        run_query(tmp_path, bad)

    assert "secret" not in str(caught.value)


def test_status_and_report_show_the_largest_groups_with_their_noise(noisy, tmp_path, cli):
    (table,) = json.loads(cli("status", noisy, "--json").out)["results"]
    fedbeam.report(noisy, tmp_path / "report.html")
    lines, page = cli("status", noisy).out, (tmp_path / "report.html").read_text()

    assert table["rows"] == [[word.decode(), count] for word, count in rows(noisy)]
    assert table["noise"]["count"]["stddev"] == pytest.approx(0.3 * 2**0.5)
    for shown in (lines, page):
        assert shown.index("common") < shown.index("rarer")
        assert "standard deviation of 0.42426" in shown
    assert "#" * 30 in lines and 'width="100.00"' in page


def test_keys_stay_text_in_a_page_and_a_terminal(hostile, tmp_path, cli):
    fedbeam.report(hostile, tmp_path / "report.html")
    page, lines = (tmp_path / "report.html").read_text(), cli("status", hostile).out

    assert "<script" not in page and "&lt;script&gt;" in page
    assert "\x1b" not in lines and r"\x1b[2J" in lines


def test_csv_has_no_formula_and_parquet_has_the_exact_keys(hostile, tmp_path, cli):
    for name in ("out.csv", "out.parquet"):
        assert cli("export", hostile, "--out", tmp_path / name).status == 0
    with open(tmp_path / "out.csv", encoding="utf-8", newline="") as file:
        counts = {row["word"]: int(row["count"]) for row in csv.DictReader(file)}

    keys = [*(f"'{key}" for key in HOSTILE[:3]), *HOSTILE[3:], r"\xff"]
    assert counts == {key: n - 1 for n, key in enumerate(keys)}
    assert [tuple(r.values()) for r in pq.read_table(tmp_path / "out.parquet").to_pylist()] == rows(
        hostile
    )


def test_export_asks_which_of_several_tables(tmp_path, cli):
    fedbeam.run_round(run := start_case(tmp_path / "run", "group_ragged"))
    out = tmp_path / "out.csv"

    assert "--table: key_out, day_out, count_sum" in cli("export", run, "--out", out).err
    assert "is a table" in cli("export", run, "--out", tmp_path / "out.npz").err
    assert cli("export", run, "--out", out, "--table", "devices_out").status == 0
    assert out.read_text() == "devices_out\n3\n"
    assert cli("status", run).out.count("in round 1") >= 2


def test_a_noisy_round_replays_and_another_run_draws_other_noise(noisy, tmp_path, cli):
    query = private(max_groups=1, domain={"word": [f"w{n}" for n in range(50)]})
    for name in "ab":
        run_query(tmp_path / name, [words(w1=1, w2=1, w3=1)] * 3, query, shard_size=2)

    assert rows(tmp_path / "a") != rows(tmp_path / "b")
    for run in (noisy, tmp_path / "a"):
        assert "the same, bit for bit" in cli("replay", run).out


def test_each_release_goes_into_the_total_until_the_budget_stops_it(tmp_path, cli):
    run = start(tmp_path, private(delta=1e-8), max_epsilon=2.5)
    statuses = []
    for round in (1, 2, 3):
        upload(run, crowd(2), round)
        statuses.append(cli("round", run).status)

    assert statuses == [0, 0, 4]
    assert fedbeam.run_round(run, 2).commit.spent.total.epsilon == pytest.approx(2, abs=0.01)


def test_compile_tells_the_noise_and_threshold_that_a_round_then_has(tmp_path, cli):
    (query := tmp_path / "query.toml").write_text(
        'collection = "app:/words"\nkeys = { word = "string" }\n'
        'sums = { count = { type = "int64", max = 5 } }\n'
        "privacy = { epsilon = 1.0, delta = 1e-6, max_groups = 3 }\n"
    )
    told = cli("compile", query, "--out", tmp_path).out.splitlines()[-1]
    fedbeam.init_run(run := tmp_path / "run", plan=tmp_path / "plan.pb", min_clients=1)
    upload(run, [words(a=1)], 1)
    fedbeam.run_round(run)

    assert "Groups below" in told
    assert told in cli("status", run).out


def test_fork_watch_and_expire_work_as_for_any_run(tmp_path, cli):
    run, fork = start(tmp_path / "run", COUNTS | {"min_contributors": 2}), tmp_path / "fork"
    for round in (1, 2):
        upload(run, [words(a=1), words(a=2, b=round), words(a=40, b=1)], round)
        assert cli("watch", run, "--goal", 3, "--rounds", 1).status == 0

    assert cli("fork", run, fork, "--round", 2, "--exclude", "00002").status == 0
    assert (rows(run), rows(fork)) == ([(b"a", 43), (b"b", 3)], [(b"a", 3)])
    assert cli("expire", run, "--keep-uploads", 0, "--yes").status == 0
    assert not list(run.glob("uploads/*/*"))
    assert "fewer than 2 clients" in cli("status", run).out


def test_inspect_judges_tables_and_savepoints(noisy, cli):
    plan = noisy / "plan.pb"

    junk = cli("inspect", noisy / "uploads" / "000001" / "junk.csv", "--run", noisy)
    savepoint = cli("inspect", noisy / "rounds" / "000001" / "savepoint.ckpt", "--plan", plan)

    assert "count on line 2 is not a whole number" in junk.out + junk.err
    assert "would accept this savepoint" in savepoint.out


def test_serve_hands_out_the_plan_and_takes_reports(tmp_path):
    run = start(tmp_path / "run")

    with serving(run, goal=2) as server:
        bad = Device(server.url).ready()
        refused = [bad.upload(fcv1.encode({"word": ["a"]})).status, bad.submit().status]
        for report in (fcv1.encode(words(a=1)), as_csv(words(a=2))):
            device = Device(server.url).ready(report)
            plan = ClientOnlyPlan.FromString(request("GET", text(device.task, 4, 1)).body)
            assert device.submit().status == 200
        assert server.next_round().accepted == 2

    assert 400 in refused
    assert plan.phase == compile_query(COUNTS).plan.phase[0].client_phase
    assert rows(run) == [(b"a", 3)]


def test_verbs_that_train_or_evaluate_say_in_one_line_why_they_cannot(noisy, cli):
    uploads = noisy / "uploads" / "000001"

    evaluate = cli("evaluate", noisy, "--plan", noisy / "plan.pb", "--data", uploads).err
    simulate = cli("simulate", noisy, "--data", uploads, "--rounds", 1, "--clients", 2).err

    assert "no model to evaluate" in evaluate and "no client that runs a query" in simulate
    assert evaluate.count("\n") == simulate.count("\n") == 1
    with pytest.raises(UsageError, match="no client that runs a query"):
        fedbeam.join(noisy, print, "a")


def test_a_device_says_that_it_runs_no_query(tmp_path):
    (tmp_path / "rows.csv").write_bytes(as_csv(words(a=1)))
    (tmp_path / "none.tfrecord").write_bytes(b"")

    with serving(start(tmp_path / "run"), goal=2) as server:
        for file in ("rows.csv", "none.tfrecord"):
            with pytest.raises(FedbeamError, match=r"runs (a|no) query"):
                run_device(server.url, POPULATION, tmp_path / file, 1)
        with pytest.raises(FedbeamError, match="plan"):
            fedbeam.join(server.url, print, "a", patience=1)


def test_the_folder_of_a_compiled_query_is_named_as_no_plan(tmp_path, cli):
    compile_query(COUNTS, tmp_path)

    assert "is a folder. Give the plan.pb in it" in cli("check", tmp_path).err


def test_a_result_graph_reads_the_table_and_the_parameters_outlive_it(tmp_path, cli):
    from tests.support.plans import v2_plan

    plan, initial = compile_query(COUNTS | {"min_contributors": 2})
    graphed = v2_plan(
        "federated_sum", {"count": np.zeros(1, "i8"), "word": np.array([b""], object)}
    )
    phase = graphed.phase[0].server_phase_v2
    phase.ClearField("aggregations")
    phase.aggregations.extend(plan.phase[0].server_phase_v2.aggregations)
    fedbeam.init_run(tmp_path, plan=graphed, checkpoint=initial, min_clients=1)

    for round in (1, 2):
        upload(tmp_path, [words(b=round, a=1, lone=9), words(a=5, b=1)], round)
        assert fedbeam.run_round(tmp_path).metrics["server/count"] == [6, round + 1]

    assert fedbeam.load_result(tmp_path)["metrics/count"].tolist() == [6, 3]
    (table,) = json.loads(cli("status", tmp_path, "--json").out)["results"]
    assert (table["sums"], table["rows"]) == (["metrics/count"], [["a", 6], ["b", 3]])
    fedbeam.report(tmp_path, tmp_path / "report.html")
    for shown in (cli("status", tmp_path).out, (tmp_path / "report.html").read_text()):
        assert "2 groups in round 2" in shown and "result graph made these figures" in shown


def test_the_example_finds_the_commonest_words_with_no_tensorflow(tmp_path):
    program = f"""
import runpy, sys
from fedbeam.cli import run
sys.modules["tensorflow"] = sys.modules["tensorflow_federated"] = None
sys.modules["ml_dtypes"] = None  # It is slow to import.
assert not run(["compile", "{ROOT}/examples/words.toml", "--out", "plan"])
sys.argv = ["words.py", "plan", "run", "--devices", "300"]
runpy.run_path("{ROOT}/examples/words.py", run_name="__main__")
for words in ["check plan/plan.pb", "status run", "replay run", "export run --out out.csv",
              "fork run other --round 1", "inspect run/rounds/000001/savepoint.ckpt"]:
    assert not run(words.split()), words
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)

    assert done.returncode == 0, done.stderr.decode()
    assert b"The commonest:\nthe (" in done.stdout
    assert "secret" not in (tmp_path / "out.csv").read_text()


@pytest.mark.slow
def test_dask_gives_the_same_bytes_across_partitions(tmp_path, cli):
    random = np.random.default_rng(0)
    query = private(minimum=1, epsilon=1e7, delta=0.1, max_groups=15_000)
    query["sums"] = {"count": {"type": "float64", "l2": 50}}
    keys = ([b"%0100d" % n for n in random.integers(0, 50_000, 16_000)] for _ in range(42))
    upload(start(tmp_path, query), [{"word": k, "count": random.random(len(k))} for k in keys])

    with cloud.dask_cluster() as cluster:
        flags = ["--runner=DaskRunner", f"--dask_client_address={cluster.scheduler_address}"]
        assert cli("round", tmp_path, *flags).status == 0

    assert len(rows(tmp_path)) > 40_000
    assert "the same, bit for bit" in cli("replay", tmp_path).out
