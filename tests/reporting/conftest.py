import shutil

import pytest

import fedbeam
from fedbeam.storage import open_folder
from tests.reporting.histories import HOSTILE
from tests.support import faults
from tests.support.corpus import Case, snapshot


@pytest.fixture(scope="package")
def trained(tmp_path_factory):
    """Three rounds of FedAvg. The last has every kind of upload, and the open round has two."""
    case = Case("fedavg_momentum-v2")
    run = case.train(tmp_path_factory.mktemp("trained") / "run", rounds=2)
    uploads = case.upload(run, 3)
    for name in HOSTILE:
        (uploads / name).write_bytes(b"")
    (uploads / "cut.ckpt").write_bytes(b"cut")
    shutil.copy(uploads / "client-0.ckpt", uploads / "client-0.ckpt.gz")
    fedbeam.run_round(run, exclude=["client-3"])
    (uploads / "straggler.ckpt").write_bytes(b"")
    (waiting := run / "uploads" / "000004").mkdir()
    for name in ("a.ckpt", "a.ckpt.gz", "b.ckpt", "_SUCCESS"):
        (waiting / name).write_bytes(b"")
    return run


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Copies a folder into object storage, and returns its URL."""
    monkeypatch.setattr(faults.FaultyFileSystem, "fault", faults.Fault())
    root = open_folder(f"faulty://{tmp_path.name}")

    def copy(folder):
        (root / folder.name).write_all(snapshot(folder))
        return f"faulty://{tmp_path.name}/{folder.name}"

    yield copy
    faults.FaultyFileSystem.fault.at = None
    root.delete("")
