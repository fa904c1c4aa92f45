"""A month in small: 200 rounds of `serve`, through all that an operator does to it."""

import collections
import contextlib
import json
import re
import secrets
import subprocess
import urllib.parse

import numpy as np
import psutil
import pytest

import fedbeam
from fedbeam.reporting.status import round_uploads
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import client_name
from tests.serving.servers import eventually
from tests.serving.wire import request
from tests.support import cloud
from tests.support.commands import FEDBEAM
from tests.support.pages import ROOT

ROUNDS, GOAL, CLIENTS = 200, 4, ["c0", "c1", "c2", "c3", "c4"]
# Each client moves a value of its own, so that the final model counts its uploads.
TRAIN = f"""
def train(weights, config):
    weights["w"][int(config["client"][1])] += {GOAL} * config.get("factor", 1)
    return weights, 1, {{"loss": 1 / config["round"]}}
"""


class Fleet:
    """The processes of a run in one folder. Each writes its log to a file there."""

    def __init__(self, folder, stack):
        self.folder, self.port, self._stack = folder, cloud.free_port(), stack
        self.keys = {name: secrets.token_hex(16) for name in [*CLIENTS, "prometheus"]}
        (folder / "my.py").write_text(TRAIN)
        for name, key in self.keys.items():
            (folder / f"{name}.key").write_text(key)
        self.allow(self.keys.items())

    def allow(self, keys):
        (self.folder / "keys").write_text("".join(f"{key} {name}\n" for name, key in keys))

    def status_for(self, key):
        headers = {"Authorization": f"Bearer {key}"}
        return request("GET", f"http://localhost:{self.port}/metrics", None, headers).status

    def serve(self):
        flags = [f"--goal={GOAL}", f"--port={self.port}", "--api-key-file=keys"]
        return self._start("serve", "serve", "run", *flags)

    def client(self, name):
        flags = [f"--server=http://localhost:{self.port}", "--train=my.py:train", "--patience=5m"]
        return self._start(name, "client", *flags, f"--name={name}", f"--api-key-file={name}.key")

    def prometheus(self):
        """Starts it, and returns a function that asks it a query."""
        job = {
            "job_name": "fedbeam",
            "scrape_interval": "1s",
            "authorization": {"credentials_file": "prometheus.key"},
            "static_configs": [{"targets": [f"localhost:{self.port}"]}],
        }
        config = {"rule_files": [str(ROOT / "deploy" / "alerts.yml")], "scrape_configs": [job]}
        (file := self.folder / "prometheus.yml").write_text(json.dumps(config))
        port = cloud.free_port()
        command = [cloud._program("prometheus"), f"--config.file={file}"]
        command += [
            f"--storage.tsdb.path={self.folder}/db",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        self._stack.enter_context(cloud._serving(command, port))

        def ask(query):
            url = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(query)}"
            found = json.loads(request("GET", url).body)["data"]["result"]
            return [float(each["value"][1]) for each in found]

        return ask

    def log(self, name):
        return [json.loads(line) for line in (self.folder / f"{name}.log").read_text().splitlines()]

    def _start(self, name, *arguments):
        with open(self.folder / f"{name}.log", "a") as log:
            command = [FEDBEAM, *arguments, "--log-format=json"]
            process = psutil.Popen(command, cwd=self.folder, stdout=log, stderr=subprocess.STDOUT)
        self._stack.enter_context(process)
        self._stack.callback(lambda: process.poll() is None and process.kill())
        return process


@pytest.mark.slow
def test_every_acknowledged_upload_counts_once_through_changes_and_a_kill(tmp_path):
    fedbeam.init_run(tmp_path / "run", model={"w": np.zeros(100_000, np.float32)}, min_clients=2)
    run, memory = Run.open(tmp_path / "run"), []

    def go_on(rounds):
        for round in range(start := run.last_round() + 1, start + rounds):
            eventually(lambda round=round: run.is_committed(round))
            memory.append(server.memory_info().rss)

    with contextlib.ExitStack() as stack:
        fleet = Fleet(tmp_path, stack)
        ask, server = fleet.prometheus(), fleet.serve()
        clients = [fleet.client(name) for name in CLIENTS]
        go_on(10)

        old, new = fleet.keys["c0"], secrets.token_hex(16)
        fleet.allow([*fleet.keys.items(), ("c0", new)])
        eventually(lambda: fleet.status_for(new) == 200)
        (tmp_path / "c0.key").write_text(new)
        go_on(10)
        fleet.allow((fleet.keys | {"c0": new}).items())
        eventually(lambda: fleet.status_for(old) == 401)

        eventually(lambda: run.uploads(run.last_round() + 1).list())
        server.kill()
        server.wait()
        server = fleet.serve()
        go_on(10)
        fedbeam.configure(run.folder, learning_rate=0.5)
        go_on(10)
        fedbeam.configure(run.folder, client_config={"factor": 2})
        go_on(10)
        memory.clear()
        go_on(max(ROUNDS - run.last_round(), 100))

        for client in clients:
            client.terminate()
        assert [client.wait(120) for client in clients] == [0] * len(CLIENTS)
        eventually(lambda: ask("fedbeam_open_round") == [run.last_round() + 1])
        assert ask("sum(fedbeam_errors_total) + sum(fedbeam_late_uploads_total)") == [0]
        assert ask("fedbeam_accepted_uploads_total / fedbeam_rounds_total") == [GOAL]
        server.terminate()
        assert server.wait(120) == 0

    acknowledged = collections.defaultdict(set)
    for name in CLIENTS:
        for entry in fleet.log(name):
            if sent := re.match(r"Round (\d+): sent", entry["message"]):
                acknowledged[int(sent[1])].add(name)
    expected = np.zeros(len(CLIENTS))
    for round in range(1, run.last_round() + 1):
        found = round_uploads(run.folder, round)
        counted = [each.client for each in found.uploads if each.verdict == "accepted"]
        assert len(counted) == len(found.uploads) == GOAL
        # The new client config took the waiting uploads of one round out, as it must.
        aside = run.folder.list(f"private/imports/{round:06d}/set-aside-2")
        assert {*counted, *map(client_name, aside)} >= acknowledged[round] >= {*counted}, round
        own = found.result.commit.config.settings.model
        expected += (
            own.learning_rate * own.client_config.get("factor", 1) * np.isin(CLIENTS, counted)
        )
    assert (run.last_round() >= ROUNDS, own.learning_rate, own.client_config) == (
        True,
        0.5,
        {"factor": 2},
    )
    assert fedbeam.load_weights(run.folder)["w"][: len(CLIENTS)].tolist() == expected.tolist()
    # To keep only one upload or model of each round would take 20 MB between these halves.
    first, second = map(np.median, np.array_split(memory, 2))
    assert second - first < 10e6
    assert not any(key in str(fleet.log("serve")) for key in (old, new))
    replayed = subprocess.run([FEDBEAM, "replay", run.folder.url], capture_output=True, text=True)
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr
