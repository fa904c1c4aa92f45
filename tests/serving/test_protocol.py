"""The protocol, as a device that shares no code with us sees it."""

import concurrent.futures
import gzip
import re
import socket
import subprocess
import sys
import time

import pytest

from fedbeam.serving import open_round
from fedbeam.serving.limits import Limits
from fedbeam.serving.protocols.simple import SimpleProtocol
from tests.serving.servers import eventually, serving, stored
from tests.serving.wire import POPULATION, Device, field, fields, half_upload, request, text
from tests.support.plans import sum_run

LIMIT = 100_000


@pytest.fixture
def run(tmp_path):
    return sum_run(tmp_path / "run", max_upload_bytes=LIMIT)


@pytest.fixture
def server(run):
    with serving(run.folder, goal=2) as server:
        yield server


def test_check_in_names_the_next_host_and_retry_windows(server):
    reply = (device := Device(server.url)).check_in()

    response = fields(reply.body)
    assert reply.headers["Content-Type"] == "application/x-protobuf"
    assert text(response[1], 1) == server.url
    assert server.url.startswith("http://localhost:")
    assert response.keys() == {1, 2, 4, 6, 7}
    assert [fields(delay)[2] for delay in fields(response[7]).values()] == [10**8, 2 * 10**8]
    path = f"/v1/populations/{device.population}/eligibilityevaltasks/{device.session}"
    assert device.post(f"{path}:reportresult")[::2] == (200, b"")


@pytest.mark.parametrize("zipped", [False, True])
def test_a_round_runs_on_submitted_uploads(run, server, zipped):
    devices = [Device(server.url, zipped).ready(run.encode(value)) for value in (3, 4)]

    for number, kind, path in [
        (4, "application/x-protobuf", "plan.pb"),
        (3, "application/octet-stream", "000001/client_init.ckpt"),
    ]:
        reply = request("GET", text(devices[0].task, number, 1))
        assert reply.headers["Content-Type"] == kind + "+gzip" * zipped
        assert "Content-Encoding" not in reply.headers
        content = gzip.decompress(reply.body) if zipped else reply.body
        assert content == (run.folder / "clients" / path).read_bytes()
    assert devices[0].aggregation == devices[1].aggregation
    assert devices[0].task_call("reportresult").status == 200
    assert stored(run) == []
    assert [device.submit().status for device in devices] == [200, 200]
    assert server.next_round().metrics == {"server/sum": 7}
    assert stored(run) == sorted([run.encode(3), run.encode(4)])


def test_devices_that_download_at_once_share_one_gzip(server, monkeypatch):
    compressed, compress = [], open_round.igzip.compress

    def slowly(data):
        compressed.append(data)
        time.sleep(0.2)
        return compress(data)

    monkeypatch.setattr(open_round.igzip, "compress", slowly)
    url = text(Device(server.url, zipped=True).ready().task, 3, 1)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(request, ["GET"] * 4, [url] * 4))

    assert [gzip.decompress(reply.body) for reply in replies] == compressed * 4


def test_several_assignments_are_for_the_named_tasks(server):
    (device := Device(server.url)).check_in()

    reply = device.task_call("performmultiple", field(5, POPULATION.encode()))

    assert text(reply.body, 1, 7) == POPULATION
    assert device.task_call("performmultiple", field(5, b"other"))[::2] == (200, b"")


def test_a_token_serves_one_upload_and_one_purpose(run, server):
    device = Device(server.url).ready(run.encode(1))

    assert device.upload(run.encode(5)).status == 401
    assert device.aggregation_call(device.authorization, "submit").status == 401
    assert device.aggregation_call(device.token, "startdataupload").status == 401
    assert device.aggregation_call(device.token[::-1], "submit").status == 401
    assert device.submit().status == 200
    assert (device.upload(run.encode(5)).status, device.abort().status) == (401, 401)
    assert stored(run) == [run.encode(1)]


def test_an_aborted_upload_never_counts(run, server):
    uploaded, waiting = Device(server.url).ready(run.encode(1)), Device(server.url).ready()

    assert (uploaded.abort().status, waiting.abort().status) == (200, 200)
    assert (uploaded.submit().status, waiting.upload(run.encode(1)).status) == (401, 401)
    assert stored(run) == []


def test_unknown_names_are_not_found(server):
    device = Device(server.url).ready()
    device.population, device.aggregation = "other", "other"

    replies = [device.check_in(), device.task_call("start"), device.start_upload(), device.submit()]

    assert [reply.status for reply in replies] == [404] * 4


def test_downloads_reach_only_the_rounds_client_files(server):
    folder = text(Device(server.url).ready().task, 4, 1).removesuffix("/plan.pb")
    names = ["savepoint.ckpt", "run.json", "../plan.pb", "..%2Frun.json", "slices/x/0", "%00"]
    urls = [f"{folder}/{name}" for name in names]
    urls += [f"{server.url}/files/{key}/plain/plan.pb" for key in ("0" * 40, "%C3%A9")]

    assert {request("GET", url).status for url in urls} == {404}


def test_bad_requests_are_refused(run, server):
    good, zipped = run.encode(1), {"Content-Encoding": "gzip"}

    def device(upload=None):
        return Device(server.url).ready(upload)

    replies = {
        "wrong resource": device(good).submit("other"),
        "no upload": device().submit(),
        "no checkpoint": device(b"junk").submit(),
        "NaN": device(run.encode(float("nan"))).submit(),
        "other encoding": device().upload(good, {"Content-Encoding": "br"}),
        "no gzip": device().upload(good, zipped),
        "cut gzip": device().upload(gzip.compress(good)[:-9], zipped),
        "other encoding of a call": Device(server.url).check_in(b"", {"Content-Encoding": "zstd"}),
        "no protobuf": Device(server.url).check_in(b"\xff\xff"),
    }

    assert {name: reply.status for name, reply in replies.items()} == dict.fromkeys(replies, 400)
    assert b"NaN" in replies["NaN"].body
    assert (stored(run), len(server.warnings)) == ([], 1)


