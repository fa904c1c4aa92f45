"""Keeps one run for each of a program's computations."""

import numpy as np

from fedbeam import checkpoints
from fedbeam.checkpoints import Tensors
from fedbeam.errors import PlanError, RunError
from fedbeam.program.fingerprint import fingerprint
from fedbeam.protos import Plan
from fedbeam.runs import commits, paths
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import list_uploads
from fedbeam.serving.open_round import is_from_device
from fedbeam.steps.init import import_savepoint, init_run
from fedbeam.steps.tasks import load_plan
from fedbeam.storage import Folder


class Runs:
    def __init__(self, folder: Folder, clear_secure_sums: bool) -> None:
        self._folder, self._clear_secure_sums = folder, clear_secure_sums
        self._opened: dict[str, tuple[Plan, Run]] = {}

    def open(self, name: str, plan: Plan, state: Tensors) -> Run:
        """Starts the run from `state`, unless an earlier call or process has started it."""
        known_plan, run = self._opened.get(name, (None, None))
        if run is not None and known_plan is plan:
            return run
        if not self._clear_secure_sums:
            _refuse_secure_sums(name, plan)
        folder = self._folder / name
        if folder.exists(paths.RUN):
            run = Run.open(folder)
            if fingerprint(load_plan(run).message) != fingerprint(plan):
                raise RunError(
                    f"{run} was started with another computation or other example selectors, and "
                    "a run has one plan. Give this computation another name, or use another run."
                )
        else:
            init_run(
                folder,
                plan=plan,
                checkpoint=checkpoints.encode(state),
                min_clients=1,  # Each call says how many clients its round needs.
                clear_secure_sums=self._clear_secure_sums,
            )
            run = Run.open(folder)
        self._opened[name] = plan, run
        return run


def start_from(run: Run, state: Tensors, *, simulated: bool) -> None:
    """Makes the open round start from the state, with no uploads but those that it should count.

    Those are what devices have sent for this state, and only if the round is one with devices.
    An import sets all uploads aside.
    """
    round = commits.open_round(run)
    start, uploads = run.inputs(round), paths.uploads(round)
    found, stale = set(list_uploads(run.folder / uploads)), set(start.stale)
    not_from_devices = {path for path in found if not is_from_device(path)}
    unwanted = found | stale if simulated else not_from_devices - stale
    current = checkpoints.decode(run.read(start.files[paths.SAVEPOINT]))
    if not unwanted and all(n in current and _same(t, current[n]) for n, t in state.items()):
        return
    if simulated:  # A simulated client keeps its name, so its old upload would stand in its way.
        run.folder.delete(uploads, not_from_devices)
    import_savepoint(run, checkpoints.encode(state))


def _refuse_secure_sums(name: str, plan: Plan) -> None:
    if plan.phase[0].client_phase.tensorflow_spec.output_tensor_specs:
        raise PlanError(
            f"{name} promises its clients a secure sum, but fedbeam would see each input in the "
            "clear. If the clients allow that, as simulated ones do, give the context "
            "clear_secure_sums=True."
        )


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return np.array_equal(one, other) if one.dtype.hasobject else one.tobytes() == other.tobytes()
