"""Cohorts over HTTP: dropouts, repeats, malformed calls, and what is stored."""

import concurrent.futures
import functools
import json
import random
import signal
import threading
import types

import numpy as np
import pytest

import fedbeam
from fedbeam.clients.device import run_device
from fedbeam.errors import UsageError
from fedbeam.formats import cohort
from fedbeam.privacy.masking import Vector
from fedbeam.protos import plan_pb2
from fedbeam.runs import changes
from fedbeam.serving.limits import Limits
from tests.secure.devices import STEPS, Device, field, play
from tests.secure.runs import SECURE, Counting, cohorts
from tests.serving import wire
from tests.serving.servers import PATIENCE, eventually, serve_command, serving
from tests.serving.wire import POPULATION
from tests.simulation.records import write_clients
from tests.support.corpus import Case, read_tensors, savepoint_path, snapshot

CASES = ["secure_sums-v1", "secure_sums-v2", "secure_only-v1"]


@pytest.fixture
def run(tmp_path):
    return Counting(tmp_path / "run")


def outcomes(server):
    lines = wire.request("GET", f"{server.url}/metrics").body.decode().splitlines()
    counts = (line.split('"') for line in lines if line.startswith("fedbeam_cohorts_total"))
    return {kind: int(float(rest[1:])) for _, kind, rest in counts if float(rest[1:])}


def corpus_device(url, case, file):
    tensors, names = read_tensors(file), case.facts["side_channel_tensors"]
    secure = {name.removesuffix(":0") + ":0": tensors.pop(name) for name in names}
    return Device(url, secure, tensors)


def assert_as_recorded(case, run, result):
    recorded = case.folder / f"round-{result.round}"
    savepoint = read_tensors(savepoint_path(run, result.round))
    case.assert_close(savepoint, read_tensors(recorded / "savepoint.ckpt"))
    assert result.metrics == json.loads((recorded / "metrics.json").read_text())


@pytest.mark.both
@pytest.mark.parametrize("name", CASES)
def test_the_corpus_comes_out_right_with_a_dropout_at_each_step(tmp_path, hurry, name):
    case = Case(name)
    run = case.init(tmp_path, clear_secure_sums=False)
    for number, silent_from in [(1, ["unmask"]), (2, STEPS[1:4]), (3, ["submit"])]:
        files = sorted(case.updates(number).iterdir())
        # One that leaves after its submit stays included. The others who leave are extra.
        extra = [files[0] for verb in silent_from if verb != "unmask"]
        with serving(run, len(files), cohort_size=len(files + extra)) as server:
            devices = [corpus_device(server.url, case, f) for f in [files[0], *extra, *files[1:]]]
            for verb in STEPS:
                if verb in silent_from:
                    del devices[1]
                devices = play(devices, [verb], hurry if verb in silent_from else None)
            result = server.next_round()

        assert result.accepted == len(files)
        assert_as_recorded(case, run, result)
    assert [each.status for each in fedbeam.replay(run).rounds] == ["same"] * 3


@pytest.mark.parametrize("name", CASES)
def test_our_devices_reproduce_the_corpus_under_masks(tmp_path, name):
    case, stop = Case(name), threading.Event()
    run = case.init(tmp_path / "run", clear_secure_sums=False)
    clients = json.loads((case.folder / "round-1" / "examples.json").read_text())
    files = list(write_clients(tmp_path / "data", clients).iterdir())

    with concurrent.futures.ThreadPoolExecutor(5) as pool, serving(run, 5, api_key="k") as server:
        try:
            take_part = functools.partial(
                run_device, server.url, POPULATION, api_key="k", stop=stop
            )
            done = [pool.submit(take_part, file, 1) for file in files]
            assert [each.result(PATIENCE) for each in done] == [1] * 5
        finally:
            stop.set()
        assert_as_recorded(case, run, server.next_round())


