import os

import hypothesis
import pytest

# Keep every Google library from looking for credentials or a metadata server.
os.environ.update(NO_GCE_CHECK="true", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
os.environ.update(AWS_EC2_METADATA_DISABLED="true")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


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
