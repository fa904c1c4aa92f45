"""What `serve` and `watch` tell an operator: health, metrics, logs, stalls and rival drivers."""

import concurrent.futures
import datetime
import json
import queue
import re
import subprocess
import threading
import time

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import fedbeam
from fedbeam.errors import StorageError
from fedbeam.pipelines import watch as watch_module
from fedbeam.pipelines.monitor import RoundMonitor
from fedbeam.pipelines.round import run_attempt
from fedbeam.pipelines.runners.launcher import Launcher
from fedbeam.reporting.health import Health
from fedbeam.runs.run import Run
from tests.serving.servers import PATIENCE, eventually, put, serving, weights_of
from tests.serving.wire import request
from tests.support import cloud
from tests.support.model_runs import ModelRun, floats, saved
from tests.support.pages import ROOT

ALERTS = ROOT / "deploy" / "alerts.yml"


@pytest.fixture
def run(tmp_path):
    return ModelRun(tmp_path / "run", {"w": floats(0, 0)})


def scrape(url):
    """Returns each sample's value by its name, less the prefix, and any kind."""
    families = text_string_to_metric_families(request("GET", f"{url}/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples]
    assert all(sample.name.startswith("fedbeam_") for sample in samples)
    return {f"{s.name[8:]} {s.labels.get('kind', '')}".strip(): s.value for s in samples}


def test_metrics_count_rejections_by_kind_and_name_no_client(run):
    refused = {
        "non_finite": weights_of(np.inf),
        "malformed": b"junk",
        "metadata": weights_of(1, examples=0),
        "wrong_tensors": saved({"alice": floats(1)}, num_examples=1),
    }
    with serving(run.folder, goal=5) as server:
        for upload in refused.values():
            put(server, "alice", upload)
        for number, value in enumerate((1, 1, 1, 1, 1e6)):
            put(server, f"alice{number}", weights_of(value))
        server.next_round()
        request("GET", f"{server.url}/v1/model?after=1")
        put(server, "alice", weights_of(1), round=2)
        eventually(lambda: scrape(server.url)["open_round_uploads"] == 1)
        found, text = scrape(server.url), request("GET", f"{server.url}/metrics").body

    rejected = {n.split()[1]: v for n, v in found.items() if "rejected_uploads_total" in n and v}
    assert rejected == dict.fromkeys([*refused, "outlier"], 1)
    names = ("open_round", "rounds_total", "accepted_uploads_total", "round_seconds_count")
    assert [found[name] for name in names] == [2, 1, 4, 1]
    assert found["open_round_age_seconds"] > 0
    assert b"alice" not in text


def test_watch_is_unwell_while_its_storage_fails_and_counts_stragglers(run, monkeypatch):
    def fail(*_, **__):
        raise StorageError("Storage failed.")

    def status():
        return request("GET", f"{url}/healthz").status

    urls, stop = queue.Queue(), threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(fedbeam.watch, run.folder, 1, metrics_port=0, on_ready=urls.put, stop=stop)
        try:
            url = urls.get(timeout=PATIENCE)
            assert status() == 200
            with monkeypatch.context() as patch:
                patch.setattr(watch_module, "list_waiting", fail)
                eventually(lambda: status() == 503)
            eventually(lambda: status() == 200)

            run.upload("a", weights_of(1))
            eventually(lambda: scrape(url)["rounds_total"] == 1)
            run.upload("straggler", weights_of(1))
            run.open_round += 1
            run.upload("a", weights_of(1))
            eventually(lambda: scrape(url)["late_uploads_total"] == 1)
            assert scrape(url)["errors_total storage"] >= 1
        finally:
            stop.set()


def test_a_round_stuck_past_its_deadline_shows_in_the_log_the_metrics_and_status(run):
    with serving(run.folder, goal=5, deadline=0.1) as server:
        eventually(lambda: fedbeam.status(run.folder).concerns)
        (concern,) = fedbeam.status(run.folder).concerns
        assert scrape(server.url)["open_round_stalled"] == 1
        put(server, "a", weights_of(1))
        server.next_round()

    assert re.match(r"Round 1 has stalled\. After \d+ s it has 0 uploads", server.warnings[0])
    assert (concern.round, "stalled" in concern.text) == (1, True)
    assert 1 not in [each.round for each in fedbeam.status(run.folder).concerns]


@pytest.mark.parametrize(("deadline", "first"), [(120, 120), (None, 600)])
def test_a_days_stall_does_not_flood_the_log(run, deadline, first):
    monitor, ages = RoundMonitor(Run.open(run.folder), 1, 5, deadline, None), []
    for age in range(86400):
        monitor.waiting(age, 0, lambda _, age=age: ages.append(age))

    assert ages[:2] == [first, 2 * first]
    assert 24 <= len(ages) <= 30


def test_status_dates_each_round_and_sees_a_stall_with_no_driver(run, cli, monkeypatch):
    for _ in range(3):
        run.upload("a", weights_of(0))
        run.round()
    now = json.loads(cli("status", run, "--json").out)
    next_week = time.time() + 7 * 86400
    monkeypatch.setattr(time, "time", lambda: next_week)
    (concern,) = json.loads(cli("status", run, "--json").out)["concerns"]

    times = [datetime.datetime.fromisoformat(each["committed_at"]) for each in now["rounds"]]
    assert times == sorted(times)
    assert (now["opened_at"], now["concerns"]) == (now["rounds"][-1]["committed_at"], [])
    assert (concern["round"], "7 days old" in concern["text"]) == (4, True)


def test_serve_tells_of_uploads_that_a_rival_made_late_and_the_count_outlives_them(run):
    with serving(run.folder, goal=5) as server:
        put(server, "a", weights_of(1))
        rival = fedbeam.begin_round(run.folder)
        assert [put(server, name, weights_of(1)).status for name in "bc"] == [201, 201]
        run_attempt(rival, Launcher(None), None)
        server.next_round()
        found = scrape(server.url)
    for _ in range(2):
        fedbeam.expire(run.folder, keep_uploads=0, yes=True)

    (warning,) = server.warnings
    assert "Another driver ran round 1, so 2 of the 3 uploads" in warning
    assert (found["late_uploads_total"], found["rival_rounds_total"]) == (2, 1)
    assert (run.folder.list("uploads"), fedbeam.status(run.folder).late) == ({}, {1: 2})


def test_each_line_of_a_log_has_a_time_and_a_level(run, cli):
    run.upload("a", weights_of(1))
    text = cli("watch", run, "--goal", 1, "--rounds", 1).out
    run.open_round += 1
    run.upload("a", weights_of(1), loss=1)
    as_json = cli("serve", run, "--goal=1", "--rounds=1", "--port=0", "--log-format=json").out
    failure = cli("watch", run.folder / "absent", "--goal=1", "--log-format=json")

    assert re.fullmatch(r"(\d{4}-\d\d-\d\dT[\d:.]+Z INFO .*\n)+", text)
    ready, round = map(json.loads, as_json.splitlines())
    assert (ready["level"], ready["url"][:17]) == ("info", "http://localhost:")
    assert (round["round"], round["accepted"], round["rejected"]) == (2, 1, 0)
    assert datetime.datetime.fromisoformat(round["time"]).tzinfo == datetime.UTC
    assert (failure.status, json.loads(failure.err)["level"]) == (1, "error")


def test_the_alerts_and_the_manual_name_only_metrics_that_exist():
    health = Health()
    health.opened(1, time.time())
    health.set(open_round_goal=1, privacy_epsilon=1, privacy_max_epsilon=2)
    shown = health.scrape().body.decode()

    for page in (ALERTS, ROOT / "docs" / "operating.md"):
        named = set(re.findall(r"fedbeam_\w+", page.read_text()))
        assert named
        assert [name for name in named if f"TYPE {name} " not in shown] == []


def test_promtool_accepts_the_rules_and_each_fires_only_when_it_should():
    promtool = cloud._program("promtool")

    subprocess.run([promtool, "check", "rules", "--lint-fatal", ALERTS], check=True)
    subprocess.run([promtool, "test", "rules", ROOT / "tests/serving/alerts_test.yml"], check=True)
    subprocess.run([promtool, "check", "metrics"], input=Health().scrape().body, check=True)


def test_epsilon_is_shown_as_status_gives_it_and_only_with_noise(run, tmp_path, cli):
    noisy = ModelRun(
        tmp_path / "noisy", {"w": floats(0, 0)}, clip=1, noise_multiplier=2, max_epsilon=50
    )
    for each in (run, noisy):
        with serving(each.folder, goal=1) as server:
            put(server, "a", weights_of(1))
            server.next_round()
            found = scrape(server.url)
        privacy = json.loads(cli("status", each, "--json").out)["privacy"] or {}

        assert found.get("privacy_epsilon") == privacy.get("epsilon")
    assert (found["privacy_epsilon"] > 0, found["privacy_max_epsilon"]) == (True, 50)


def test_metrics_follow_a_change_before_the_next_round(tmp_path):
    run = ModelRun(tmp_path, {"w": floats(0, 0)}, clip=1, noise_multiplier=2, max_epsilon=50)
    with serving(run.folder, goal=2) as server:
        before = scrape(server.url)
        fedbeam.configure(run.folder, max_epsilon=80, min_clients=3)
        eventually(lambda: scrape(server.url)["privacy_max_epsilon"] == 80)
        after = scrape(server.url)

    assert (before["open_round_goal"], after["open_round_goal"]) == (2, 3)