@pytest.mark.parametrize("name", CASES)
def test_the_totals_of_two_cohorts_add_up_as_one_sum(tmp_path, name):
    case = Case(name)
    initial = case.folder / "round-2" / "savepoint.ckpt"
    run = case.init(tmp_path, clear_secure_sums=False, checkpoint=initial)
    with serving(run, 4, cohort_size=2) as server:
        play([corpus_device(server.url, case, file) for file in sorted(case.updates(3).iterdir())])
        result = server.next_round()

    assert len(cohorts(run)) == 2
    assert result.metrics == json.loads((case.folder / "round-3" / "metrics.json").read_text())


def test_our_device_leaves_a_bad_cohort_and_joins_the_next(tmp_path, monkeypatch):
    case, stop, warnings = Case("secure_only-v1"), threading.Event(), []
    run = case.init(tmp_path / "run", clear_secure_sums=False)
    (file,) = write_clients(tmp_path / "data", {"a": [{"count": [5]}]}).iterdir()
    (name,) = case.facts["side_channel_tensors"]

    with concurrent.futures.ThreadPoolExecutor(1) as pool, serving(run, 2) as server:
        try:
            options = {"stop": stop, "on_warning": warnings.append}
            ours = pool.submit(run_device, server.url, POPULATION, file, 1, **options)
            (liar,) = play([Device(server.url, {name: 1})], STEPS[:2])
            message = liar.message("sharekeys")
            liar.send("sharekeys", message[:40] + bytes(20) + message[60:])
            eventually(lambda: warnings)
            liar.call("abort")
            play([Device(server.url, {name: 2})])
            assert ours.result(PATIENCE) == 1
        finally:
            stop.set()
        assert server.next_round().metrics == {"server/round_sum": 7}
    assert "does not decrypt" in warnings[0]


def test_our_device_sends_nothing_in_the_clear_unless_its_user_says_so(cli, tmp_path):
    run = Case("secure_only-v1").init(tmp_path / "run", min_clients=1)
    (file,) = write_clients(tmp_path / "data", {"a": [{"count": [5]}]}).iterdir()

    with serving(run, 1) as server:
        command = ["client", "--server", server.url, "--population", POPULATION, "--rounds", 1]
        refused = cli(*command, "--data", file)
        assert (refused.status, list(run.glob("uploads/*/*"))) == (2, [])
        assert "--clear-secure-sums" in refused.err
        assert cli(*command, "--data", file, "--clear-secure-sums").status == 0
        assert server.next_round().metrics == {"server/round_sum": 5}


def test_the_terms_are_announced_and_no_clear_upload_is_taken(tmp_path):
    case = Case("secure_sums-v2")
    run = case.init(tmp_path, clear_secure_sums=False, min_clients=4)
    with serving(run, 4) as server:
        devices = [corpus_device(server.url, case, f) for f in sorted(case.updates(1).iterdir())]
        task = wire.fields(devices[0].task)

        assert (9 in task, wire.fields(task[10])) == (False, {1: 4})
        assert devices[4].start_upload().status == 400
        first = play(devices[:4], ["start"])[0]
    assert wire.fields(wire.fields(first.results["start"])[3]) == {1: 4, 2: 3}
    assert first.moduli == {"update/0:0": 1024, "update/1:0": 2048, "update/3:0": 97}


@pytest.mark.parametrize(
    ("goal", "options", "words"),
    [
        (4, {"cohort_size": 2}, "--min-clients"),
        (4, {"cohort_size": 1}, "2 to 100"),
        (4, {"cohort_size": 101}, "2 to 100"),
        (4, {"step_timeout": 0}, "--step-timeout"),
        (8, {}, "62 bits"),
    ],
)
def test_terms_that_no_cohort_could_meet_are_refused(tmp_path, goal, options, words):
    run = Counting(tmp_path, bits=60, min_clients=3)

    with pytest.raises(UsageError, match=words):
        fedbeam.serve(run.folder, POPULATION, goal, port=0, **options)


