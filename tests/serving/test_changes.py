"""`configure` beside a running server."""

import json

import fedbeam
from tests.serving.servers import put, serving, weights_of
from tests.serving.wire import request
from tests.support.model_runs import ModelRun, floats


def put_when_open(server, client, value):
    """The server closes its round for a moment, as it takes a change up."""
    while put(server, client, weights_of(value)).status != 201:
        pass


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
        while json.loads(request("GET", f"{server.url}/v1/config").body).get("config") != {
            "epochs": 3
        }:
            pass
        put_when_open(server, "a", 1)
        put_when_open(server, "b", 3)

        assert server.next_round().accepted == 2
    assert run.weights["w"].tolist() == [2, 2]
