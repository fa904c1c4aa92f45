import subprocess
import sys

import pytest

import fedbeam
from tests.support.pages import ROOT, examples


@pytest.mark.parametrize(("page", "rounds"), [("models", 10), ("flower", 3)])
def test_the_pages_program_trains(tmp_path, page, rounds):
    blocks = examples(ROOT / "docs" / f"{page}.md")
    (program,) = (block for language, block in blocks if language == "python")

    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)

    assert (done.returncode, done.stderr) == (0, b"")
    status = fedbeam.status(*tmp_path.glob("runs/*"))
    assert status.round == rounds
    assert all(each.metrics["loss"] < 0.01 for each in status.evaluations[-1:])