def test_a_failed_cohort_costs_only_itself(run, hurry):
    with serving(run.folder, 6, cohort_size=3) as server:
        doomed, first = (play(run.devices(server, [v] * 3), STEPS[:3]) for v in (1000, 1))
        play(first, STEPS[3:])
        eventually(lambda: outcomes(server) == {"stored": 1})
        assert play(doomed[:2], ["submit"], hurry) == []
        play(run.devices(server, [10, 20, 30]))

        assert run.totals(server.next_round()) == (63, 6)
        assert outcomes(server) == {"stored": 2, "too_few": 1}
    assert "2 of its 3 devices submitted" in doomed[0].dismissal
    assert "2 of its 3 devices submitted" in server.warnings[0]


@pytest.mark.slow
def test_the_largest_cohort_survives_the_most_dropouts(run, hurry):
    with serving(run.folder, 67, cohort_size=100) as server:
        devices = play(run.devices(server, range(100)), STEPS[:3])
        play(play(devices[33:], ["submit"], hurry), ["unmask"])

        assert run.totals(server.next_round()) == (sum(range(33, 100)), 67)


def test_a_crowd_of_newcomers_pushes_no_device_out_of_its_cohort(run):
    with serving(run.folder, 3, limits=Limits(sessions=8)) as server:
        devices = play(run.devices(server, [1, 2, 3]), STEPS[:2])
        for newcomer in run.devices(server, [0] * 10):
            newcomer.send("start")
        play(devices, STEPS[2:])

        assert run.totals(server.next_round()) == (6, 3)


def test_no_total_is_unmasked_for_fewer_than_min_clients(tmp_path, hurry):
    run = Counting(tmp_path, min_clients=4)
    with serving(run.folder, 4) as server:
        devices = play(run.devices(server, [1, 2, 3, 4]), STEPS[:3])

        assert play(devices[:3], ["submit"], hurry) == []  # Three would be the threshold.
    assert not list(run.folder.rglob("cohort-*"))


@pytest.mark.parametrize(("count", "deadline", "starts"), [(3, 1e6, 1), (3, None, 0), (2, 1e6, 0)])
def test_a_short_cohort_starts_only_where_it_can_end_the_round(run, hurry, count, deadline, starts):
    with serving(run.folder, 4, deadline=deadline) as server:
        devices = play(run.devices(server, [1] * count), ["start"], hurry)

        assert len(devices) == count * starts
        if starts:
            play(devices, STEPS[1:])
        eventually(lambda: outcomes(server) == {"stored" if starts else "not_formed": 1})


@pytest.mark.parametrize(
    ("plain", "words"),
    [
        ({"update/model_weights": np.float32("nan")}, "holds NaN"),
        ({"update/other": np.float32(1)}, "is missing"),
        ({"update/model_weights": np.float32(1), SECURE: np.int64([9, 9])}, "in the clear"),
        (None, "no checkpoint"),
        ({"update/model_weights": np.float32(1e9)}, "over 100 times"),
    ],
)
def test_a_device_with_a_bad_checkpoint_never_enters_the_total(run, plain, words):
    with serving(run.folder, 3, cohort_size=4) as server:
        bad = Device(server.url, {SECURE: [500, 500]}, plain)
        play([bad, *run.devices(server, [1, 2, 3])])

        assert run.totals(server.next_round()) == (6, 3)
    assert words in bad.dismissal


def test_a_late_upload_is_refused_and_changes_nothing(run, hurry):
    with serving(run.folder, 3, cohort_size=4) as server:
        late, *others = play(run.devices(server, [500, 1, 2, 3]), STEPS[:3])
        play(others, ["submit"], hurry)

        assert late.upload_all() == [401, 401]
        assert play([late], ["submit"]) == []
        assert others[0].call("abort").status == 200
        assert others[0].poll("submit").body.endswith(others[0].results["submit"])
        play(others[1:], ["unmask"])
        eventually(lambda: outcomes(server) == {"too_few": 1})


