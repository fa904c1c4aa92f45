"""Takes the model out of a round's savepoint, for a plan or a model run alike."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from fedbeam.checkpoints.tensors import model_weights
from fedbeam.errors import RunError
from fedbeam.formats import safetensors
from fedbeam.formats.update import read_tensors
from fedbeam.formats.weights import Structure, Weights, arrange
from fedbeam.runs.history import read_savepoint
from fedbeam.runs.run import Run
from fedbeam.steps.tasks import load_model, load_plan, make_optimizer


@dataclasses.dataclass(frozen=True)
class RoundWeights:
    """The model after one round. Its arrays may not be writable."""

    tensors: dict[str, np.ndarray]
    """In the model's order."""
    file_names: list[str]
    """What an export calls them."""
    structure: Structure
    metadata: dict[str, str]
    may_hold_seed: bool = False
    """Whether these are all the numbers of a state that holds a noise seed."""

    def arranged(self) -> Weights:
        """Returns copies, in the form that the model was given in. A plan's is a list."""
        return arrange(self.tensors, self.structure)


def read_weights(run: Run, round: int) -> RoundWeights:
    """Returns a round's model, as the plan or settings of that round define it."""
    savepoint, config = read_savepoint(run, round), run.commit(round).config
    if settings := config.settings.model:
        model = load_model(run)
        tensors = safetensors.decode(make_optimizer(model, settings).export(savepoint)).tensors()
        return RoundWeights(tensors, list(tensors), model.structure, model.metadata)
    plan, tensors = load_plan(run, config), read_tensors(savepoint) if savepoint else {}
    state = [name for name in plan.state if name in tensors]
    marked = model_weights(state)
    names = _in_model_order(marked or [name for name in state if tensors[name].dtype.kind != "O"])
    if not names:
        raise RunError(
            f"The plan of {run} keeps no numbers in its state, so there is no model to take. "
            "For its results, see `fedbeam status --csv`."
        )
    digits = max(len(str(len(names))), 3)
    file_names = [f"{at:0{digits}d}_{_label(name)}" for at, name in enumerate(names)]
    has_seed = not marked and plan.keeps_seed_in_state
    return RoundWeights({name: tensors[name] for name in names}, file_names, names, {}, has_seed)


def _in_model_order(names: Iterable[str]) -> list[str]:
    """Returns the names with positions in numeric order, and named fields in the plan's."""
    seen: dict[tuple[str, ...], int] = {}

    def place(name: str) -> list[tuple[bool, int]]:
        parts = tuple(name.split("/"))
        return [
            (
                part == "non_trainable",
                int(part) if part.isdecimal() else seen.setdefault(parts[: depth + 1], len(seen)),
            )
            for depth, part in enumerate(parts)
        ]

    return sorted(names, key=place)


def _label(name: str) -> str:
    return name.rpartition("model_weights/")[2].removeprefix("server/").replace("/", "_")
