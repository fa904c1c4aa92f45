"""`join` and `fedbeam client --train`, through a server and through a folder."""

import concurrent.futures
import contextlib
import http.server
import json
import queue
import random
import shutil
import socket
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
import safetensors.numpy

import fedbeam
from fedbeam.errors import BudgetError, DataError, ServerError, StorageError, UsageError
from fedbeam.storage.local import LocalFolder
from tests.serving.servers import PATIENCE, eventually, serving, stored
from tests.support.model_runs import ModelRun, floats, saved
from tests.support.plans import sum_run


@pytest.fixture
def run(tmp_path):
    return ModelRun(tmp_path / "run", {"w": floats(0, 0)}, client_config={"step": 2})


@pytest.fixture(params=["server", "folder"])
def driven(request):
    """Runs a run's rounds, and yields the `url` at which to join it."""

    @contextlib.contextmanager
    def watching(run, goal):
        rounds, stop = queue.Queue(), threading.Event()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            watch = pool.submit(fedbeam.watch, run, goal, on_round=rounds.put, stop=stop)
            try:
                yield types.SimpleNamespace(
                    url=str(run), next_round=lambda: rounds.get(timeout=PATIENCE)
                )
            finally:
                stop.set()
            watch.result()

    return serving if request.param == "server" else watching


def step(weights, config):
    weights["w"] += config["step"]
    return weights, 10, {"loss": 0.5}


def in_background(*arguments, **options):
    """Returns the future of a client, which cannot hold up a test that has failed."""
    future = concurrent.futures.Future()

    def join():
        try:
            future.set_result(fedbeam.join(*arguments, **options))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=join, daemon=True).start()
    return future


def test_clients_wait_for_each_round_and_show_their_progress(run, driven, capsys):
    with driven(run.folder, 2) as driver:
        clients = [in_background(driver.url, step, name=name, rounds=3) for name in "ab"]
        results = [driver.next_round() for _ in range(3)]
        assert [client.result(PATIENCE) for client in clients] == [3, 3]

    assert [result.metrics for result in results] == [{"loss": 0.5, "num_examples": 20}] * 3
    assert run.weights["w"].tolist() == [6, 6]
    assert "Round 3: sent" in capsys.readouterr().err


def test_a_list_comes_as_a_list_and_is_cast_to_the_models_dtypes(tmp_path, driven):
    run = ModelRun(tmp_path, [np.zeros(2, np.float16), *(floats(n) for n in range(11))])

    def train(weights, config):
        assert (config["round"], config["client"]) == (1, "a")
        return [each.astype(np.float64) + 1 for each in weights], 1, {}

    with driven(run.folder, 1) as driver:
        fedbeam.join(driver.url, train, name="a", rounds=1)
        driver.next_round()

    (upload,) = stored(run)
    assert {str(t.dtype) for t in safetensors.numpy.load(upload).values()} == {"float16", "float32"}
    assert [each[0] for each in run.weights] == [1, *range(1, 12)]


def test_a_restarted_client_does_not_train_again_in_the_same_round(run, driven):
    trained, lines = [], []

    def train(weights, config):
        trained.append(config["round"])
        return step(weights, config)

    with driven(run.folder, 2) as driver:
        fedbeam.join(driver.url, train, name="a", rounds=1)
        again = in_background(driver.url, train, name="a", rounds=1, on_progress=lines.append)
        eventually(lambda: lines)
        fedbeam.join(driver.url, step, name="b", rounds=1)

        assert (again.result(PATIENCE), trained) == (1, [1, 2])


def test_a_client_that_was_too_slow_goes_on_to_the_next_round(run, driven):
    warnings = []
    with driven(run.folder, 1) as driver:

        def slow(weights, config):
            if config["round"] == 1:
                fedbeam.join(driver.url, step, name="quick", rounds=1)
                driver.next_round()
            return step(weights, config)

        assert fedbeam.join(driver.url, slow, "slow", 1, on_warning=warnings.append) == 1
        assert driver.next_round().round == 2

    assert warnings == ["Round 1 went on without this upload. Round 1 is closed."]
    assert run.folder.children("uploads/000001") == {"quick.safetensors"}


