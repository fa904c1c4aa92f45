"""Runs rounds with simulated clients."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

from fedbeam.clients.population import Client, Population, find_population
from fedbeam.errors import NotReadyError, RoundError, UsageError
from fedbeam.pipelines.round import run_round
from fedbeam.pipelines.runners.launcher import Launcher, cores
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.pipelines.runners.progress import Progress, reporting
from fedbeam.runs import commits, paths, records
from fedbeam.runs.history import RoundResult
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import client_name, list_uploads
from fedbeam.storage import Folder, Location, StorageOptions
from fedbeam.transforms.simulate import Failure, SimulateClients, SimulatedRound, load_trainer

_LOG = logging.getLogger(__name__)
_GOAL = "simulation.json"


@dataclasses.dataclass(frozen=True)
class _Goal:
    """The last round of a simulation. It is stored, so that after a kill only the rest are run."""

    request: str
    last_round: int


def simulate(
    run: Location,
    data: Location,
    clients: int,
    rounds: int = 1,
    options: BeamOptions = None,
    *,
    seed: int = 0,
    storage_options: StorageOptions = None,
    on_round: Callable[[RoundResult], None] = lambda result: None,
    on_setback: Callable[[str], None] = _LOG.warning,
    progress: Progress | None = None,
) -> list[RoundResult]:
    """Runs rounds with simulated clients. After an interruption, the same call runs what is left.

    Args:
        run: The run's folder.
        data: A folder with each client's examples in `<client>.tfrecord`.
        clients: How many clients to sample for each round.
        rounds: How many more rounds to run.
        options: Beam's options, for the clients and the rounds.
        seed: Decides who is sampled.
        on_round: Gets each round's result.
        on_setback: Gets a line about each client that fails, and so is left out of its round.
        progress: Gets the number of clients that are done, and their total.

    Returns:
        Each round's result.

    Raises:
        UsageError: The folder has too few clients, or `clients` is below the run's `min_clients`.
        RoundError: Too many of a round's clients failed.
    """
    launcher = Launcher(options)
    opened = Run.open(run, storage_options)
    folder = opened.open_beside(data)
    launcher.require_runnable(opened.folder, folder)
    population = find_population(folder, load_trainer(opened).collections)
    _check_counts(opened, folder, population, clients, rounds)
    if ignored := population.ignored:
        on_setback(
            f"Ignoring {len(ignored):,} of the files in {folder}, such as {ignored[0]}: "
            "a client's file is named <client>.tfrecord."
        )
    results = []
    for number in _rounds_to_run(opened, rounds, request=f"{rounds} {clients} {seed} {folder}"):
        sample = population.sample(clients, seed, number)
        failures = _run_clients(opened, number, folder, sample, launcher, progress)
        for failure in failures:
            on_setback(f"Round {number}: client {failure.client} failed: {failure.reason}")
        results.append(_finish_round(opened, number, options, failures))
        on_round(results[-1])
    opened.folder.delete(paths.PRIVATE, [_GOAL])
    return results


def _check_counts(
    run: Run, data: Folder, population: Population, clients: int, rounds: int
) -> None:
    if rounds < 1:
        raise UsageError(f"Cannot simulate {rounds} rounds. Give 1 or more.")
    if clients < (least := run.config().settings.min_clients):
        raise UsageError(
            f"--clients {clients} is below the run's --min-clients. Give {least} or more."
        )
    if clients > (most := len(population.clients)):
        other = f", and other files such as {population.ignored[0]}" if population.ignored else ""
        raise UsageError(
            f"Cannot sample {clients} clients: {data} has the .tfrecord files of {most}{other}. "
            "Lower --clients, or add files."
        )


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
    data: Folder,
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
        SimulatedRound(run, number, run.inputs(number).files, data, notes), waiting
    )
    try:
        with reporting(progress, lambda: len(list_uploads(uploads)) - len(done), len(waiting)):
            launcher.run(
                job,
                name=f"clients-{number}",
                workers=min(cores(), len(waiting)),
                folders=[run.folder, data],
            )
        found = (f"{notes}/{name}" for name in list_uploads(run.folder / notes))
        failures = [records.load(run.folder.read(path), Failure, path) for path in found]
    finally:
        run.folder.delete(notes)
    return sorted(failures, key=lambda failure: failure.client)


def _finish_round(
    run: Run, number: int, options: BeamOptions, failures: Sequence[Failure]
) -> RoundResult:
    try:
        return run_round(run.folder, number, options=options)
    except NotReadyError as error:
        if not failures:
            raise
        raise RoundError(
            f"Round {number} has fewer good uploads than the run's --min-clients, "
            f"{run.config().settings.min_clients}, as {len(failures):,} of its clients failed "
            f"({failures[0].client}: {failures[0].reason}). Mend their data, or raise --clients."
        ) from error
