"""Our device, against our server."""

import concurrent.futures
import json
import socket

import pytest

import fedbeam
from fedbeam.clients.device import DeviceSession, run_device
from fedbeam.protos import plan_pb2
from fedbeam.protos.graphs_pb2 import GraphDef
from tests.serving.servers import certificates, serving
from tests.serving.wire import POPULATION
from tests.simulation.records import write_client, write_clients
from tests.support.corpus import Case, read_tensors, savepoint_path


@pytest.fixture
def run(tmp_path):
    return Case("count_sum-v2").init(tmp_path / "run", min_clients=1)


@pytest.fixture
def data(tmp_path):
    write_client(path := tmp_path / "a=b.tfrecord.gz", [{"count": [2]}], "GZIP")
    return path


@pytest.mark.parametrize(
    "name", ["federated_select-v1", "secure_sums-v1", "secure_sums-v2", "empty_state-v2"]
)
def test_devices_reproduce_the_corpus_over_http(tmp_path, name):
    case = Case(name)
    run = case.init(tmp_path / "run")
    for number in (1, 2, 3):
        recorded = case.folder / f"round-{number}"
        clients = json.loads((recorded / "examples.json").read_text())

        with serving(run, len(clients)) as server:
            for file in write_clients(tmp_path / str(number), clients).iterdir():
                assert run_device(server.url, POPULATION, file, 1, clear_secure_sums=True) == 1
            server.next_round()

        case.assert_close(
            read_tensors(savepoint_path(run, number)), read_tensors(recorded / "savepoint.ckpt")
        )


def with_side_channels_renamed(plan, prefix):
    def renamed(name):
        return name.replace("sidechannel_", prefix)

    graph = GraphDef.FromString(plan.client_graph_bytes.value)
    for node in graph.node:
        node.name, node.input[:] = renamed(node.name), map(renamed, list(node.input))
    plan.client_graph_bytes.value = graph.SerializeToString()
    for output in plan.phase[0].client_phase.tensorflow_spec.output_tensor_specs:
        output.name = renamed(output.name)
    channels = plan.phase[0].server_phase.read_aggregated_update.side_channel_tensors
    for name in list(channels):
        channels[renamed(name)].CopyFrom(channels[name])
        del channels[name]
    return plan


@pytest.mark.parametrize("prefix", ["masked_", "update/"])
def test_a_side_channel_may_have_any_name(tmp_path, prefix):
    case = Case("secure_sums-v1")
    plan = plan_pb2.Plan.FromString((case.folder / "plan.pb").read_bytes())
    plan = with_side_channels_renamed(plan, prefix).SerializeToString()
    served, simulated = (case.init(tmp_path / name, plan=plan) for name in ("served", "simulated"))
    clients = json.loads((case.folder / "round-1" / "examples.json").read_text())
    folder = write_clients(tmp_path / "data", clients)

    fedbeam.simulate(simulated, folder, len(clients))
    with serving(served, len(clients)) as server:
        for file in folder.iterdir():
            run_device(server.url, POPULATION, file, rounds=1, clear_secure_sums=True)
        server.next_round()

    for run in (served, simulated):
        recorded = read_tensors(case.folder / "round-1" / "savepoint.ckpt")
        case.assert_close(read_tensors(savepoint_path(run, 1)), recorded)


def test_a_device_takes_part_once_in_a_round(run, data, monkeypatch):
    declined, decline = concurrent.futures.Future(), DeviceSession.decline
    monkeypatch.setattr(
        DeviceSession,
        "decline",
        lambda *given: (decline(*given), declined.done() or declined.set_result(1)),
    )
    # The server stops first, so that after a failure the device gives up and the pool can close.
    with concurrent.futures.ThreadPoolExecutor() as pool, serving(run, goal=2) as server:
        eager = pool.submit(run_device, server.url, POPULATION, data, 2, patience=1)
        declined.result(120)

        assert len(list(run.glob("uploads/000001/*"))) == 1
        assert (run_device(server.url, POPULATION, data, 2), eager.result(120)) == (2, 2)
        assert [server.next_round().accepted for _ in range(2)] == [2, 2]


def test_a_device_that_is_asked_for_no_rounds_sends_nothing(run, data):
    with serving(run, goal=2) as server:
        assert run_device(server.url, POPULATION, data, rounds=0) == 0


def test_the_command_takes_part_over_tls_with_a_key(cli, run, data, tmp_path):
    authority, certfile, keyfile = certificates(tmp_path)
    (key := tmp_path / "api-key").write_bytes(b"key\r\n")

    with serving(run, 1, certfile=certfile, keyfile=keyfile, api_key="key") as server:
        command = ["client", "--server", server.url, "--population", POPULATION, "--rounds", 1]
        command += ["--data", data]
        untrusting = cli(*command, "--api-key-file", key)
        keyless = cli(*command, "--cafile", authority)
        finished = cli(*command, "--cafile", authority, "--api-key-file", key)
        server.next_round()

    assert (untrusting.status, keyless.status, finished.status) == (1, 1, 0)
    assert "--cafile" in untrusting.err
    assert "--api-key-file" in keyless.err
    assert fedbeam.run_round(run, 1).accepted == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data {data} --population other", "Check --population"),
        ("--data app:/other={data}", "Add --data app:/"),
        ("--data {run}/run.json", "not a TFRecord file"),
        ("--data {data} {run}/run.json", "Give one file for each collection"),
        ("--data {wrong}", "cannot use this device's examples"),
        ("--data {data} --server localhost", "no base URL"),
        ("--data {data} --server http://localhost:{deaf} --patience 0", "Cannot connect"),
    ],
)
def test_a_mistake_is_explained(cli, run, data, tmp_path, flags, words):
    write_client(wrong := tmp_path / "wrong.tfrecord", [{"count": ["two"]}])
    with serving(run, goal=1) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        flags = flags.format(data=data, run=run, wrong=wrong, deaf=deaf.getsockname()[1]).split()

        finished = cli("client", "--server", server.url, "--population", POPULATION, *flags)

    assert finished.status in (1, 2)
    assert words in finished.err
    assert not list(run.glob("uploads/*/*"))
