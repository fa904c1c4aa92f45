"""The locks agree with setup.py and with each other. `make lock` mends them."""

import pathlib
import runpy
import subprocess

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = pathlib.Path(__file__).parents[2]
each_lock = pytest.mark.parametrize(
    "lock", ["requirements.txt", "lock/current.txt", "lock/tff.txt", "lock/models.txt"]
)


def pins(lock):
    """Returns each (name, version). A line with an option or a URL raises."""
    requirements = map(Requirement, (ROOT / lock).read_text().splitlines())
    return {(each.name, str(each.specifier).split("==")[1]) for each in requirements}


@each_lock
def test_a_lock_pins_every_dependency_within_its_range(lock, monkeypatch):
    declared = {}
    monkeypatch.setattr("setuptools.setup", declared.update)
    runpy.run_path(str(ROOT / "setup.py"))

    extras = {} if lock == "lock/models.txt" else declared["extras_require"]
    for ranges in (declared["install_requires"], *extras.values()):
        for wanted in map(Requirement, ranges):
            versions = [v for name, v in pins(lock) if name == canonicalize_name(wanted.name)]
            assert versions and all(version in wanted.specifier for version in versions), wanted


def test_the_runtime_lock_has_no_tools_and_no_release_candidates():
    runtime = dict(pins("requirements.txt"))

    assert not runtime.keys() & {"atheris", "moto", "mypy", "playwright", "pytest", "ruff", "uv"}
    assert [name for name, version in runtime.items() if "rc" in version] == []


def test_tff_is_tested_on_the_versions_that_users_get():
    assert pins("requirements.txt") <= pins("lock/tff.txt")


def test_make_says_what_to_do_where_tff_cannot_be_installed():
    command = [
        "make",
        "--no-print-directory",
        "--old-file=.venv/ready",
        "setup",
        "TFF_PYTHON=false",
    ]

    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    (line,) = done.stdout.splitlines()
    assert (done.returncode, "set TFF_PYTHON" in line) == (0, True)
