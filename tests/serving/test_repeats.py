"""A repeated call gets the first one's answer, and counts once."""

import concurrent.futures
import contextlib
import http.server
import threading

import pytest

from fedbeam.clients.device import run_device
from fedbeam.errors import ServerError, StorageError
from fedbeam.serving.limits import Limits
from fedbeam.storage.local import LocalFolder
from tests.serving.servers import PATIENCE, eventually, serving, stored
from tests.serving.wire import POPULATION, Device, half_upload, request
from tests.simulation.records import write_client
from tests.support.corpus import Case
from tests.support.plans import sum_run


@pytest.fixture
def run(tmp_path):
    return sum_run(tmp_path / "run")


@pytest.fixture
def on_store(monkeypatch):
    """Takes a function that stands in for each write of an upload, and may make that write."""

    def install(instead):
        write = LocalFolder.write

        def patched(folder, path, *arguments, **options):
            if "/uploads/" not in folder.locate(path):
                return write(folder, path, *arguments, **options)
            return instead(lambda: write(folder, path, *arguments, **options))

        monkeypatch.setattr(LocalFolder, "write", patched)

    return install


def failing_once(lands):
    tries = []

    def store(write):
        tries.append(write)
        if lands or len(tries) > 1:
            write()
        if len(tries) == 1:
            raise StorageError("The disk is away.")

    return store


@pytest.mark.parametrize("zipped", [False, True])
def test_each_call_repeats_its_answer_also_after_the_round(run, zipped):
    with serving(run.folder, goal=2) as server:
        device = Device(server.url, zipped).ready()
        calls = [
            lambda: device.task_call("start"),
            lambda: device.task_call("performmultiple"),
            lambda: device.task_call("reportresult"),
            device.start_upload,
            lambda: device.upload(run.encode(3)),
            device.submit,
        ]
        firsts = []
        for call in calls:
            firsts.append(call()[::2])
            assert call()[::2] == firsts[-1]
        for _ in range(2):
            Device(server.url).ready(run.encode(4)).submit()
            if len(stored(run)) == 2:
                assert server.next_round().metrics == {"server/sum": 7}
                eventually(Device(server.url).ask)

        assert [call()[::2] for call in calls] == firsts
        assert {status for status, _ in firsts} == {200}
        assert stored(run) == sorted(run.encode(value) for value in (3, 4, 4))


def test_a_refusal_is_repeated_too(run):
    with serving(run.folder, goal=1) as server:
        invalid, aborted, late, prompt = (
            Device(server.url).ready(upload) for upload in (b"junk", *[run.encode(1)] * 3)
        )
        firsts = [invalid.submit()[::2], aborted.abort()[::2]]
        prompt.submit()
        firsts.append(late.submit()[::2])
        server.next_round()

        assert [invalid.submit()[::2], aborted.abort()[::2], late.submit()[::2]] == firsts
        assert [status for status, _ in firsts] == [400, 200, 404]


def test_a_submit_that_is_repeated_while_it_runs_fills_one_place(run, on_store):
    writes, go_on = [], threading.Event()
    on_store(lambda write: (writes.append(1), go_on.wait(PATIENCE), write()))
    with serving(run.folder, goal=2) as server, concurrent.futures.ThreadPoolExecutor(4) as pool:
        device = Device(server.url).ready(run.encode(3))
        submits = [pool.submit(device.submit) for _ in range(4)]
        eventually(lambda: writes)
        other = Device(server.url).ready(run.encode(4))
        assert not any(submit.done() for submit in submits)
        go_on.set()

        assert [submit.result().status for submit in submits] == [200] * 4
        assert other.submit().status == 200
        assert (server.next_round().metrics, len(writes)) == ({"server/sum": 7}, 2)


def test_an_upload_may_be_repeated_while_its_first_try_hangs(run):
    with serving(run.folder, goal=1) as server:
        device, upload = Device(server.url).ready(), run.encode(3)
        with contextlib.closing(half_upload(device, upload)) as first:
            assert device.upload(upload).status == 200
            first.send(upload[-1:])
            assert first.getresponse().status == 200

        assert device.submit().status == 200
        assert server.next_round().metrics == {"server/sum": 3}


@pytest.mark.parametrize("lands", [False, True])
def test_a_submit_counts_once_after_a_503(run, on_store, lands):
    on_store(failing_once(lands))
    with serving(run.folder, goal=2) as server:
        device = Device(server.url).ready(run.encode(3))

        assert [device.submit().status for _ in range(3)] == [503, 200, 200]
        Device(server.url).ready(run.encode(4)).submit()
        assert server.next_round().metrics == {"server/sum": 7}


@pytest.mark.parametrize(("lands", "status", "total"), [(False, 404, 4), (True, 200, 7)])
def test_after_a_503_and_the_round_a_submit_says_whether_it_counted(
    run, on_store, lands, status, total
):
    on_store(failing_once(lands))
    with serving(run.folder, goal=1 + lands) as server:
        device, other = (Device(server.url).ready(run.encode(value)) for value in (3, 4))
        assert (device.submit().status, other.submit().status) == (503, 200)

        assert server.next_round().metrics == {"server/sum": total}
        assert device.submit().status == status


def test_a_device_that_the_server_has_forgotten_still_counts_once(run):
    with serving(run.folder, goal=3, limits=Limits(sessions=1)) as server:
        (device := Device(server.url).ready(run.encode(3))).submit()
        Device(server.url).ready()

        device.upload(run.encode(100))

        assert device.submit().status == 200
        assert stored(run) == [run.encode(3)]


@contextlib.contextmanager
def lossy_proxy(status):
    """Yields a proxy that passes on each call, but loses the first reply or makes it a 503."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = request(self.command, proxy.target + self.path, body, dict(self.headers))
            is_first = self.path not in proxy.seen
            proxy.seen.append(self.path)
            if is_first and status:
                self.send_error(status)
            elif not is_first:
                self.send_response_only(reply.status)
                for header in reply.headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply.body)

        do_GET = do_POST = forward

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.url, proxy.seen = f"http://localhost:{proxy.server_port}", []
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


@pytest.fixture
def counting(tmp_path):
    """A run, and a device's examples for it."""
    write_client(data := tmp_path / "a.tfrecord", [{"count": [2]}])
    return Case("count_sum-v2").init(tmp_path / "run", min_clients=1), data


@pytest.mark.parametrize("status", [None, 503])
def test_our_device_repeats_each_call_whose_reply_it_lacks(counting, status):
    run, data = counting
    with (
        lossy_proxy(status) as proxy,
        serving(run, goal=1, public_url=proxy.url, allow_anyone=True) as server,
    ):
        proxy.target = server.url

        assert run_device(proxy.url, POPULATION, data, rounds=1) == 1
        assert server.next_round().accepted == 1

    assert len(list(run.glob("uploads/*/*"))) == 1
    assert sum(":submit" in path for path in proxy.seen) == 2


def test_our_device_submits_again_after_storage_failed(counting, on_store):
    run, data = counting
    on_store(failing_once(lands=False))
    with serving(run, goal=1) as server:
        assert run_device(server.url, POPULATION, data, rounds=1) == 1
        assert server.next_round().accepted == 1


def test_our_device_does_not_claim_a_round_whose_storage_stays_away(counting, on_store):
    run, data = counting
    on_store(lambda write: failing_once(lands=False)(write))
    with serving(run, goal=1) as server, pytest.raises(ServerError, match="503"):
        run_device(server.url, POPULATION, data, rounds=1, patience=0.3)
