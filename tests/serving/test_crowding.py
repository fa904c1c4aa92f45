"""Devices that hold on to connections, tokens or disk do not lock the others out."""

import contextlib
import random
import resource
import socket
import ssl
import threading

import numpy as np
import pytest

from fedbeam.serving.limits import Limits
from fedbeam.serving.spools import SpoolFile
from tests.serving.servers import PATIENCE, certificates, eventually, serve_command, serving, stored
from tests.serving.wire import POPULATION, Device, connect, half_upload, text
from tests.support.plans import sum_run

CHECK_IN = f"POST /v1/eligibilityevaltasks/{POPULATION}:request HTTP/1.1\r\nHost: localhost\r\n"
# What a connection sends at first, and what it then sends again and again.
HABITS = {
    "silent": ("", ""),
    "idle": (f"{CHECK_IN}\r\n", ""),
    "slow headers": (f"{CHECK_IN}Slow: ", "a"),
    "slow body": (f"{CHECK_IN}Content-Length: 100000\r\n\r\n", "a"),
    "busy": ("", f"{CHECK_IN}\r\n"),
}


@pytest.fixture
def run(tmp_path):
    return sum_run(tmp_path / "run")


@pytest.fixture
def large_run(tmp_path):
    zeros = {"sum": np.zeros(2_000_000, np.float32)}
    return sum_run(tmp_path / "run", zeros=zeros, max_upload_bytes=9_000_000)


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@contextlib.contextmanager
def crowd(url, habits, tls=None):
    """Holds a connection for each habit. A silent one does not even begin TLS."""
    held, stop = [], threading.Event()

    def keep_sending():
        while not stop.wait(0.3):
            for connection, again in list(held):
                with contextlib.suppress(OSError):
                    connection.send(again.encode())

    (sender := threading.Thread(target=keep_sending)).start()
    with contextlib.ExitStack() as connections:
        try:
            for first, again in map(HABITS.get, habits):
                address = ("localhost", int(url.rpartition(":")[2]))
                connection = socket.create_connection(address, PATIENCE)
                if tls and first + again:
                    connection = tls.wrap_socket(connection, server_hostname="localhost")
                connections.enter_context(connection).sendall(first.encode())
                held.append((connection, again))
            yield
        finally:
            stop.set()
            sender.join()


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.slow
def test_more_connections_than_open_files_stop_no_round(run, tmp_path, many_files, secure):
    authority, certfile, keyfile = certificates(tmp_path)
    flags = ["--certfile", certfile, "--keyfile", keyfile] if secure else []
    tls = ssl.create_default_context(cafile=authority) if secure else None

    with serve_command(run, "--goal=1", "--rounds=1", *flags) as (process, url):
        with crowd(url, [*HABITS] * 300, tls):
            assert Device(url, tls=tls).ready(run.encode(1)).submit().status == 200
            out, err = process.communicate(timeout=PATIENCE)

        assert (process.returncode, err) == (0, "")
        assert "Round 1 committed: 1 accepted" in out


@pytest.mark.parametrize("habit", HABITS)
def test_no_habit_keeps_a_connection_from_others(run, habit):
    # Nothing times out, so only making room lets the device in.
    limits = Limits(connections=4, stall_seconds=3600)
    with serving(run.folder, 1, limits=limits) as server, crowd(server.url, [habit] * 4):
        assert Device(server.url).ready(run.encode(1)).submit().status == 200


def test_downloads_that_nobody_reads_make_room(large_run):
    limits = Limits(connections=2, stall_seconds=3600)
    with serving(large_run.folder, 1, limits=limits) as server, contextlib.ExitStack() as held:
        url = text(Device(server.url).ready().task, 3, 1)
        for _ in range(2):
            connection = held.enter_context(contextlib.closing(connect(url)))
            connection.request("GET", url.removeprefix(server.url))

        assert Device(server.url).ask()


def test_an_upload_that_keeps_up_is_not_the_one_to_make_room(large_run):
    upload = large_run.encode(1)
    with serving(large_run.folder, 2, limits=Limits(connections=3)) as server:
        device, other, asked = Device(server.url).ready(), Device(server.url), threading.Event()

        def pieces():
            for at in range(0, len(upload), 10_000):
                yield upload[at : at + 10_000]
                if at == 0:
                    threading.Thread(target=crowd_and_ask).start()
                asked.wait(0.05)

        def crowd_and_ask():
            with crowd(server.url, ["silent"] * 2):
                other.ask()
            asked.set()

        assert device.upload(pieces()).status == 200
        assert asked.is_set()


def test_a_connection_that_sends_no_request_is_closed(run):
    with (
        serving(run.folder, 1, limits=Limits(stall_seconds=0.2)) as server,
        socket.create_connection(("localhost", server.port), PATIENCE) as connection,
    ):
        connection.sendall(CHECK_IN.encode())

        assert connection.recv(1) == b""


@pytest.mark.slow
def test_uploads_that_are_never_submitted_stop_no_round(run):
    with serve_command(run, "--goal=1", "--rounds=1") as (process, url):
        for _ in range(2100):
            Device(url).ready(b"x")

        assert Device(url).ready(run.encode(1)).submit().status == 200
        out, err = process.communicate(timeout=PATIENCE)

    assert (err, "Round 1 committed: 1 accepted" in out) == ("", True)


def test_tokens_that_are_never_used_cost_no_device_its_own(run):
    with serving(run.folder, 2, limits=Limits(sessions=3)) as server:
        training = Device(server.url).ready()
        for _ in range(10):
            Device(server.url).ready()

        assert training.upload(run.encode(1)).status == 200
        assert training.submit().status == 200


@pytest.mark.parametrize("whole", [False, True])
def test_an_abandoned_upload_gives_up_its_disk(large_run, whole):
    limits = Limits(waiting_bytes=10_000_000, stall_seconds=3600)
    with serving(large_run.folder, 2, limits=limits) as server:
        gone, device = Device(server.url).ready(), Device(server.url).ready()
        with contextlib.closing(half_upload(gone, large_run.encode(100))) as connection:
            if whole:
                connection.send(large_run.encode(100)[-1:])
                assert connection.getresponse().status == 200
            eventually(lambda: device.upload(large_run.encode(1)).status == 200)

        assert device.submit().status == 200
        assert gone.submit().status == (401 if whole else 400)
        assert stored(large_run) == [large_run.encode(1)]


@pytest.mark.parametrize("seed", range(5))
def test_uploads_that_share_memory_and_disk_come_back_as_they_were_sent(seed):
    draw = random.Random(seed)
    with contextlib.closing(SpoolFile(64 << 20, 0)) as file:
        sent = {file.new(): b"" for _ in range(4)}
        for _ in range(80):
            spool, piece = draw.choice(list(sent)), draw.randbytes(draw.choice([0, 9, 300_000]))
            if (act := draw.random()) < 0.1:
                spool.release()
                del sent[spool]
                sent[spool := file.new()] = b""
            elif act < 0.2:
                spool.replace(piece)
                sent[spool] = piece
            else:
                spool.write(piece)
                sent[spool] += piece

            assert spool.read() == sent[spool]
            assert sum(len(piece) for each in sent for piece in each.in_memory) <= 1 << 20
