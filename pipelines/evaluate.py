"""Evaluates the models of past rounds, by an evaluation plan or by a function."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from fedbeam import checkpoints
from fedbeam.checkpoints import Tensors
from fedbeam.clients.population import Client, find_population
from fedbeam.clients.simulation import load_trainer
from fedbeam.engine.plans import Plan
from fedbeam.errors import CheckpointError, DataError, RoundError, UsageError
from fedbeam.formats.weights import Weights
from fedbeam.pipelines.runners.launcher import Launcher, cores
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.pipelines.runners.progress import Progress, reporting
from fedbeam.runs import evaluations, records
from fedbeam.runs.evaluations import Evaluation
from fedbeam.runs.history import Rounds, select_savepoints
from fedbeam.runs.run import Run
from fedbeam.steps.evaluate import Evaluator, evaluate_by_function, evaluation_state
from fedbeam.steps.init import init_run
from fedbeam.steps.sources import Source, find_checkpoint, read_plan, read_source
from fedbeam.storage import Folder, Location, StorageOptions
from fedbeam.transforms.evaluate import EvaluateByFunction, EvaluateRounds
from fedbeam.user_code import pickle_function

_LOG = logging.getLogger(__name__)

Evaluate = Callable[[Weights], Mapping[str, Any]]
"""Takes what `load_weights` gives, and returns metrics."""


def evaluate(
    run: Location,
    plan: Source | None = None,
    data: Location | None = None,
    rounds: Rounds = None,
    options: BeamOptions = None,
    *,
    function: Evaluate | None = None,
    checkpoint: Source | None = None,
    clients: int | None = None,
    seed: int = 0,
    name: str | None = None,
    phase: str | None = None,
    storage_options: StorageOptions = None,
    on_warning: Callable[[str], None] = _LOG.warning,
    progress: Progress | None = None,
) -> list[Evaluation]:
    """Evaluates past rounds' models by a plan or a function, and stores the results with the run.

    Args:
        run: The run's path or URL.
        plan: The evaluation plan: a path, a URL or its content.
        data: A folder with each client's examples in `<client>.tfrecord`.
        rounds: Such as `3` or `"0-30"`; by default the last. Each gets the same clients.
        options: Beam's options.
        function: In place of a plan and data: takes what `load_weights` gives, and returns metrics.
        checkpoint: The plan's own initial state; by default the initial.ckpt beside it.
        clients: How many clients to sample; by default all.
        seed: Decides the sample.
        name: The results' name. They replace earlier ones of that name.
        phase: The plan's server phase, "v1" or "v2".
        storage_options: Arguments for the fsspec file system.
        on_warning: Gets a line about each client that failed.
        progress: Called now and then with how many rounds are done, and how many there are.

    Raises:
        RoundError: Some round has no evaluation. The others' results are stored.
    """
    launcher = Launcher(options)
    if callable(plan):
        raise UsageError("A function is no plan. Give it by name: evaluate(run, function=...).")
    if name is not None and not evaluations.NAME.fullmatch(name):
        raise UsageError(
            f"Cannot name an evaluation {name!r}. Use up to 80 of A-Z, a-z, 0-9, ., _ and -."
        )
    opened = Run.open(run, storage_options)
    require_model(opened)
    if not (numbers := select_savepoints(opened, rounds)):
        return []
    if function is not None and all(each is None for each in (plan, data, checkpoint, clients)):
        return _evaluate_function(opened, numbers, function, name, launcher, progress)
    if function is not None or plan is None or data is None:
        raise UsageError("Give --function alone, or --plan with --data.")
    loaded, folder = read_plan(plan, phase, storage_options), opened.open_beside(data)
    launcher.require_runnable(opened.folder, folder)
    initial = _read_initial(plan, checkpoint, storage_options)
    state = evaluation_state(loaded, initial, opened, numbers[0])
    with launcher.scratch(opened, numbers[-1]) as space:
        init_run(
            space,
            plan=loaded.data,
            checkpoint=state,
            phase=loaded.phase,
            # The clients are simulated, so nothing is hidden from whoever holds their data.
            min_clients=1,
            clear_secure_sums=True,
        )
        scratch = Run.open(space)
        sample = _sample(scratch, folder, clients, seed)
        evaluator = Evaluator(opened, scratch, name or _name(loaded, folder, sample))
        with reporting(progress, evaluator.count_finished, len(numbers)):
            job = EvaluateRounds(evaluator, numbers, folder, sample)
            launcher.run(
                job,
                name=f"evaluate-{numbers[0]}-{numbers[-1]}",
                workers=cores(),
                folders=[opened.folder, folder],
            )
        _report_failures(evaluator, numbers, folder, on_warning)
    return [evaluations.read_evaluation(opened, number, evaluator.name) for number in numbers]


def require_model(run: Run) -> None:
    if run.config().task.analytics:
        raise UsageError(
            f"{run} runs analytics, and has no model to evaluate. "
            "See its result with `fedbeam status` or `fedbeam export`."
        )


def check_evaluation_plan(run: Run, plan: Source, data: Location, options: StorageOptions) -> None:
    """Raises unless the plan fits the run's model, and the folder has clients."""
    initial = _read_initial(plan, None, options)
    evaluation_state(read_plan(plan, None, options), initial, run, run.last_round())
    find_population(run.open_beside(data), ())


