"""A model run's two HTTP calls, made as a client with no fedbeam would."""

import concurrent.futures
import contextlib
import gzip
import json
import os
import pickle
import subprocess
import sys
import urllib.parse

import numpy as np
import pytest
import safetensors.numpy

import fedbeam
from fedbeam.errors import UsageError
from fedbeam.serving.protocols import model as model_protocol
from tests.serving.servers import put, serving, stored, weights_of
from tests.serving.wire import Device, connect, request
from tests.support.model_runs import ModelRun, floats, saved
from tests.support.pages import ROOT
from tests.support.plans import sum_run


@pytest.fixture
def run(tmp_path):
    return ModelRun(tmp_path / "run", {"w": floats(0, 0)}, client_config={"epochs": 2})


def test_a_round_is_one_get_and_one_put_for_each_client(run):
    with serving(run.folder, goal=2) as server:
        first = request("GET", f"{server.url}/v1/model")
        assert put(server, "a", weights_of(0, examples=1)).status == 201
        assert put(server, "b", gzip.compress(weights_of(4, examples=3))).status == 201
        second = request("GET", f"{server.url}/v1/model?after=1")
        config = json.loads(request("GET", f"{server.url}/v1/config").body)

    assert [each.headers["Fedbeam-Round"] for each in (first, second)] == ["1", "2"]
    assert first.body == run.folder.read("clients/000001/model.safetensors")
    assert safetensors.numpy.load(second.body)["w"].tolist() == [3, 3]
    assert config["config"] == {"epochs": 2}


def test_a_wait_for_a_later_round_ends_with_204(run, monkeypatch):
    monkeypatch.setattr(model_protocol, "WAIT_SECONDS", 0.05)
    with serving(run.folder, goal=2) as server:
        assert request("GET", f"{server.url}/v1/model?after=1").status == 204
        assert request("GET", f"{server.url}/v1/model?after=one").status == 400


def test_the_same_bytes_get_201_again_and_other_bytes_409(run):
    with serving(run.folder, goal=2) as server:
        statuses = [put(server, "a", weights_of(value)).status for value in (1, 1, 2)]
    with serving(run.folder, goal=2) as server:
        statuses += [put(server, "a", weights_of(value)).status for value in (1, 2)]
        assert put(server, "b", weights_of(3)).status == 201
        assert server.next_round().accepted == 2
        statuses += [put(server, "a", weights_of(value)).status for value in (1, 2)]
        closed, early = put(server, "c", weights_of(1)), put(server, "c", weights_of(1), round=3)

    assert statuses == [201, 201, 409, 201, 409, 201, 409]
    assert (closed.status, closed.body) == (409, b"Round 1 is closed.")
    assert (early.status, early.body) == (409, b"Round 3 is not open yet.")
    assert run.weights["w"].tolist() == [2, 2]


def test_a_repeat_gets_201_though_its_round_ends_while_it_arrives(run):
    upload = weights_of(1)
    with serving(run.folder, goal=2) as server, contextlib.closing(connect(server.url)) as slow:
        assert put(server, "a", upload).status == 201
        slow.request("PUT", "/v1/rounds/1/uploads/a", upload[:-1], {"Content-Length": len(upload)})
        assert put(server, "b", upload).status == 201
        server.next_round()
        slow.send(upload[-1:])

        assert slow.getresponse().status == 201


def test_of_racing_uploads_each_client_has_one_and_the_round_its_goal(run):
    tries = [(f"c{n % 8}", n) for n in range(32)]
    with serving(run.folder, goal=5) as server, concurrent.futures.ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda t: put(server, t[0], weights_of(t[1])).status, tries))
        assert server.next_round().accepted == 5

    taken = [each for each, status in zip(tries, replies, strict=True) if status == 201]
    assert (len(dict(taken)), len(taken), set(replies)) == (5, 5, {201, 409})
    assert run.weights["w"][0] == pytest.approx(np.mean([value for _, value in taken]))


