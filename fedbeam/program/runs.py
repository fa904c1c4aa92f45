"""Keeps one run for each of a program's computations."""

import numpy as np

from fedbeam import checkpoints
from fedbeam.checkpoints import Tensors
from fedbeam.errors import PlanError, RunError
from fedbeam.ledger import commits, paths
from fedbeam.ledger.run import Run
from fedbeam.pipelines.init import import_savepoint, init_run
from fedbeam.program.fingerprint import fingerprint
from fedbeam.protos import Plan
from fedbeam.storage import Folder
from fedbeam.transforms.loading import load_plan


class Runs:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._opened: dict[str, tuple[Plan, Run]] = {}

    def open(self, name: str, plan: Plan, state: Tensors) -> Run:
        """Starts the run from `state`, unless an earlier call or process has started it."""
        known_plan, run = self._opened.get(name, (None, None))
        if run is not None and known_plan is plan:
            return run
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
                clear_secure_sums=True,  # `refuse_secure_sums` guards the rounds with devices.
            )
            run = Run.open(folder)
        self._opened[name] = plan, run
        return run


def start_from(run: Run, state: Tensors, *, discard_uploads: bool) -> None:
    """Imports the state, unless the open round already starts from it."""
    round = commits.finish_publishing(run, run.head()).round + 1
    current = checkpoints.decode(run.read(run.start(round).files[paths.SAVEPOINT]))
    if all(name in current and _same(tensor, current[name]) for name, tensor in state.items()):
        return
    if discard_uploads:
        run.folder.delete(paths.numbered(paths.UPLOADS, round))
    import_savepoint(run, checkpoints.encode(state))


def refuse_secure_sums(name: str, plan: Plan) -> None:
    if plan.phase[0].client_phase.tensorflow_spec.output_tensor_specs:
        raise PlanError(
            f"{name} promises its clients a secure sum, but fedbeam would see each input in the "
            "clear. If the devices allow that, give the context clear_secure_sums=True."
        )


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return np.array_equal(one, other) if one.dtype.hasobject else one.tobytes() == other.tobytes()
