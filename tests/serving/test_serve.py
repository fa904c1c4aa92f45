"""How `serve` closes rounds, guards its port and survives a kill."""

import socket
import ssl

import numpy as np
import pytest

import fedbeam
from fedbeam import checkpoints
from fedbeam.clients.keys import ClientKey
from fedbeam.runs.run import Run
from fedbeam.steps.init import import_savepoint
from tests.serving.servers import certificates, eventually, serve_command, serving
from tests.serving.wire import Device, request, text
from tests.support.plans import sum_run


@pytest.fixture
def run(tmp_path):
    return sum_run(tmp_path / "run")


@pytest.mark.slow
def test_a_submitted_upload_survives_a_kill(run, tmp_path):
    with serve_command(run, "--goal", "2") as (_, url):
        Device(url).ready(run.encode(100))
        before = Device(url).ready(run.encode(3))
        assert before.submit().status == 200

    flags = ["--goal", "2", "--rounds", "1", "--tensorboard", tmp_path / "curves"]
    with serve_command(run, *flags) as (process, url):
        before.url = url  # Its reply was lost, so it asks again.
        assert before.submit().status == 200
        assert (after := Device(url).ready(run.encode(4))).submit().status == 200
        out, err = process.communicate(timeout=120)

    assert (process.returncode, err) == (0, "")
    assert "Round 1 committed: 2 accepted" in out
    assert before.aggregation == after.aggregation
    assert fedbeam.run_round(run.folder, 1).metrics == {"server/sum": 7}
    assert list((tmp_path / "curves").rglob("*tfevents*"))


def test_a_deadline_closes_a_round_below_its_goal(run):
    with serving(run.folder, goal=5, deadline=0.1) as server:
        Device(server.url).ready(run.encode(3)).submit()

        assert server.next_round().accepted == 1


def test_a_round_that_falls_short_takes_more_uploads(tmp_path):
    run = sum_run(tmp_path, min_clients=2).upload({"bad": b"junk", "good": 1})

    with serving(run.folder, goal=2) as server:
        eventually(Device(server.url).ask)
        Device(server.url).ready(run.encode(2)).submit()

        assert server.next_round().metrics == {"server/sum": 3}


def test_a_round_that_another_driver_ran_takes_no_more(run):
    with serving(run.folder, goal=5) as server:
        late = Device(server.url).ready(run.encode(100))
        run.upload({"other": 1}).round()

        assert late.submit().status == 404
        assert server.next_round().already_done


def test_uploads_from_before_an_import_do_not_count_towards_the_goal(run):
    run.upload({"old": 100, "older": 100})
    import_savepoint(Run.open(run.folder), checkpoints.encode({"server/sum": np.float32(1)}))

    with serving(run.folder, goal=2) as server:
        for value in (1, 2):
            (device := Device(server.url)).ready()
            client_init = request("GET", text(device.task, 3, 1)).body
            device.upload(run.encode(value))
            device.submit()

        assert checkpoints.decode(client_init) == {"client/sum": 1}
        assert server.next_round().metrics == {"server/sum": 3}


def test_tls_with_an_api_key_and_a_public_url(run, tmp_path):
    authority, certfile, keyfile = certificates(tmp_path)
    tls, public = ssl.create_default_context(cafile=authority), "https://localhost:1/fl"
    access = {"certfile": certfile, "keyfile": keyfile, "api_key": "key"}

    with serving(run.folder, goal=2, public_url=f"{public}/", **access) as server:
        for headers in ({}, {"x-goog-api-key": "wrong"}, {"x-goog-api-key": "\xe9"}):
            assert Device(server.url, headers=headers, tls=tls).check_in().status == 401
        device = Device(server.url, headers={"x-goog-api-key": "key"}, tls=tls).ready()
        plan = text(device.task, 4, 1)

        assert text(device.task, 1, 1) == public
        assert request("GET", server.url + plan.removeprefix(public), tls=tls).status == 200


@pytest.mark.parametrize(
    "headers", [{"Host": "fl.example.com"}, {"X-Forwarded-For": "192.0.2.1"}, {"Via": "1.1 proxy"}]
)
@pytest.mark.parametrize(("allow_anyone", "status"), [(False, 403), (True, 200)])
def test_a_proxy_does_not_open_a_server_that_has_no_key(run, headers, allow_anyone, status):
    with serving(run.folder, goal=2, allow_anyone=allow_anyone) as server:
        assert Device(server.url, headers=headers).check_in().status == status


@pytest.mark.parametrize(
    "saved",
    [b"k3y", b"k3y\n", b"\xef\xbb\xbfk3y\r\n"],
    ids=["bare", "newline", "notepad"],
)
def test_a_key_file_gives_the_same_key_however_it_was_saved(tmp_path, saved):
    (tmp_path / "key").write_bytes(saved)

    assert ClientKey(file=tmp_path / "key").current() == "k3y"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--host 0.0.0.0", "--api-key-file"),
        ("--public-url https://fl.example.com", "--api-key-file"),
        ("--port 70000", "no port 70000"),
        ("--port {taken}", "Choose another --host or --port"),
        ("--public-url localhost:80", "no base URL"),
        ("--population a//b", "no population name"),
        ("--api-key-file {folder}/lines", "Write the key first"),
        ("--api-key-file {folder}/absent", "does not exist"),
        ("--keyfile {folder}/lines", "needs --certfile"),
        ("--certfile {folder}/lines", "no PEM certificate"),
    ],
)
def test_a_wrong_setting_is_explained(cli, run, tmp_path, flags, words):
    (tmp_path / "lines").write_text("one\r\ntwo: header\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = flags.format(folder=tmp_path, taken=taken.getsockname()[1]).split()

        finished = cli("serve", run.folder, "--population", "p", "--goal", 1, *flags)

    assert finished.status in (1, 2)
    assert words in finished.err
