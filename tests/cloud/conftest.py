import secrets
import socket

import pytest

from tests.support import cloud, cloud_dataflow, cloud_runs


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Stops, and fails, a test whose own process looks up any other host."""
    look_up, strangers = socket.getaddrinfo, []

    def guarded(host, *arguments, **options):
        if host not in (None, "localhost", "127.0.0.1", "::1"):
            strangers.append(host)
            raise socket.gaierror(f"{host} is not loopback")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not strangers


@pytest.fixture(scope="session")
def gcs():
    with cloud.fake_gcs() as store:
        yield store


@pytest.fixture(scope="session")
def s3():
    with cloud.fake_s3() as store:
        yield store


@pytest.fixture(scope="session")
def minio():
    with cloud.minio() as store:
        yield store


@pytest.fixture(scope="session")
def seaweedfs():
    with cloud.seaweedfs() as store:
        yield store


@pytest.fixture(params=["gcs", "s3", "minio", pytest.param("seaweedfs", marks=pytest.mark.slow)])
def any_store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["gcs", "s3"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def name():
    """A folder's name that no other test has."""
    return f"run-{secrets.token_hex(4)}"


@pytest.fixture(scope="session")
def expected(tmp_path_factory):
    return cloud_runs.expected_savepoint(tmp_path_factory.mktemp("expected"))


@pytest.fixture
def dataflow(tmp_path):
    with cloud_dataflow.fake_dataflow(tmp_path / "staging") as server:
        yield server