def test_slow_storage_under_a_cohort_holds_up_no_request(run, monkeypatch):
    asked, go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(changes, "is_renewed", lambda *_: asked.set() or not go_on.wait(PATIENCE))
    with serving(run.folder, 2) as server:
        play(run.devices(server, [1, 2]))
        assert asked.wait(PATIENCE)

        assert wire.request("GET", f"{server.url}/healthz").status == 200
        go_on.set()
        assert run.totals(server.next_round()) == (3, 2)


def test_a_wrong_share_fails_the_cohort_and_stores_nothing(run):
    with serving(run.folder, 4) as server:
        liar, *others = play(run.devices(server, [1, 2, 3, 4]), STEPS[:4])
        play(others, ["unmask"])
        message = liar.message("unmask")
        liar.send("unmask", message[:-1] + bytes([message[-1] ^ 1]))

        eventually(lambda: outcomes(server) == {"wrong_share": 1})
    assert not list(run.folder.rglob("cohort-*"))


def test_every_repeat_gets_the_first_answer_even_after_the_round(run):
    with serving(run.folder, 3) as server:
        devices = run.devices(server, [1, 2, 3])

        def repeat_all():
            for device in devices:
                for verb, (body, first) in device.calls.items():
                    assert device.call(verb, body)[::2] == first[::2]
                if "submit" in device.calls:
                    assert device.put(4, device.masked).status == 200

        for verb in STEPS:
            play(devices, [verb])
            repeat_all()
        assert run.totals(server.next_round()) == (6, 3)
        repeat_all()


@pytest.mark.parametrize("seed", range(15))
def test_whatever_devices_do_the_sum_is_right_or_the_cohort_fails(run, hurry, seed):
    draw = random.Random(seed)
    size = draw.randint(4, 9)
    values = [draw.randrange(1000) for _ in range(size)]
    with serving(run.folder, 2, cohort_size=size) as server:
        everyone = run.devices(server, values)
        devices, gone = play(everyone, ["start"]), []
        for verb in STEPS[1:]:
            sent, must_wait = [], False
            for device in devices:
                act = draw.choices(
                    ["good", "repeat", "silent", "abort", "cut", "early"], [40, 20, 1, 1, 1, 1]
                )[0]
                message = device.message(verb)
                if act in ("good", "repeat"):
                    first = device.send(verb, message)
                    assert act == "good" or device.call(verb, message)[::2] == first[::2]
                    sent.append(device)
                    continue
                gone.append((device, verb, message))
                must_wait |= act == "silent"
                if act == "abort":
                    assert device.call("abort").status == 200
                elif act == "cut":
                    assert device.call(verb, message[:-3]).status == 400
                elif act == "early":
                    other = "sharekeys" if verb == "advertisekeys" else "advertisekeys"
                    assert device.call(other, field(3, b"")).status == 400
            if must_wait:
                hurry()
            devices = [each for each in sent if verb == "unmask" or each.wait(verb)]
            for device, missed, message in gone if sent and verb != "unmask" else ():
                assert device.call(missed, message).status == 200
        eventually(lambda: outcomes(server))

        if len(devices) < 2 * size // 3 + 1:
            assert (outcomes(server), cohorts(run.folder)) == ({"too_few": 1}, [])
            return
        included = [v for v, each in zip(values, everyone, strict=True) if "submit" in each.results]
        assert run.totals(server.next_round()) == (sum(included), len(included))
    (private,) = run.folder.glob("private/cohorts/*/*")
    keys = cohort.decode_keys(private.read_bytes())
    assert {each.position for each in keys.included}.isdisjoint(d.position for d in keys.dropped)


