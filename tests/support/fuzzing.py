"""Runs a fuzzer, from the command line or briefly within a test."""

import importlib.util
import os
import pathlib
import resource
import subprocess
import sys
import tempfile

import psutil
import pytest


def fuzz(name, read, seeds, spare_bytes=512 << 20):
    """Calls `read` with mutations of the seeds, under the libFuzzer flags of this process."""
    import atheris

    folder = pathlib.Path(tempfile.gettempdir()) / name
    folder.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / f"seed-{number}").write_bytes(seed)
    limits = ["-timeout=20", "-rss_limit_mb=0", "-max_len=2000"]
    atheris.Setup([*sys.argv, *limits, f"-artifact_prefix={folder}/", str(folder)], read)
    # A large allocation then raises MemoryError. The fuzzing process itself grows as it runs.
    most = psutil.Process().memory_info().data + spare_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    atheris.Fuzz()


def assert_survives(module, runs, folder):
    if not importlib.util.find_spec("atheris"):
        pytest.skip("atheris is not installed")
    done = subprocess.run(
        [sys.executable, "-m", module, "-seed=1", f"-runs={runs}"],
        cwd=pathlib.Path(__file__).parents[2],
        env={**os.environ, "TMPDIR": str(folder)},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr[-3000:]
    assert f"Done {runs}" in done.stderr
