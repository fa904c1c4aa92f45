"""Evaluates past rounds' models, each as one round of a scratch run that commits nothing."""

import dataclasses
import json
from collections.abc import Iterable

from fedbeam import checkpoints
from fedbeam.checkpoints.tensors import model_weights
from fedbeam.clients.population import Client
from fedbeam.engine import server
from fedbeam.errors import NotReadyError, PlanError, RoundError
from fedbeam.privacy.seeds import Seed
from fedbeam.runs import paths, records
from fedbeam.runs.attempts import Attempt
from fedbeam.runs.evaluations import Evaluation, write_evaluation
from fedbeam.runs.history import read_savepoint
from fedbeam.runs.records import RoundInputs, StoredFile
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import cut_into_shards, list_uploads
from fedbeam.steps import folding, stepping
from fedbeam.steps.tasks import load_plan, state_files
from fedbeam.storage import Folder
from fedbeam.transforms.evaluation_state import evaluation_state
from fedbeam.transforms.simulate import Failure, SimulatedRound

_OUTCOMES = "outcomes"


@dataclasses.dataclass(frozen=True)
class Outcome:
    failures: list[Failure]
    error: str | None = None
    """Why the round has no evaluation."""


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """The steps for one round. Each may run twice, even at once."""

    run: Run
    scratch: Run
    """A run of the evaluation plan."""
    data: Folder
    name: str

    def prepare(self, round: int) -> RoundInputs:
        plan = load_plan(self.scratch)
        initial = checkpoints.decode(read_savepoint(self.scratch, 0))
        savepoint = evaluation_state(plan, initial, self.run, round)
        files = state_files(server.prepare(plan, savepoint, Seed.draw()))
        folder = f"{paths.numbered(paths.STATE, round)}/{records.new_id()}"
        self.scratch.folder.write_all({f"{folder}/{name}": data for name, data in files.items()})
        return RoundInputs({name: StoredFile.of(f"{folder}/{name}", files[name]) for name in files})

    def run_clients(self, round: int, start: RoundInputs, clients: Iterable[Client]) -> None:
        simulated = SimulatedRound(self.scratch, round, start.files, self.data, _failures(round))
        for client in clients:
            simulated.run_client(client)

    def finish(self, round: int, start: RoundInputs) -> None:
        """Aggregates the uploads, and stores the evaluation. One bad round stops no other."""
        folder = self.scratch.folder / _failures(round)
        failures = [records.load(folder.read(note), Failure, note) for note in list_uploads(folder)]
        error = None
        try:
            write_evaluation(self.run, self._aggregate(round, start, failures))
        except (NotReadyError, RoundError) as failure:
            error = str(failure)
        outcome = Outcome(sorted(failures, key=lambda failure: failure.client), error)
        self.scratch.folder.write(_outcome(round), records.dump(outcome), durable=False)

    def outcome(self, round: int) -> Outcome:
        return records.load(self.scratch.folder.read(path := _outcome(round)), Outcome, path)

    def finished_rounds(self) -> int:
        return len(list_uploads(self.scratch.folder / _OUTCOMES))

    def _aggregate(self, round: int, start: RoundInputs, failures: list[Failure]) -> Evaluation:
        """Adds the clients whose upload is rejected to `failures`."""
        source = paths.uploads(round)
        shards = cut_into_shards(list_uploads(self.scratch.folder / source), (), None)
        attempt = Attempt.begin(self.scratch, round, start, source, shards)
        partials = [folding.fold_shard(attempt, shard) for shard in attempt.shards]
        failures += [Failure(*each) for each in stepping.read_rejected(attempt, partials).items()]
        if not any(partial.accepted for partial in partials):
            first = min(failures, key=lambda failure: failure.client)
            raise RoundError(f"Every client failed, such as {first.client}: {first.reason}.")
        stepped = stepping.step(attempt, partials)
        if stepped.moved and model_weights(load_plan(self.scratch).state):
            raise PlanError(
                "The plan changes the model, so its metrics would not be the savepoint's. Give an "
                "evaluation plan, such as one compiled from TFF's build_fed_eval."
            )
        accepted = sum(partial.accepted for partial in stepped.partials)
        return Evaluation(
            round=round,
            name=self.name,
            accepted=accepted,
            failed=len(failures) + sum(partial.accepted for partial in partials) - accepted,
            metrics=json.loads(stepped.outputs[paths.METRICS]),
            plan_sha256=self.scratch.info.plan.sha256,
            evaluated_at=records.now(),
        )


def _failures(round: int) -> str:
    return paths.numbered("failures", round)


def _outcome(round: int) -> str:
    return f"{paths.numbered(_OUTCOMES, round)}.json"