def test_a_named_key_takes_part_once_in_a_round_across_a_restart(run, tmp_path):
    (file := tmp_path / "keys").write_text("".join(f"key-{n} clinic-{n}\n" for n in "abcd"))
    options = {"cohort_size": 2, "api_key_file": file}
    with serving(run.folder, 4, **options) as server:
        a, b, twin, later = run.devices(
            server, [1, 2, 50, 50], ["key-a", "key-b", "key-a", "key-a"]
        )
        a.send("start")
        assert play([twin], ["start"]) == []
        a.headers, own = b.headers, a.headers
        assert a.poll("start").status == 404  # A token works with no other's key.
        a.headers = own
        play([a, b])
        eventually(lambda: cohorts(run.folder))
        assert play([later], ["start"]) == []
    with serving(run.folder, 4, **options) as server:
        again, *others = run.devices(server, [50, 3, 4], ["key-a", "key-c", "key-d"])
        assert not again.has_task
        play(others)

        assert run.totals(server.next_round()) == (10, 4)
    assert "already taken part" in twin.dismissal


@pytest.mark.slow
def test_a_kill_loses_only_unfinished_cohorts(run):
    flags = ["--goal", "6", "--cohort-size", "3", "--step-timeout", "10m"]
    with serve_command(run, *flags) as (process, url):
        server = types.SimpleNamespace(url=url)
        finished, unfinished = (play(run.devices(server, [v] * 3), STEPS[:4]) for v in (1, 1000))
        play([*finished, *unfinished[:2]], ["unmask"])
        eventually(lambda: cohorts(run.folder))
        process.send_signal(signal.SIGKILL)
    with serving(run.folder, 6, cohort_size=3) as server:
        finished[0].url = unfinished[0].url = server.url
        # Only the second may try again.
        assert [each[0].poll("submit").status for each in (finished, unfinished)] == [409, 404]
        play(run.devices(server, [10, 20, 30]))

        assert run.totals(server.next_round()) == (63, 6)


def test_a_planted_input_is_in_no_file_and_no_log(tmp_path, hurry, caplog, capfd):
    run, planted = Counting(tmp_path, bits=48), [0x5EC2E7C0FFEE, 0xBADC0DE51234]
    caplog.set_level("DEBUG")
    with serving(run.folder, 4, cohort_size=5) as server:
        devices = [
            Device(server.url, {SECURE: [v, v]}, {"update/model_weights": np.float32(1)})
            for v in planted
        ]
        devices = play([*devices, *run.devices(server, [11, 22, 33])], STEPS[:3])
        devices[1].upload_all()  # It never submits, and so its noise key is rebuilt.
        play(play([devices[0], *devices[2:]], ["submit"], hurry), ["unmask"])
        assert run.totals(server.next_round()) == (planted[0] + 66, 4)
    assert fedbeam.replay(run.folder).ok

    logs = "".join([*server.warnings, caplog.text, *capfd.readouterr()]).encode()
    everything = b"\0".join([logs, *snapshot(run.folder).values()])
    for value, device in zip(planted, devices, strict=False):
        varint = plan_pb2.SideChannel.SecureAggregand(fixed_modulus={"modulus": value})
        packed = Vector(SECURE, 2, device.moduli[SECURE]).pack(np.array([value] * 2))
        forms = [b"%d" % value, b"%x" % value, value.to_bytes(6, "little"), value.to_bytes(6)]
        forms += [varint.SerializeToString()[-7:], packed, device.masked[-8:]]
        assert [form for form in forms if form in everything] == []


def test_cohorts_grow_with_a_raised_minimum(run):
    def promises_three():
        (device,) = run.devices(server, [0])
        return device.has_task and wire.fields(wire.fields(device.task)[10]) == {1: 3}

    with serving(run.folder, 2, cohort_size=2) as server:
        fedbeam.configure(run.folder, min_clients=3)
        eventually(promises_three)
        play(run.devices(server, [1, 2, 3]))

        assert run.totals(server.next_round()) == (6, 3)
