"""Runs the installed command, as a user would."""

import dataclasses
import pathlib
import subprocess
import sys

FEDBEAM = str(pathlib.Path(sys.executable).with_name("fedbeam"))


@dataclasses.dataclass
class Finished:
    status: int
    out: str
    err: str


def fedbeam_command(*arguments, **options):
    done = subprocess.run(
        [FEDBEAM, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    return Finished(done.returncode, done.stdout, done.stderr)