def _evaluate_function(
    run: Run,
    rounds: list[int],
    function: Callable,
    name: str | None,
    launcher: Launcher,
    progress: Progress | None,
) -> list[Evaluation]:
    own_name = re.sub("[^A-Za-z0-9_]", "", getattr(function, "__name__", "")).strip("_")[:80]
    name = name or (own_name if own_name not in ("", "lambda") else "evaluate")
    if launcher.is_direct:  # Here, where the function's model and data are loaded already.
        for done, round in enumerate(rounds, 1):
            evaluate_by_function(round, run, function, name)
            if progress:
                progress(done, len(rounds))
    else:
        job = EvaluateByFunction(run, rounds, pickle_function(function, with_its_module=True), name)
        job_name = f"evaluate-{rounds[0]}-{rounds[-1]}"
        launcher.run(job, name=job_name, workers=1, folders=[run.folder])
    return [evaluations.read_evaluation(run, round, name) for round in rounds]


def _read_initial(plan: Source, checkpoint: Source | None, options: StorageOptions) -> Tensors:
    checkpoint = find_checkpoint(plan, checkpoint, options)
    if checkpoint is None:
        return {}
    data, name = read_source(checkpoint, "checkpoint", options)
    try:
        return checkpoints.decode(data)
    except DataError as error:
        raise CheckpointError(
            f"{name} cannot be read: {error}. Give the one that was made with the plan."
        ) from None


def _sample(scratch: Run, data: Folder, count: int | None, seed: int) -> list[Client]:
    population = find_population(data, load_trainer(scratch).collections)
    if count is None:
        return population.clients
    if not 0 < count <= (most := len(population.clients)):
        raise UsageError(f"Cannot sample {count} clients of those in {data}. Give 1 to {most}.")
    return population.sample(count, seed, round=0)


def _name(plan: Plan, data: Folder, sample: list[Client]) -> str:
    """Returns a default name. It depends on the plan and sample, so other results are kept."""
    request = [records.sha256(plan.data), data.url, sorted(client.name for client in sample)]
    words = re.findall("[A-Za-z0-9]+", data.url.rpartition("/")[2][:60])
    return "-".join([*words, records.sha256(records.dump(request))[:6]])


def _report_failures(
    evaluator: Evaluator, rounds: list[int], data: Folder, on_warning: Callable[[str], None]
) -> None:
    errors, reported = {}, set()
    for round in rounds:
        outcome = evaluator.outcome(round)
        if outcome.error:
            errors[round] = outcome.error
            continue
        for failure in outcome.failures.items():
            if failure not in reported:
                reported.add(failure)
                on_warning(f"Round {round}: client {failure[0]} failed: {failure[1]}")
    if errors:
        first = min(errors)
        stored = " The other rounds' results are stored." if len(errors) < len(rounds) else ""
        raise RoundError(
            f"{len(errors):,} of {len(rounds):,} rounds have no evaluation, first round {first}."
            f" {errors[first]} Check that {data} holds what the plan reads.{stored}"
        )
