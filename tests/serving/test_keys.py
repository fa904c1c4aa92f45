"""Key files: several keys, changes while serving, and keys that are tied to a name."""

import threading

import pytest

import fedbeam
from fedbeam.clients.device import DeviceSession
from fedbeam.clients.keys import ApiKeys
from fedbeam.errors import UsageError
from tests.serving.servers import eventually, put, serving, stored, weights_of
from tests.serving.wire import POPULATION, Device, request
from tests.simulation.records import write_client
from tests.support.corpus import Case
from tests.support.model_runs import ModelRun, floats
from tests.support.plans import sum_run

SECRET = "9f2c" * 8


@pytest.fixture
def file(tmp_path):
    (tmp_path / "keys").write_text("# Our fleet\nkey-a clinic a\nkey-a2 clinic a\n\nkey-open\n")
    return tmp_path / "keys"


@pytest.fixture
def run(tmp_path):
    return ModelRun(tmp_path / "run", {"w": floats(0, 0)})


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_every_call_but_the_health_check_needs_a_key(run, file):
    paths = ["/v1/model", "/v1/config", "/metrics", "/v1/rounds/1/uploads/a"]
    with serving(run.folder, goal=2, api_key_file=file) as server:
        for headers in ({}, bearer("wrong"), bearer(""), bearer("\xe9"), bearer("clinic a")):
            assert {request("GET", server.url + p, None, headers).status for p in paths} == {401}
            assert put(server, "a", weights_of(1), headers=headers).status == 401
        assert request("GET", f"{server.url}/healthz").status == 200
        assert request("GET", f"{server.url}/v1/model", None, bearer("key-a")).status == 200

    first, rest = server.warnings
    assert first == "Refused a missing or wrong key, from 127.0.0.1."
    assert rest.startswith("24 more like this")


def test_a_named_key_uploads_only_under_its_name_and_once(run, file):
    tries = [("key-a", "other", 1), ("key-a", "clinic a", 1), ("key-a2", "clinic a", 2)]
    with serving(run.folder, goal=2, api_key_file=file) as server:
        replies = [put(server, name, weights_of(n), headers=bearer(key)) for key, name, n in tries]
        posing = put(server, "clinic a", weights_of(3), round=2, headers=bearer("key-open"))

    assert [reply.status for reply in (*replies, posing)] == [403, 201, 409, 403]
    assert stored(run) == [weights_of(1)]


def test_a_named_device_cannot_fill_a_round_alone(tmp_path, file):
    run = sum_run(tmp_path / "run", min_clients=2)

    def device(key):
        return Device(server.url, headers={"x-goog-api-key": key})

    with serving(run.folder, goal=2, api_key_file=file) as server:
        first, second = device("key-a").ready(run.encode(1)), device("key-a2").ready(run.encode(50))
        assert [each.submit().status for each in (first, second, first)] == [200, 404, 200]
        assert not device("key-a").ask()
    with serving(run.folder, goal=2, api_key_file=file) as server:
        assert not device("key-a2").ask()
        assert device("key-open").ready(run.encode(2)).submit().status == 200

        assert server.next_round().metrics == {"server/sum": 3}
        assert (run.folder / "uploads/000001/clinic a.ckpt").exists()
        eventually(device("key-a").ask)


def test_a_change_to_the_file_needs_no_restart(run, file):
    def status(key):
        return request("GET", f"{server.url}/v1/config", None, bearer(key)).status

    with serving(run.folder, goal=2, api_key_file=file) as server:
        file.write_text("key-open\nkey-new\n")
        eventually(lambda: status("key-new") == 200)

        assert (status("key-a"), status("key-open")) == (401, 200)


