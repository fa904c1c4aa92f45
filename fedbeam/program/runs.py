"""Keeps one run for each of a program's computations."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam import checkpoints
from fedbeam.checkpoints import Tensors
from fedbeam.engine.graphs.graph import data_inputs, node_name
from fedbeam.errors import RunError, UsageError
from fedbeam.protos import Plan
from fedbeam.runs import commits, paths
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import list_uploads
from fedbeam.serving.open_round import is_from_device
from fedbeam.steps.init import import_savepoint, init_run
from fedbeam.steps.tasks import load_plan
from fedbeam.storage import Folder

_GRAPHS = (
    "client_graph_bytes",
    "server_graph_bytes",
    "server_graph_prepare_bytes",
    "server_graph_result_bytes",
)
# These differ between compilations of one computation, as they hold names or random seeds.
_UNSTABLE_ATTRIBUTES = ("seed", "seed2", "shared_name", "container", "debug_name", "metadata")


class ComputationRuns:
    """A folder of runs, each named after its computation."""

    def __init__(self, folder: Folder, clear_secure_sums: bool) -> None:
        self._folder, self._clear_secure_sums = folder, clear_secure_sums
        self._opened: dict[str, tuple[Plan, Run]] = {}

    def open(self, name: str, plan: Plan, state: Tensors, *, simulated: bool) -> Run:
        """Returns a computation's run, which it starts from `state` if there is none yet."""
        if simulated and not self._clear_secure_sums and _has_secure_sums(plan):
            raise UsageError(
                f"{name} has a secure sum, and simulated clients do not speak secure aggregation. "
                "Give the context clear_secure_sums=True."
            )
        known_plan, run = self._opened.get(name, (None, None))
        if run is not None and known_plan is plan:
            return run
        folder = self._folder / name
        if folder.exists(paths.RUN):
            run = Run.open(folder)
            if _fingerprint(load_plan(run).message) != _fingerprint(plan):
                raise RunError(
                    f"{run} was started with another computation or other example selectors, and "
                    "a run has one plan. Give this computation another name, or use another run."
                )
            is_clear = run.config().settings.clear_secure_sums
            if _has_secure_sums(plan) and is_clear != self._clear_secure_sums:
                raise RunError(
                    f"{run} was started with clear_secure_sums={is_clear}. Give the context the "
                    "same, or use another run."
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
    """Makes the open round start from the state, and sets aside uploads that must not count.

    A round with devices keeps what they have sent for this very state. A simulated one keeps none.
    Importing the state is what sets the uploads aside.
    """
    round = commits.open_round(run)
    inputs, uploads = run.inputs(round), run.uploads(round)
    found, stale = set(list_uploads(uploads)), set(inputs.stale)
    not_from_devices = {path for path in found if not is_from_device(path)}
    unwanted = found | stale if simulated else not_from_devices - stale
    current = checkpoints.decode(run.read(inputs.files[paths.SAVEPOINT]))
    if not unwanted and all(n in current and _same(t, current[n]) for n, t in state.items()):
        return
    if simulated:  # Simulated clients reuse their names, so their old uploads must go.
        uploads.delete("", not_from_devices)
    import_savepoint(run, checkpoints.encode(state))


def _has_secure_sums(plan: Plan) -> bool:
    return bool(plan.phase[0].client_phase.tensorflow_spec.output_tensor_specs)


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two arrays are equal bit for bit, so that a NaN equals itself."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return np.array_equal(one, other) if one.dtype.hasobject else one.tobytes() == other.tobytes()


def _fingerprint(plan: Plan) -> collections.Counter:
    """Returns a count of each operation, with its attributes and those of its inputs.

    It tells whether two plans came from one computation, as their bytes cannot: Keras draws new
    seeds each time it builds a model, and a graph's names depend on what was traced before.
    """
    parts: collections.Counter = collections.Counter()
    for field in _GRAPHS:
        graph = tf.compat.v1.GraphDef.FromString(getattr(plan, field).value)
        for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
            parts.update((field, step) for step in _steps(nodes))
    aggregations = plan.phase[0].server_phase_v2.aggregations
    parts.update(each.SerializeToString(deterministic=True) for each in aggregations)
    return parts


def _steps(nodes: Sequence[Any]) -> Iterator[tuple]:
    described = {node.name: hash((node.op, *_attributes(node))) for node in nodes}
    for node in nodes:
        yield described[node.name], *(described.get(node_name(edge)) for edge in data_inputs(node))


def _attributes(node: Any) -> Iterator[tuple[str, bytes]]:
    if node.op == "Const" and node.name.endswith("StatelessRandomGetKeyCounter/seed"):
        return
    for name, value in sorted(node.attr.items()):
        names_function = value.HasField("func") or value.list.func
        if not (name.startswith("_") or name in _UNSTABLE_ATTRIBUTES or names_function):
            yield name, value.SerializeToString(deterministic=True)
