"""Evaluates past rounds' models by a function, or by a plan.

A plan's evaluation is one round of a scratch run that commits nothing.
"""

import dataclasses
import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedbeam import checkpoints
from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.checkpoints.tensors import model_weights, require_specs, specs_of
from fedbeam.engine.plans import Plan
from fedbeam.errors import (
    CheckpointError,
    NotReadyError,
    PlanError,
    RoundError,
    UsageError,
)
from fedbeam.formats.update import read_tensors
from fedbeam.formats.weights import to_numpy
from fedbeam.privacy.seeds import Seed
from fedbeam.runs import paths, records
from fedbeam.runs.attempts import Attempt, Partial, Shard
from fedbeam.runs.evaluations import Evaluation, write_evaluation
from fedbeam.runs.history import encode_metrics, read_savepoint
from fedbeam.runs.records import RoundInputs, StoredFile
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import list_uploads
from fedbeam.steps.round import apply, read_rejected
from fedbeam.steps.tasks import load_plan, state_files
from fedbeam.steps.weights import read_weights
from fedbeam.user_code import running_user_code

_OUTCOMES = "outcomes"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How the evaluation of one round went."""

    failures: dict[str, str]
    """The reason of each client that failed, or whose upload was rejected."""
    error: str | None = None
    """Why the round has no evaluation."""


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """The steps around the clients and the fold of one round. Each may run twice, even at once."""

    run: Run
    scratch: Run
    """A run of the evaluation plan."""
    name: str

    def prepare(self, round: int) -> RoundInputs:
        """Returns the files that the clients start from, with this round's model."""
        plan = load_plan(self.scratch)
        initial = checkpoints.decode(read_savepoint(self.scratch, 0))
        savepoint = evaluation_state(plan, initial, self.run, round)
        files = state_files(plan.prepare(savepoint, Seed.draw()))
        folder = f"{paths.numbered(paths.STATE, round)}/{records.new_id()}"
        self.scratch.folder.write_all({f"{folder}/{name}": data for name, data in files.items()})
        return RoundInputs({name: StoredFile.of(f"{folder}/{name}", files[name]) for name in files})

    def shards(self, round: int, inputs: RoundInputs) -> list[Shard]:
        """Returns the shards of the clients' uploads."""
        listing = list_uploads(self.scratch.uploads(round))
        if not listing:
            self._store_all_failed(round, self._failures(round))
            return []
        return Attempt.begin(
            self.scratch, round, paths.uploads(round), listing, inputs=inputs
        ).shards

    def finish(self, partials: Sequence[Partial]) -> None:
        """Applies a round's partials, and stores the evaluation. One bad round stops no other."""
        round = partials[0].shard.attempt.round
        failures = self._failures(round)
        try:
            outputs = apply(partials)
        except NotReadyError:
            return self._store_all_failed(round, failures | read_rejected(partials))
        except RoundError as error:
            return self._store(round, failures, str(error))
        if outputs.moved and model_weights(load_plan(self.scratch).state):
            raise PlanError(
                "The plan changes the model, so its metrics would not be the savepoint's. Give an "
                "evaluation plan, such as one compiled from TFF's build_fed_eval."
            )
        failures |= read_rejected(outputs.partials)
        evaluation = Evaluation(
            round=round,
            name=self.name,
            accepted=sum(partial.accepted for partial in outputs.partials),
            failed=len(failures),
            metrics=json.loads(bytes(outputs.files[paths.METRICS])),
            plan_sha256=self.scratch.config().task.sha256,
            evaluated_at=records.now(),
        )
        write_evaluation(self.run, evaluation)
        return self._store(round, failures, None)

    def outcome(self, round: int) -> Outcome:
        path = f"{_OUTCOMES}/{round}.json"
        return records.load(self.scratch.folder.read(path), Outcome, path)

    def count_finished(self) -> int:
        return len(list_uploads(self.scratch.folder / _OUTCOMES))

    def _failures(self, round: int) -> dict[str, str]:
        folder = self.scratch.folder / failure_notes(round)
        notes = (json.loads(folder.read(name)) for name in list_uploads(folder))
        return {note["client"]: note["reason"] for note in notes}

    def _store_all_failed(self, round: int, failures: dict[str, str]) -> None:
        client, reason = min(failures.items())
        self._store(round, failures, f"Every client failed, such as {client}: {reason}.")

    def _store(self, round: int, failures: dict[str, str], error: str | None) -> None:
        outcome = records.dump(Outcome(dict(sorted(failures.items())), error))
        self.scratch.folder.write(f"{_OUTCOMES}/{round}.json", outcome, durable=False)


def evaluate_by_function(round: int, run: Run, function: Callable, name: str) -> None:
    """Calls a user's function on a round's model, and stores the metrics that it returns."""
    weights = read_weights(run, round).arranged()
    with running_user_code(f"Evaluating round {round}"):
        metrics = function(weights)
    try:
        values = {str(key): _as_metric(value, str(key)) for key, value in metrics.items()}
    except (AttributeError, ValueError):
        raise UsageError(
            f"The function returned {textwrap.shorten(repr(metrics), 200)}. Return a dict of "
            'numbers, such as {"accuracy": 0.9}.'
        ) from None
    stored = json.loads(encode_metrics(values))
    write_evaluation(run, Evaluation(round, name, 0, 0, stored, "", records.now()))


def _as_metric(value: Any, name: str) -> np.ndarray:
    return np.array(value) if isinstance(value, str) else to_numpy(value, name)


def failure_notes(round: int) -> str:
    """Returns the folder of the scratch run in which a failing client leaves its reason."""
    return paths.numbered("failures", round)


def evaluation_state(plan: Plan, initial: Tensors, run: Run, round: int) -> bytes:
    """Returns a savepoint with that round's model, and the rest from the plan's `initial`."""
    if not plan.state:
        raise PlanError(f"{plan.name} has no state, so it takes no model. Give an evaluation plan.")
    savepoint = read_savepoint(run, round)
    trained = read_tensors(savepoint) if savepoint else {}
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
    """Returns the names to take from the trained state: the marked model, or else every array."""
    unmarked = [name for name, spec in state.items() if name in trained or spec.shape != ()]
    return model_weights(state) or unmarked or list(state)


def _misfit(state: Mapping[str, TensorSpec], model: list[str], trained: Tensors) -> str | None:
    try:
        require_specs(specs_of(trained), (state[name] for name in model))
    except CheckpointError as error:
        return str(error)
    unused = [name for name in model_weights(trained) if name not in state]
    return f"the plan has no place for {unused[0]}" if unused else None
