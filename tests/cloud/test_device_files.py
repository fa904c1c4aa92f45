"""A server's keys, and a device's key and examples, may lie in a bucket."""

import json

import fedbeam
from tests.serving.servers import serving
from tests.serving.wire import POPULATION
from tests.simulation.records import write_clients
from tests.support.corpus import Case


def test_storage_options_reach_the_key_file_and_the_examples(minio, name, tmp_path, monkeypatch):
    # A read without the options is then refused here, and never leaves this machine.
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    case, folder = Case("count_sum-v2"), minio.folder(name)
    clients = json.loads((case.folder / "round-1" / "examples.json").read_text())
    examples = min(write_clients(tmp_path / "data", clients).iterdir())
    folder.write_all({"key": b"hunter5", "examples": examples.read_bytes()})
    given = {"api_key_file": folder.locate("key"), "storage_options": minio.options}

    with serving(case.init(tmp_path / "run", min_clients=1), 1, **given) as server:
        assert fedbeam.run_device(server.url, POPULATION, folder.locate("examples"), 1, **given)
        assert server.next_round().accepted == 1
