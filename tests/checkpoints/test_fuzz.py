import importlib.util
import os
import pathlib
import subprocess
import sys

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="atheris is not installed")
def test_a_short_seeded_fuzz_finds_only_rejections(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.checkpoints.fuzz", "-seed=1", "-runs=30000"],
        cwd=pathlib.Path(__file__).parents[2],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr[-3000:]
    assert "Done 30000" in done.stderr
