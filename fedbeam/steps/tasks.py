"""Carries plans and states between the ledger's files and the engine's values."""

import dataclasses
import platform
import threading

import numpy as np

import fedbeam
from fedbeam import checkpoints
from fedbeam.engine.aggregation import Aggregation
from fedbeam.engine.plan import Plan
from fedbeam.engine.server import State
from fedbeam.runs import paths
from fedbeam.runs.records import Files
from fedbeam.runs.run import Run

_MAX_WARM_PLANS = 4
_warm_plans: dict[tuple[str, str], Plan] = {}
_lock = threading.Lock()


def load_plan(run: Run) -> Plan:
    """Each process reads and analyses a plan once."""
    key = (run.config().plan.sha256, run.config().settings.phase)
    with _lock:
        plan = _warm_plans.pop(key, None) or Plan(run.read_plan(), key[1], f"The plan of {run}")
        _warm_plans[key] = plan
        if len(_warm_plans) > _MAX_WARM_PLANS:
            del _warm_plans[next(iter(_warm_plans))]
        return plan


def load_aggregation(run: Run, start: Files) -> Aggregation:
    """The plan's aggregation and the run's settings, for a round that starts from these files."""
    settings = run.config().settings
    aggregation = dataclasses.replace(
        load_plan(run).aggregation,
        wrap_integers=settings.wrap_integers,
        max_upload_bytes=settings.max_upload_bytes,
    )
    if not aggregation.needs_state:
        return aggregation
    file = start.get(paths.INTERMEDIATE)
    return aggregation.with_state(checkpoints.decode(run.read(file)) if file else {})


def state_files(state: State) -> dict[str, bytes]:
    files = {
        paths.SAVEPOINT: state.savepoint,
        paths.CLIENT_INIT: state.client_init,
        paths.INTERMEDIATE: state.intermediate,
    }
    for served_at, slices in state.slices.items():
        files |= {paths.slice_name(served_at, key): data for key, data in enumerate(slices)}
    return {name: data for name, data in files.items() if data is not None}


def library_versions() -> dict[str, str]:
    """Those that a round's arithmetic depends on."""
    from fedbeam.compat.tensorflow import arithmetic_settings

    return {
        "fedbeam": fedbeam.__version__,
        **arithmetic_settings(),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "machine": platform.machine(),
    }