def test_a_change_counts_once_it_has_settled_and_a_bad_line_holds_up_no_other(file):
    keys = ApiKeys(file=file)

    def settled():
        assert keys.refresh() is None
        return keys.refresh()

    file.write_text("")
    assert (keys.refresh(), len(keys)) == (None, 3)
    file.write_text("key-b\nkey-c a/b\n")
    assert ("line 2" in settled()[0], list(keys)) == (True, ["key-b"])
    file.unlink()
    assert ("stay as they were" in settled()[0], list(keys)) == (True, ["key-b"])
    file.write_text("")
    assert ("holds no key" in settled()[0], list(keys), keys.are_required) == (True, [], True)


@pytest.mark.parametrize(
    "saved", ["{} Zoë", "\ufeff{}\tZoë\r\n\r\n", "  {}   Zoe\u0308  # since May\r", "#x\n{} Zoë\n"]
)
def test_a_line_means_the_same_however_it_was_saved(file, saved):
    file.write_bytes(saved.format(SECRET).encode())

    assert ApiKeys(file=file).client(SECRET) == "Zoë"


@pytest.mark.parametrize(
    "saved", ["clinic {}", "clinic: {}", "clinic = {}", "{}, clinic", "{0} a\n{0} b", "{},clinic"]
)
def test_a_line_that_could_be_misread_is_refused_without_being_quoted(file, saved):
    file.write_text(saved.format(SECRET))

    with pytest.raises(UsageError, match=r"line \d of") as refusal:
        ApiKeys(file=file)
    assert SECRET not in str(refusal.value)


def test_a_restarted_device_does_not_take_part_again(tmp_path, monkeypatch):
    run = Case("count_sum-v2").init(tmp_path / "run", min_clients=1)
    for name in "ab":
        write_client(tmp_path / name, [{"count": [2]}])
    declined = threading.Event()
    monkeypatch.setattr(DeviceSession, "decline", lambda *_: declined.set())

    def start(name, **options):
        data, state = tmp_path / name, tmp_path / "state"
        return fedbeam.run_device(server.url, POPULATION, data, 1, state=state, **options)

    with serving(run, goal=2) as server:
        assert [start("a"), start("a", stop=declined), start("b")] == [1, 0, 1]
        assert server.next_round().accepted == 2


def test_a_client_that_has_used_up_its_rounds_takes_no_place_in_the_goal(tmp_path):
    private = {"clip": 1, "noise_multiplier": 1, "max_participations": 1}
    with serving(ModelRun(tmp_path, {"w": floats(0, 0)}, **private).folder, goal=1) as server:
        assert put(server, "a", weights_of(1)).status == 201
        server.next_round()
        again = put(server, "a", weights_of(1), round=2)

        assert (again.status, b"--max-participations" in again.body) == (400, True)
        assert put(server, "b", weights_of(1), round=2).status == 201


def test_a_limit_on_participations_needs_devices_with_names(tmp_path, file):
    case = Case("dp_noise-v2")
    run = case.init(tmp_path / "run", min_clients=1, max_participations=1)
    upload = (case.updates(1) / "client-0.ckpt").read_bytes()

    def device(key):
        return Device(server.url, headers={"x-goog-api-key": key})

    with pytest.raises(UsageError, match="KEY NAME"):
        fedbeam.serve(run, POPULATION, 1, port=0, api_key="key-open")
    with serving(run, goal=1, api_key_file=file) as server:
        (nameless := device("key-open")).check_in()
        assert nameless.task_call("start").status == 403
        assert device("key-a").ready(upload).submit().status == 200
        server.next_round()
        eventually(lambda: nameless.task_call("start").status == 403)  # Round 2 is open.

        assert not device("key-a2").ask()


def test_a_client_outlasts_a_key_that_changes_at_both_ends_at_once(run, file, tmp_path):
    (own := tmp_path / "own").write_text("key-a")

    def train(weights, config):
        for each in (own, file):
            each.write_text("key-new clinic a\n")
        return weights, 1

    with serving(run.folder, goal=2, api_key_file=file) as server:
        assert fedbeam.join(server.url, train, "clinic a", 1, api_key_file=own) == 1
        eventually(lambda: put(server, "b", b"", headers=bearer("key-open")).status == 401)
