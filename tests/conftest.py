import gc
import importlib.util
import os
import pathlib
import signal
import sys
import tempfile

import hypothesis
import pytest

# Keep every Google library from looking for credentials or a metadata server.
os.environ.update(NO_GCE_CHECK="true", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
os.environ.update(AWS_EC2_METADATA_DISABLED="true")
# Where `fedbeam client` remembers its rounds.
_STATE = tempfile.TemporaryDirectory()
os.environ["XDG_STATE_HOME"] = _STATE.name
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_UPDATE_CHECK="1")

# A background job inherits ignoring SIGINT, by which tests and TFF stop their children.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

HAS_TFF = importlib.util.find_spec("tensorflow_federated") is not None
TFF_FOLDERS = [pathlib.Path(__file__).with_name(name) for name in ("compiler", "program")]

HAS_FRAMEWORKS = all(map(importlib.util.find_spec, ["torch", "jax", "peft", "flwr"]))
FRAMEWORKS = pathlib.Path(__file__).with_name("frameworks")

# Their modules import those libraries as they load.
collect_ignore = [] if HAS_TFF else [str(folder) for folder in TFF_FOLDERS]
collect_ignore += [] if HAS_FRAMEWORKS else [str(FRAMEWORKS)]


def pytest_itemcollected(item):
    """Adds the markers by which `make test` picks each test's environment."""
    if any(item.path.is_relative_to(folder) for folder in TFF_FOLDERS):
        item.add_marker(pytest.mark.tff)
    if item.path.is_relative_to(FRAMEWORKS):
        item.add_marker(pytest.mark.slow)
    if item.path.name.startswith("test_corpus"):
        item.add_marker(pytest.mark.both)
    if item.get_closest_marker("tff") and not HAS_TFF:
        item.add_marker(pytest.mark.skip(reason="needs TFF: run it in .venv-tff"))


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit status and output."""
    from fedbeam.cli import run
    from tests.support.commands import Finished

    def call(*arguments):
        capsys.readouterr()
        try:
            status = run([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return Finished(status, *capsys.readouterr())

    return call


def pytest_unconfigure():
    """Stops the worker of TFF's default runtime, which TFF itself would leave running."""
    if "tensorflow_federated" in sys.modules:
        sys.modules["tensorflow_federated"].test.set_no_default_context()
        gc.collect()
