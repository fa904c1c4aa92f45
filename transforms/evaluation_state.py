"""Puts a trained model into the state of an evaluation plan."""

from collections.abc import Mapping

from fedbeam import checkpoints
from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.checkpoints.tensors import model_weights
from fedbeam.engine.plan import Plan
from fedbeam.errors import CheckpointError, PlanError, UsageError
from fedbeam.runs.history import read_savepoint
from fedbeam.runs.run import Run


def evaluation_state(plan: Plan, initial: Tensors, run: Run, round: int) -> bytes:
    """The model of that round, and the rest, such as running totals, from the plan's `initial`."""
    if not plan.state:
        raise PlanError(f"{plan.name} has no state, so it takes no model. Give an evaluation plan.")
    savepoint = read_savepoint(run, round)
    trained = checkpoints.decode(savepoint) if savepoint else {}
    model = _model_names(plan.state, trained)
    if misfit := _misfit(plan.state, model, trained):
        raise CheckpointError(
            f"The model of round {round} of {run} does not fit the evaluation plan: {misfit}. "
            "Compile the evaluation from the model that the run trains."
        )
    state = {**trained, **initial, **{name: trained[name] for name in model}}
    if missing := [name for name in plan.state if name not in state]:
        raise UsageError(
            f"{plan.name} has state beside the model, such as {missing[0]}. "
            "Give the plan's own initial checkpoint with --checkpoint."
        )
    return checkpoints.encode({name: state[name] for name in plan.state})


def _model_names(state: Mapping[str, TensorSpec], trained: Tensors) -> list[str]:
    """Where no model is marked, no array may quietly keep its initial value."""
    unmarked = [name for name, spec in state.items() if name in trained or spec.shape != ()]
    return model_weights(state) or unmarked or list(state)


def _misfit(state: Mapping[str, TensorSpec], model: list[str], trained: Tensors) -> str | None:
    for name in model:
        if name not in trained:
            return f"{name} is missing"
        found = TensorSpec(name, trained[name].dtype, trained[name].shape)
        if not state[name].admits(found):
            return f"{name} is {found.type}; the plan needs {state[name].type}"
    unused = [name for name in model_weights(trained) if name not in state]
    return f"the plan has no place for {unused[0]}" if unused else None
