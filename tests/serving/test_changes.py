"""`configure` beside a running server."""

import contextlib

import fedbeam
from tests.serving.servers import eventually, put, serving, weights_of
from tests.serving.wire import Device, connect, request, text
from tests.support.corpus import Case
from tests.support.model_runs import ModelRun, floats, saved
from tests.support.plans import sum_run


def put_when_open(server, client, value):
    """The server closes its round for a moment, as it takes a change up."""
    eventually(lambda: put(server, client, weights_of(value)).status == 201)


def test_an_upload_still_counts_after_a_change_that_only_the_server_sees(tmp_path):
    run = ModelRun(tmp_path, {"w": floats(0, 0)})
    with serving(run.folder, goal=2) as server:
        assert put(server, "a", weights_of(1)).status == 201
        with contextlib.closing(connect(server.url)) as slow:
            upload = weights_of(2)
            slow.request(
                "PUT", "/v1/rounds/1/uploads/b", upload[:-1], {"Content-Length": len(upload)}
            )
            fedbeam.configure(run.folder, learning_rate=2, min_clients=3, unweighted=True)
            eventually(lambda: put(server, "c", saved({"w": floats(3, 3)})).status == 201)
            slow.send(upload[-1:])
            assert slow.getresponse().status == 201

        assert server.next_round().accepted == 3
    assert run.weights["w"].tolist() == [4, 4]


def test_after_a_new_client_config_the_same_clients_upload_again(tmp_path):
    run = ModelRun(tmp_path, {"w": floats(0, 0)})
    with serving(run.folder, goal=2) as server:
        put_when_open(server, "a", 100)
        fedbeam.configure(run.folder, client_config={"epochs": 3})
        eventually(lambda: b'"epochs":3' in request("GET", f"{server.url}/v1/config").body)
        put_when_open(server, "a", 1)
        put_when_open(server, "b", 3)

        assert server.next_round().accepted == 2
    assert run.weights["w"].tolist() == [2, 2]


def test_a_device_that_trained_on_replaced_files_is_turned_away(tmp_path):
    run = sum_run(tmp_path)
    with serving(run.folder, goal=1) as server:
        before = Device(server.url).ready(run.encode(100))
        fedbeam.configure(run.folder, set={"server/sum": 1})

        assert before.submit().status != 200
        after = Device(server.url)
        eventually(lambda: after.ask() and after.aggregation != before.aggregation)
        Device(server.url).ready(run.encode(2)).submit()
        assert server.next_round().metrics == {"server/sum": 2}


def test_devices_get_a_replaced_plan_and_only_its_uploads_count(tmp_path):
    old, new = Case("fedavg_momentum-v2"), Case("fedavg_momentum-v1")
    run = old.init(tmp_path / "run", min_clients=1)

    def take_part(case):
        device = Device(server.url).ready((case.updates(1) / "client-0.ckpt").read_bytes())
        plan = request("GET", text(device.task, 4, 1))
        assert device.submit().status == 200
        return plan

    with serving(run, goal=2) as server:
        before = take_part(old)
        (first := Device(server.url)).ask()
        fedbeam.configure(run, plan=new.folder / "plan.pb")
        eventually(lambda: (d := Device(server.url)).ask() and d.aggregation != first.aggregation)
        after, _ = take_part(new), take_part(new)

        assert server.next_round().commit.counts.listed == 2
    assert [each.headers["Fedbeam-Phase"] for each in (before, after)] == ["v2", "v1"]
    assert after.body == (run / "clients" / "plan.pb").read_bytes()
