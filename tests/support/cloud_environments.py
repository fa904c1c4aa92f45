"""Python environments of their own, filled from the package registry."""

import pathlib
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[2]


def uv(*arguments):
    command = [pathlib.Path(sys.executable).with_name("uv"), "--quiet", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def new_environment(folder, *requirements):
    """Returns its interpreter."""
    uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--python", python := folder / "bin" / "python", *requirements)
    return python
