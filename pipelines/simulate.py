"""Runs rounds with simulated clients."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

from fedbeam.clients.functions import Train
from fedbeam.clients.participants import Participants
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
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.history import RoundResult
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import client_name, list_uploads
from fedbeam.steps.round import open_config
from fedbeam.steps.sources import Source
from fedbeam.steps.spending import require_budget
from fedbeam.storage import Location, StorageOptions
from fedbeam.transforms.simulate import SimulateClients

_LOG = logging.getLogger(__name__)
_GOAL = "simulation.json"


@dataclasses.dataclass(frozen=True)
class _Goal:
    """The last round of a simulation. It is stored, so that after a kill only the rest are run."""

    request: str
    last_round: int


@dataclasses.dataclass(frozen=True)
class _ClientSource:
    """The clients of a plan or of a model. Nothing after this asks which they are."""

    population: Population
    name: str
    """It tells the call that resumes a simulation from one that starts another."""
    start: Callable[[int], contextlib.AbstractContextManager[Simulator]]
    """Takes the number of clients that may train at once on this machine."""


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
        clients: How many clients to sample for each round; by default all. Those who have used up
            the run's `max_participations` are never sampled.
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
    if opened.config().is_masked:
        raise UsageError(
            f"{opened} takes its secure sums only through secure aggregation, which simulated "
            "clients do not speak. Simulate in a run that `init` started with --clear-secure-sums."
        )
    if data is None:
        source = _from_function(opened, train, clients if population is None else population, seed)
    else:
        source = _from_files(opened, data, launcher, on_setback)
    count = len(source.population.clients) if clients is None else clients
    _check_counts(opened, source.population, count, rounds)
    on_round, on_evaluation = follow(opened, tensorboard, on_setback, on_round, on_evaluation)
    evaluation = (evaluate, evaluate_plan, evaluate_data, evaluate_every)
    loop = EvaluationLoop(opened, *evaluation, options, storage_options, on_evaluation, on_setback)

    results = []
    with source.start(min(launcher.local_threads, count)) as simulator:
        for number in _rounds_to_run(opened, rounds, f"{rounds} {count} {seed} {source.name}"):
            while True:  # Until no change has replaced what the clients trained on.
                config = open_config(opened, number)
                require_budget(opened, number)
                sample = _eligible(opened, number, config, source).sample(count, seed, number)
                uploads = [client.name + simulator.suffix for client in sample]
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


def _from_function(
    run: Run, train: Train | None, names: int | Iterable[str] | None, seed: int
) -> _ClientSource:
    if not callable(train):
        raise UsageError(
            f"--train names a {type(train).__name__}. Give a function of the weights and a config, "
            "such as the `fit` of a Flower client."
        )
    if names is None:
        raise UsageError("Say how many clients there are, with --population or --clients.")
    run.client_config()  # A plan's run has none, and says so.

    @contextlib.contextmanager
    def start(processes: int) -> Iterator[Simulator]:
        with start_workers(train, processes) as function:
            yield FunctionSimulator(function, seed)

    population = name_population(names)
    name = records.sha256(records.dump([client.name for client in population.clients]))
    return _ClientSource(population, name, start)


def _from_files(
    run: Run, data: Location, launcher: Launcher, on_setback: Callable[[str], None]
) -> _ClientSource:
    folder = run.open_beside(data)
    launcher.require_runnable(folder)
    population = find_population(folder, load_trainer(run).collections)
    if ignored := population.ignored:
        on_setback(
            f"Ignoring {len(ignored):,} of the files in {folder}, such as {ignored[0]}: "
            "a client's file is named <client>.tfrecord."
        )
    simulator = PlanSimulator(folder)
    return _ClientSource(population, str(folder), lambda _: contextlib.nullcontext(simulator))


def _eligible(run: Run, round: int, config: RoundConfig, source: _ClientSource) -> Population:
    """Returns the clients that `--max-participations` lets into a round."""
    everyone, settings = source.population, config.settings
    if not settings.max_participations or run.is_committed(round):
        return everyone
    by_name = {client.name: client for client in everyone.clients}
    allowed = Participants(run, round, config).allowed(list(by_name))
    left = Population([by_name[name] for name in allowed], everyone.ignored)
    if len(left.clients) < settings.min_clients:
        raise RoundError(
            f"Round {round} needs {settings.min_clients} clients, but only {len(left.clients)} of "
            f"the {len(everyone.clients):,} have not used up the run's --max-participations, "
            f"{settings.max_participations}. Add clients, or raise that with `fedbeam configure`."
        )
    return left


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
    round = SimulatedRound(run, number, run.inputs(number).files, simulator, notes)
    workers = min(cores(), len(waiting))
    threads = launcher.threads_in_one_worker(workers)
    try:
        with reporting(progress, lambda: len(list_uploads(uploads)) - len(done), len(waiting)):
            launcher.run(
                SimulateClients(round, waiting, threads),
                name=f"clients-{number}",
                workers=1 if threads else workers,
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
        # Otherwise the next call would use them, and not the mended function or data.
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
