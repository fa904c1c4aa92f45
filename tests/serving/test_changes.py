"""`configure` beside a running server."""

import fedbeam
from tests.serving.servers import eventually, put, serving, weights_of
from tests.serving.wire import Device, request
from tests.support.model_runs import ModelRun, floats
from tests.support.plans import sum_run


def put_when_open(server, client, value):
    """The server closes its round for a moment, as it takes a change up."""
    eventually(lambda: put(server, client, weights_of(value)).status == 201)


def test_an_upload_still_counts_after_a_change_that_only_the_server_sees(tmp_path):
    run = ModelRun(tmp_path, {"w": floats(0, 0)})
    with serving(run.folder, goal=2) as server:
        put_when_open(server, "a", 1)
        fedbeam.configure(run.folder, learning_rate=2, min_clients=3)
        put_when_open(server, "b", 2)
        put_when_open(server, "c", 3)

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