def test_oversized_bodies_are_refused(run, server):
    large = bytes(LIMIT + 1)
    devices = [Device(server.url, zipped).ready() for zipped in (False, False, True)]

    replies = [d.upload(b) for d, b in zip(devices, [large, iter([large]), large], strict=True)]
    replies += [Device(server.url, zipped).check_in(bytes(2 << 20)) for zipped in (False, True)]

    assert [reply.status for reply in replies] == [413] * 5
    assert [device.submit().status for device in devices] == [400] * 3


def test_a_dropped_connection_leaves_nothing(run, server, caplog):
    device = Device(server.url).ready()

    half_upload(device, run.encode(100)).close()

    assert device.submit().status == 400
    for value in (1, 2):
        Device(server.url).ready(run.encode(value)).submit()
    assert server.next_round().metrics == {"server/sum": 3}
    assert not [record for record in caplog.records if record.name.startswith("aiohttp")]


def test_a_stalled_body_times_out(run):
    with serving(run.folder, 2, limits=Limits(stall_seconds=0.2)) as server:
        connection = half_upload(Device(server.url).ready(), run.encode(1))

        assert connection.getresponse().status == 408
        connection.close()


def test_an_upload_for_a_closed_round_never_enters_the_next(run, server):
    *prompt, late, later = [Device(server.url).ready(run.encode(v)) for v in (1, 2, 100, 200)]
    for device in prompt:
        device.submit()

    assert late.submit().status == 404
    assert server.next_round().metrics == {"server/sum": 3}
    eventually((fresh := Device(server.url)).ask)
    assert fresh.aggregation != later.aggregation
    assert later.submit().status == 404
    later.aggregation = fresh.aggregation
    assert later.submit().status == 401
    assert len(stored(run)) == 2


def test_a_storage_failure_is_not_acknowledged(run, server):
    device = Device(server.url).ready(run.encode(1))
    (run.folder / "uploads").write_bytes(b"in the way")

    reply = device.submit()

    assert reply.status == 503
    assert str(run.folder).encode() not in reply.body


MALFORMED = [
    b"POST %(check_in)s HTTP/1.1\r\nHost: localhost\r\nExpect: \xff\r\n\r\n",
    b"POST /other HTTP/1.1\r\nHost: localhost\r\nExpect: \xff\r\n\r\n",
    b"POST %(check_in)s HTTP/1.1\r\nHost: \xff\r\n\r\n",
    b"POST %(check_in)s HTTP/1.1\r\nHost: localhost\r\nContent-Length: -1\r\n\r\n",
    b"POST %(check_in)s HTTP/1.1\r\nHost: localhost\r\nContent-Encoding: \xff\r\n\r\n",
    b"POST %(check_in)s HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nz\r\n",
    b"POST %(check_in)s HTTP/1.1\r\nHost: localhost\r\n" + b"A: b\r\n" * 100 + b"\r\n",
    b"POST %(tasks)s/\xff:start HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"POST %(tasks)s/%%00:start HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"POST /upload/v1/media/\xff HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"POST /v1/aggregations/\xff/clients/\xff:submit HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"GET /files/\xff/plain/\xff HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"GET http://[ HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"GET http://localhost:99999/ HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"GET http://xn--a/ HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"GET //[ HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"CONNECT localhost:x HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"OPTIONS * HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"GET /a b HTTP/1.1\r\n\r\n",
    b"\x16\x03\x01\x02\x00\x01\r\n\r\n",
]


def test_a_malformed_request_is_the_devices_fault(server, caplog):
    paths = {
        b"check_in": f"/v1/eligibilityevaltasks/{POPULATION}:request".encode(),
        b"tasks": f"/v1/populations/{POPULATION}/taskassignments".encode(),
    }
    statuses = {}
    for malformed in MALFORMED:
        with socket.create_connection(("localhost", server.port), timeout=30) as connection:
            connection.sendall(malformed % paths)
            statuses[malformed] = connection.recv(100)[9:12]

    assert {sent: status for sent, status in statuses.items() if status[:1] != b"4"} == {}
    assert (server.warnings, caplog.text) == ([], "")


def test_a_fault_is_logged_once_with_a_count_and_no_secret(run, monkeypatch):
    def fail(self, request, purpose):
        raise KeyError(f"{request.path} {request.headers['x-goog-api-key']}")

    with serving(run.folder, 2, api_key="s3cret") as server:
        device = Device(server.url, headers={"x-goog-api-key": "s3cret"}).ready(run.encode(1))
        monkeypatch.setattr(SimpleProtocol, "_slot_in_path", fail)

        assert {device.submit().status for _ in range(50)} == {500}

    first, rest = server.warnings
    assert "KeyError at" in first
    assert "test_protocol.py:" in first
    assert rest.startswith("49 more")
    assert not re.search(f"s3cret|{device.token[-20:]}", first + rest)


def test_our_messages_leave_their_names_free_for_others():
    script = """
from google.protobuf import descriptor_pb2, descriptor_pool
from fedbeam.protos import devices_pb2
theirs = descriptor_pb2.FileDescriptorProto.FromString(devices_pb2.DESCRIPTOR.serialized_pb)
theirs.name = "theirs.proto"
descriptor_pool.Default().AddSerializedFile(theirs.SerializeToString())
"""

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
