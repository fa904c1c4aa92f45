"""The context in which a program's computations become rounds."""

import atexit
import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self

from fedbeam import checkpoints
from fedbeam.clients.addresses import File
from fedbeam.compiler.client import example_selectors
from fedbeam.compiler.federated import tff
from fedbeam.compiler.values import to_tensors
from fedbeam.errors import CallError, UsageError
from fedbeam.pipelines.runners.launcher import Launcher
from fedbeam.pipelines.runners.options import BeamOptions
from fedbeam.pipelines.simulate import simulate
from fedbeam.program import references
from fedbeam.program.computation import FederatedComputation
from fedbeam.program.data_sources import Selection
from fedbeam.program.runs import ComputationRuns, start_from
from fedbeam.program.worker import Worker
from fedbeam.runs import paths
from fedbeam.runs.history import RoundResult
from fedbeam.runs.run import Run
from fedbeam.serving.endpoint import Endpoint
from fedbeam.serving.protocols.secure import plan_routes
from fedbeam.serving.secure_round import STEP_TIMEOUT, CohortSettings
from fedbeam.serving.serve import ServingWatcher
from fedbeam.serving.server import DeviceServer
from fedbeam.storage import Location, StorageOptions, open_folder
from fedbeam.temporary import private_folder


class FederatedContext(tff.program.FederatedContext):
    """Serves a population's devices until it is closed. Within `with`, it is TFF's context.

    Args:
        base_context: Runs the computations that are no FederatedComputation.
        run: The folder of the computations' runs. By default a temporary one.
        options: Beam's options for the rounds.
        clear_secure_sums: Takes the inputs of secure sums in the clear, as simulated clients need.

    The other arguments are those of `fedbeam serve`.

    Raises:
        UsageError: A name, an option or an argument of the server is wrong.
        ListenError: The server cannot take its address.
    """

    def __init__(
        self,
        population_name: str,
        *,
        base_context: Any = None,
        host: str = "localhost",
        port: int = 0,
        certfile: File = None,
        keyfile: File = None,
        run: Location | None = None,
        options: BeamOptions = None,
        public_url: str | None = None,
        api_key: str | None = None,
        allow_anyone: bool = False,
        retry_seconds: float = 1,
        cohort_size: int | None = None,
        step_timeout: float = STEP_TIMEOUT,
        clear_secure_sums: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        Launcher(options)  # Raises now if they are wrong, not in the first round.
        self._cohorts = CohortSettings(cohort_size, step_timeout)
        self.population_name, self._base, self._options = population_name, base_context, options
        endpoint = Endpoint(host, port, certfile, keyfile, public_url, api_key, allow_anyone)
        routes = functools.partial(plan_routes, population_name, retry_seconds)
        server = DeviceServer(routes, endpoint)
        with contextlib.ExitStack() as resources:
            if run is None:
                run = resources.enter_context(private_folder())
            self._runs = ComputationRuns(open_folder(run, storage_options), clear_secure_sums)
            self._server = resources.enter_context(server)
            self._worker = resources.enter_context(contextlib.closing(Worker()))
            self._resources = resources.pop_all()
        atexit.register(self.close)

    @property
    def server_port(self) -> int:
        return self._server.port

    def __enter__(self) -> Self:
        self._resources.enter_context(tff.framework.get_context_stack().install(self))
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Finishes a round that has its clients. The rounds that still wait fail."""
        atexit.unregister(self.close)
        self._resources.close()

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        if not isinstance(comp, FederatedComputation):
            return self._delegate(comp, arg)
        state, selection = comp.arguments(arg)
        if not isinstance(selection, Selection):
            raise CallError(
                f"The client data of {comp.name} is a {type(selection).__name__}. Give what "
                "`iterator().select(n)` returns for a FederatedDataSource or SimulatedDataSource."
            )
        if selection.source.population not in (None, self.population_name):
            raise UsageError(
                f"The data source has the population {selection.source.population}, but the "
                f"context serves {self.population_name}. Give both the same name."
            )
        example_selectors(comp.data_type, selection.source.selectors)
        get_state = references.capture(state, self._worker.wait)
        savepoint = self._worker.submit(
            functools.partial(self._next_savepoint, comp, get_state, selection)
        )
        return references.lazy_result(savepoint, comp.type_signature)

    def _delegate(self, computation: tff.Computation, argument: Any) -> Any:
        if self._base is None:
            raise CallError(
                "Only a FederatedComputation runs in this context. Wrap the computation in one, "
                "or give the context a base_context to run it in."
            )
        if not isinstance(self._base, tff.program.FederatedContext):  # It knows no references.
            argument = references.wait_for_rounds(argument)
        return self._base.invoke(computation, argument)

    def _next_savepoint(
        self, computation: FederatedComputation, get_state: Callable[[], Any], selection: Selection
    ) -> checkpoints.Tensors:
        state = to_tensors(get_state(), computation.state_type)
        source = selection.source
        plan, simulated = computation.plan(source.selectors), source.data is not None
        run = self._runs.open(computation.name, plan, state, simulated=simulated)
        start_from(run, state, simulated=simulated)
        while True:
            result = self._run_round(run, computation.name, selection)
            if result is not None:
                return checkpoints.decode(run.read_output(result.commit, paths.SAVEPOINT))
            self._worker.require_open()

    def _run_round(self, run: Run, task: str, selection: Selection) -> RoundResult | None:
        """Returns the result, or `None` if stopped or if it only finished a killed simulation."""
        source, clients = selection.source, selection.clients
        if source.data is None:
            watcher = ServingWatcher(
                self._server, task, run, clients, options=self._options, cohorts=self._cohorts
            )
            with contextlib.closing(watcher):
                on_warning = self._server.state.on_warning
                return watcher.run_when_due(self._worker.stop, on_warning, retry=False)
        results = simulate(run.folder, source.data, clients, 1, self._options, seed=source.seed)
        return results[0] if results else None