def test_no_upload_counts_that_was_trained_under_a_replaced_config(run, driven):
    def interrupted(weights, config):
        if config["step"] == 2:
            fedbeam.configure(run.folder, client_config={"step": 7})
        return step(weights, config)

    with driven(run.folder, 2) as driver:
        early = in_background(driver.url, step, name="early", rounds=2)
        eventually(lambda: stored(run))
        assert fedbeam.join(driver.url, interrupted, name="late", rounds=2) == 2
        assert early.result(PATIENCE) == 2
        assert [driver.next_round().accepted for _ in range(2)] == [2, 2]

    assert run.weights["w"].tolist() == [14, 14]


def test_a_refusal_says_why(run, driven):
    returned = {
        "w holds NaN": ({"w": floats(np.nan, 0)}, 1, {}),
        "num_examples is missing, 0": ({"w": floats(0, 0)}, 0, {}),
        "with the shape": ({"w": floats(0)}, 1, {}),
    }
    with driven(run.folder, 1) as driver:
        for words, result in returned.items():
            with pytest.raises(DataError, match=f"round 1 was refused: .*{words}"):
                fedbeam.join(driver.url, lambda *_, result=result: result, name="a", rounds=1)

    assert stored(run) == []


def test_a_client_learns_that_the_round_left_it_out(run, driven):
    warnings = []
    run.upload_all([{"w": floats(1e-4, 1e-4)}] * 4)
    with driven(run.folder, 5) as driver:
        fedbeam.join(driver.url, step, name="a", rounds=2, on_warning=warnings.append)

    (warning,) = warnings
    assert warning.startswith("Round 1 left this client's upload out: its delta is over 100 times")


def test_a_client_outlasts_a_restart_of_its_server(run):
    warnings = []
    with serving(run.folder, 2) as server:
        client = in_background(server.url, step, "a", 2, on_warning=warnings.append, patience=300)
        eventually(lambda: stored(run))
    eventually(lambda: warnings)
    with serving(run.folder, 1, port=server.port):
        assert client.result(PATIENCE) == 2


def test_waiting_for_a_server_draws_none_of_the_users_random_numbers():
    before = random.getstate()
    with socket.socket() as deaf, pytest.raises(ServerError):
        deaf.bind(("127.0.0.1", 0))
        fedbeam.join(f"http://localhost:{deaf.getsockname()[1]}", step, "a", patience=0.3)

    assert random.getstate() == before


def test_a_client_whose_server_has_ended_is_not_sent_to_check_the_url(run):
    progress = []
    with serving(run.folder, 2) as server:
        client = in_background(server.url, step, "a", patience=0, on_progress=progress.append)
        eventually(lambda: any("sent" in line for line in progress))

    with pytest.raises(ServerError, match="The run may be over"):
        client.result(PATIENCE)


def test_a_client_outlasts_a_failure_of_its_storage(run, monkeypatch):
    failures, create = [StorageError("Storage failed.")] * 2, LocalFolder.create

    def lands_but_fails(*arguments):
        created = create(*arguments)
        if failures:
            raise failures.pop()
        return created

    monkeypatch.setattr(LocalFolder, "create", lands_but_fails)
    warnings = []

    assert fedbeam.join(str(run), step, "a", 1, on_warning=warnings.append) == 1
    assert (warnings, len(stored(run))) == (["Storage failed. Trying again for 60 s."], 1)


def test_a_folder_with_only_the_clients_files_will_do(run, tmp_path):
    shutil.copytree(run.folder.locate("clients"), tmp_path / "share" / "clients")

    assert fedbeam.join(tmp_path / "share", step, name="a", rounds=1) == 1
    assert [path.name for path in tmp_path.glob("share/uploads/000001/*")] == ["a.safetensors"]


def test_a_server_with_only_the_two_calls_will_do():
    uploads = {}

    class Minimal(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path.startswith("/v1/model") else 404)
            self.send_header("Fedbeam-Round", "7")
            self.end_headers()
            self.wfile.write(saved({"w": floats(1)}))

        def do_PUT(self):
            uploads[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(201)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Minimal) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        fedbeam.join(f"http://localhost:{server.server_port}", lambda w, _: (w, 1), "a", 1)
        server.shutdown()

    assert safetensors.numpy.load(uploads["/v1/rounds/7/uploads/a"]) == {"w": 1}


