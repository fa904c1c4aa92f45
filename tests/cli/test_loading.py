"""Python objects that a command line names. Loading them needs no TFF."""

import sys

import pytest

from fedbeam.cli.loading import load
from fedbeam.errors import FedbeamError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_can_import_its_neighbour(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/loading_neighbour.py").write_text("STEP = 2")
    (tmp_path / "app/my.py").write_text("from loading_neighbour import *\nf = lambda x: x + STEP")

    assert load("app/my.py:f")(1) == 3


def test_a_script_that_exits_is_reported_at_its_own_line(tmp_path):
    (tmp_path / "my.py").write_text("import sys\nsys.exit(0)")

    with pytest.raises(FedbeamError, match=r"my\.py, line 2: SystemExit"):
        load("my.py:train")