def test_uploads_that_hang_hold_up_no_other(tmp_path):
    run = ModelRun(tmp_path, {"w": np.zeros(100_000, np.float32)})
    upload = saved({"w": np.ones(100_000, np.float32)}, num_examples=1)
    with serving(run.folder, goal=1) as server, contextlib.ExitStack() as stack:
        for number in range(20):
            hanging = stack.enter_context(contextlib.closing(connect(server.url)))
            length = {"Content-Length": str(len(upload))}
            hanging.request("PUT", f"/v1/rounds/1/uploads/{number}", upload[:100], length)

        assert put(server, "a", upload).status == 201
        assert server.next_round().accepted == 1
        hanging.send(upload[100:])
        assert hanging.getresponse().status == 409


def test_a_bad_upload_gets_the_rounds_own_reason_and_leaves_no_trace(run):
    bad = {
        "w holds NaN": weights_of(np.nan),
        "num_examples": saved({"w": floats(1, 1)}),
        "prefix 'module.'": saved({"module.w": floats(1, 1)}, num_examples=1),
        "another round": saved({"w": floats(1, 1)}, num_examples=1, round=2),
        "truncated": weights_of(1)[:-1],
        "pickle": pickle.dumps({"w": [1, 1]}),
        "empty file": b"",
    }
    with serving(run.folder, goal=2) as server:
        for words, upload in bad.items():
            reply = put(server, "a", upload)
            assert (reply.status, words in reply.body.decode()) == (400, True), reply.body
        too_long = {"Content-Length": str(1 << 40)}
        assert put(server, "a", b"", headers=too_long).status == 413
        assert stored(run) == []

        assert put(server, "a", weights_of(1)).status == 201


def test_a_name_is_one_client_and_never_a_path(run):
    good = ["St. Mary's {2}", "a.tmp", "50% ? #", "Zo\u00eb"]
    with serving(run.folder, goal=4) as server:
        for name in ("../../run.json", "a/b", "a\\b", ".hidden", "a\n", "a\0", "x" * 201):
            assert put(server, name, weights_of(1)).status in (400, 404), name
        assert put(server, good[-1], weights_of(1)).status == 201
        assert put(server, "Zoe\u0308", weights_of(2)).status == 409
        assert [put(server, name, weights_of(1)).status for name in good] == [201] * 4
        assert server.next_round().accepted == 4

    assert run.folder.children("uploads/000001") == {f"{name}.safetensors" for name in good}


def test_an_upload_trained_on_another_runs_model_is_refused(run, tmp_path):
    with serving(ModelRun(tmp_path / "other", {"w": floats(0, 0)}).folder, goal=2) as server:
        sent_by = request("GET", f"{server.url}/v1/model").headers["Fedbeam-Round-Id"]
    with serving(run.folder, goal=2) as server:
        assert put(server, "a", weights_of(1), headers={"Fedbeam-Round-Id": sent_by}).status == 409


def test_only_its_sender_learns_why_an_upload_was_left_out(run):
    with serving(run.folder, goal=5) as server:
        for name, value in zip("abcde", (1, 1, 1, 1, 1e6), strict=True):
            put(server, name, weights_of(value))
        assert list(server.next_round().rejected) == ["e"]
        query = urllib.parse.urlencode({"sha256": "0" * 64})

        assert request("GET", f"{server.url}/v1/rounds/1/uploads/e?{query}").body == b"{}"


def test_the_example_client_needs_only_safetensors_and_requests(run):
    example = ROOT / "examples" / "plain_client.py"
    with serving(run.folder, goal=1, api_key="secret-1") as server:
        command = [sys.executable, example, server.url, "clinic a", "2"]
        subprocess.run(command, env={**os.environ, "API_KEY": "secret-1"}, check=True, timeout=120)
        assert [server.next_round().round for _ in range(2)] == [1, 2]

    assert run.weights["w"].tolist() == [0.75, 0.75]
    assert "import fedbeam" not in example.read_text()


def test_a_plans_device_is_told_what_a_model_run_takes(run):
    with serving(run.folder, goal=1) as server:
        assert b"--train" in Device(server.url).check_in().body


def test_only_a_plan_needs_a_population(tmp_path):
    with pytest.raises(UsageError, match="Give --population"):
        fedbeam.serve(sum_run(tmp_path).folder, goal=1, port=0)
