import itertools

import pytest

from tests.support.model_runs import ModelRun


@pytest.fixture
def start(tmp_path):
    """Starts model runs, each in a folder of its own."""
    numbers = itertools.count()
    return lambda model, **settings: ModelRun(tmp_path / f"run{next(numbers)}", model, **settings)
