import types

import pytest

from fedbeam.serving.protocols import secure, secure_cohorts


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    """Stops the cohorts' clock. Calling the fixture lets every wait that is under way run out."""
    time = types.SimpleNamespace(now=0)
    monkeypatch.setattr(secure_cohorts, "clock", lambda: time.now)
    monkeypatch.setattr(secure_cohorts, "_TICK_SECONDS", 0.003)
    monkeypatch.setattr(secure, "POLL_SECONDS", 0.02)

    def let_a_deadline_pass():
        time.now += 60

    return let_a_deadline_pass
