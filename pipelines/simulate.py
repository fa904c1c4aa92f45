"""Runs rounds with simulated clients."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

from fedbeam.clients.functions import Train
from fedbeam.clients.population import Client, Population, find_population, name_population
from fedbeam.clients.simulation import (
    Failure,
    FunctionSimulator,
    PlanSimulator,
    SimulatedRound,
    Simulator,
    load_trainer,
)
from fedbeam.clients.workers import start_workers
from fedbeam.errors import NotReadyError, RoundError, UsageError
from fedbeam.pipelines.evaluate import Evaluate
from fedbeam.pipelines.evaluation_loop import EvaluationLoop, OnEvaluation
from fedbeam.pipelines.round import run_round
from fedbeam.pipelines.runners.launcher import Launcher, cores
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.pipelines.runners.progress import Progress, reporting
from fedbeam.reporting.tensorboard import follow
from fedbeam.runs import changes, commits, paths, records
from fedbeam.runs.history import RoundResult
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import client_name, list_uploads
from fedbeam.steps.check import Source
from fedbeam.steps.round import open_config
from fedbeam.steps.spending import require_budget
from fedbeam.storage import Folder, Location, StorageOptions
from fedbeam.transforms.simulate import SimulateClients

_LOG = logging.getLogger(__name__)
_GOAL = "simulation.json"


@dataclasses.dataclass(frozen=True)
class _Goal:
    """The last round of a simulation. It is stored, so that after a kill only the rest are run."""

    request: str
    last_round: int


def simulate(
    run: Location,
    data: Location | None = None,
    clients: int | None = None,
    rounds: int = 1,
    options: BeamOptions = None,
    *,
    train: Train | None = None,
    population: int | Iterable[str] | None = None,
    seed: int = 0,
    evaluate: Evaluate | None = None,
    evaluate_plan: Source | None = None,
    evaluate_data: Location | None = None,
    evaluate_every: int | None = None,
    tensorboard: Location | None = None,
    storage_options: StorageOptions = None,
    on_round: Callable[[RoundResult], None] = lambda result: None,
    on_evaluation: OnEvaluation = lambda evaluation: None,
    on_setback: Callable[[str], None] = _LOG.warning,
    progress: Progress | None = None,
) -> list[RoundResult]:
    """Runs rounds with simulated clients. After an interruption, the same call runs what is left.

    Args:
        run: The run's folder.
        data: For a plan, a folder with each client's examples in `<client>.tfrecord`.
        clients: How many clients to sample for each round; by default all.
        rounds: How many more rounds to run.
        options: Beam's options, for the clients and the rounds.
        train: For a model, the function that each client runs. It takes the weights and a config,
            and returns the new weights, the number of examples and a dict of metrics.
        population: For a model, the clients' names or their number; by default `clients`.
        seed: Decides who is sampled, and each client's `config["seed"]`.
        evaluate, evaluate_plan, evaluate_data, evaluate_every, on_evaluation: As in `watch`, but
            each evaluation ends before the next round begins.
        tensorboard: A folder in which to keep the run's history as TensorBoard's event files.
        on_round: Gets each round's result.
        on_setback: Is told of each evaluation that fails, and of each client that fails and so is
            left out of its round.
        progress: Gets the number of clients that are done, and their total.

    Returns:
        Each round's result.

    Raises:
        UsageError: There are too few clients, or `clients` is below the run's `min_clients`.
        BudgetError: The next round would pass the run's privacy budget.
        RoundError: Too many of a round's clients failed or were rejected. Its uploads are deleted,
            so that the next call trains them all again.
    """
    launcher = Launcher(options)
    opened = Run.open(run, storage_options)
    launcher.require_runnable(opened.folder)
    if (data is None) == (train is None) or (data is not None and population is not None):
        raise UsageError("Give --train and --population for a model, or --data for a plan.")
    if train is not None and not callable(train):
        raise UsageError(
            f"--train names a {type(train).__name__}. Give a function of the weights and a config, "
            "such as the `fit` of a Flower client."
        )
    if train is not None and population is None and clients is None:
        raise UsageError("Say how many clients there are, with --population or --clients.")
    if opened.config().is_masked:
        raise UsageError(
            f"{opened} takes its secure sums only through secure aggregation, which simulated "
            "clients do not speak. Simulate in a run that `init` started with --clear-secure-sums."
        )
    if data is not None:
        folder = opened.open_beside(data)
        launcher.require_runnable(folder)
        everyone, source = _read_population(opened, folder, on_setback), str(folder)
    else:
        everyone = name_population((clients or 0) if population is None else population)
        source = records.sha256(records.dump([client.name for client in everyone.clients]))
    clients = len(everyone.clients) if clients is None else clients
    _check_counts(opened, everyone, clients, rounds)
    on_round, on_evaluation = follow(opened, tensorboard, on_setback, on_round, on_evaluation)
    evaluation = (evaluate, evaluate_plan, evaluate_data, evaluate_every)
    loop = EvaluationLoop(opened, *evaluation, options, storage_options, on_evaluation, on_setback)

    results = []
    with contextlib.ExitStack() as stack:
        simulator: Simulator
        if train is None:
            simulator = PlanSimulator(folder)
        else:
            opened.client_config()  # A plan's run has none, and says so.
            workers = start_workers(train, min(launcher.local_threads, clients))
            simulator = FunctionSimulator(stack.enter_context(workers), seed)
        for number in _rounds_to_run(opened, rounds, f"{rounds} {clients} {seed} {source}"):
            sample = everyone.sample(clients, seed, number)
            uploads = [client.name + simulator.suffix for client in sample]
            while True:  # Until no change has replaced what the clients trained on.
                config = open_config(opened, number)
                require_budget(opened, number)
                failures = _run_clients(opened, number, simulator, sample, launcher, progress)
                for line in _describe(number, failures):
                    on_setback(line)
                if changes.is_renewed(opened, config) and not opened.is_committed(number):
                    opened.uploads(number).delete("", uploads)
                    continue
                try:
                    results.append(_finish_round(opened, number, options, uploads, failures))
                    break
                except RoundError:
                    if not changes.is_renewed(opened, config):
                        raise
            on_round(results[-1])
            loop.after(number)
    opened.folder.delete(paths.PRIVATE, [_GOAL])
    return results


def _read_population(run: Run, data: Folder, on_setback: Callable[[str], None]) -> Population:
    population = find_population(data, load_trainer(run).collections)
    if ignored := population.ignored:
        on_setback(
            f"Ignoring {len(ignored):,} of the files in {data}, such as {ignored[0]}: "
            "a client's file is named <client>.tfrecord."
        )
    return population


def _check_counts(run: Run, population: Population, clients: int, rounds: int) -> None:
    least, most = run.config().settings.min_clients, len(population.clients)
    if rounds < 1:
        raise UsageError(f"Cannot simulate {rounds} rounds. Give 1 or more.")
    if clients < least:
        raise UsageError(
            f"--clients {clients} is below the run's --min-clients. Give {least} or more."
        )
    if clients > most:
        raise UsageError(
            f"Cannot sample {clients} clients from a population of {most}. Lower --clients."
        )


def _describe(round: int, failures: Sequence[Failure]) -> Iterator[str]:
    """Yields a message for each failure. Of equal tracebacks, only the first is whole."""
    seen = set()
    for failure in failures:
        reason = failure.reason.splitlines()[-1] if failure.reason in seen else failure.reason
        seen.add(failure.reason)
        yield f"Round {round}: client {failure.client} failed: {reason}"


def _rounds_to_run(run: Run, rounds: int, request: str) -> range:
    last = commits.open_round(run) - 1
    path = f"{paths.PRIVATE}/{_GOAL}"
    if run.folder.exists(path):
        goal = records.load(run.folder.read(path), _Goal, run.folder.locate(path))
        if goal.request == request and last <= goal.last_round:
            return range(last + 1, goal.last_round + 1)
    run.folder.write(path, records.dump(_Goal(request, last + rounds)))
    return range(last + 1, last + rounds + 1)


def _run_clients(
    run: Run,
    number: int,
    simulator: Simulator,
    sample: Sequence[Client],
    launcher: Launcher,
    progress: Progress | None,
) -> list[Failure]:
    """Runs the clients that have no upload yet, and returns their failures."""
    uploads = run.uploads(number)
    done = set(map(client_name, list_uploads(uploads)))
    waiting = [client for client in sample if client.name not in done]
    if not waiting or run.is_committed(number):
        return []
    notes = paths.scratch(number, records.new_id())
    job = SimulateClients(
        SimulatedRound(run, number, run.inputs(number).files, simulator, notes), waiting
    )
    try:
        with reporting(progress, lambda: len(list_uploads(uploads)) - len(done), len(waiting)):
            launcher.run(
                job,
                name=f"clients-{number}",
                workers=min(cores(), len(waiting)),
                folders=[run.folder, *simulator.folders],
            )
        found = (f"{notes}/{name}" for name in list_uploads(run.folder / notes))
        failures = [records.load(run.folder.read(path), Failure, path) for path in found]
    finally:
        run.folder.delete(notes)
    return sorted(failures, key=lambda failure: failure.client)


def _finish_round(
    run: Run, number: int, options: BeamOptions, uploads: list[str], failures: Sequence[Failure]
) -> RoundResult:
    try:
        return run_round(run.folder, number, options=options)
    except (NotReadyError, RoundError) as error:
        # Or else they would stand in for what the mended function or data gives.
        run.uploads(number).delete("", uploads)
        if isinstance(error, RoundError):
            raise
        if not failures:
            cause = str(error).removesuffix(" Run it again when more have arrived.")
            raise RoundError(
                f"{cause} Mend that or raise --clients, and simulate again."
            ) from error
        raise RoundError(
            f"Round {number} has fewer good uploads than the run's --min-clients, "
            f"{run.config().settings.min_clients}, as {len(failures):,} of its clients failed "
            f"({failures[0].client}: {failures[0].reason.splitlines()[-1]}). "
            "Mend that, or raise --clients."
        ) from error