def test_the_command_imports_neither_beam_nor_tensorflow(tmp_path):
    run = ModelRun(tmp_path / "run", {"w": np.zeros(300_000, np.float32)})
    (tmp_path / "key").write_text("secret-1 a\n")
    (tmp_path / "my.py").write_text(
        "import atexit, sys\n"
        "heavy = lambda: [name for name in ('apache_beam', 'tensorflow') if name in sys.modules]\n"
        "atexit.register(lambda: print(heavy(), file=sys.stderr))\n"
        "def train(weights, config): return {'w': weights['w'] + 1}, 5, {}\n"
    )
    with serving(run.folder, 1, api_key_file=tmp_path / "key") as server:
        for where in (server.url, str(run)):
            command = [sys.executable, "-m", "fedbeam", "client", "--server", where, "--rounds=1"]
            command += [
                "--train=my.py:train",
                "--name=a",
                "--api-key-file=key",
                "--log-format=json",
            ]
            done = subprocess.run(
                command, cwd=tmp_path, capture_output=True, text=True, timeout=120
            )
            assert (done.returncode, done.stderr) == (0, "[]\n")
            assert "sent" in json.loads(done.stdout.splitlines()[-1])["message"]
            server.next_round()

    assert set(run.weights["w"]) == {2}


def test_a_mistake_is_explained(run, tmp_path):
    plan = sum_run(tmp_path / "plan").folder
    with serving(run.folder, 1, api_key="secret-1") as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        mistakes = [
            (ServerError, "--api-key-file", server.url, "a"),
            (ServerError, "Cannot connect", f"http://localhost:{deaf.getsockname()[1]}", "a"),
            (UsageError, "with its http://", server.url.removeprefix("http://"), "a"),
            (UsageError, "runs a plan", plan, "a"),
            (UsageError, "cannot be a client's name", server.url, "a/b"),
        ]
        for kind, words, where, name in mistakes:
            with pytest.raises(kind, match=words):
                fedbeam.join(where, step, name=name, rounds=1, patience=0)


def test_plain_http_to_another_machine_must_be_asked_for():
    # With no round to take part in, neither call makes a request.
    with pytest.raises(UsageError, match="--insecure"):
        fedbeam.join("http://fl.invalid", step, name="a", rounds=0)
    assert fedbeam.join("http://fl.invalid", step, name="a", rounds=0, insecure=True) == 0


def test_the_command_names_the_line_at_which_training_failed(cli, run, tmp_path):
    (tmp_path / "broken.py").write_text("def train(weights, config):\n    return 1 / 0\n")
    command = ["client", "--server", run, "--train", f"{tmp_path}/broken.py:train"]

    nameless, failed = cli(*command), cli(*command, "--name", "a")

    assert (nameless.status, failed.status) == (2, 1)
    assert "--name" in nameless.err
    assert "broken.py, line 2: ZeroDivisionError" in failed.err


def test_a_client_ends_once_it_has_used_up_its_rounds(tmp_path, driven):
    run = ModelRun(tmp_path, {"w": floats(0, 0)}, clip=1, noise_multiplier=1, max_participations=1)
    with (
        driven(run.folder, 1) as driver,
        pytest.raises(DataError, match=r"round 2 was refused: .*--max-participations"),
    ):
        fedbeam.join(driver.url, lambda weights, _: (weights, 1, {}), name="a", rounds=2)

    assert not run.folder.list("uploads/000002")


@pytest.mark.parametrize("spent_by", ["rounds", "a change"])
def test_a_folders_client_ends_once_the_privacy_budget_is_spent(tmp_path, spent_by):
    budget = {"clip": 1, "noise_multiplier": 1, "max_epsilon": 6 if spent_by == "rounds" else 60}
    run = ModelRun(tmp_path, {"w": floats(0, 0)}, client_config={"step": 1}, **budget)
    client = in_background(str(run), step, "a")
    eventually(lambda: stored(run))
    run.round()
    if spent_by == "a change":
        eventually(lambda: len(stored(run)) == 2)
        fedbeam.configure(run.folder, max_epsilon=6)

    with pytest.raises(BudgetError, match="round 2 would pass the budget"):
        client.result(PATIENCE)
    assert len(stored(run)) == 1 + (spent_by == "a change")
