"""A device: it takes part once in each round that a server offers."""

import contextlib
import logging
import random
import ssl
import threading
import time
from collections.abc import Callable, Mapping

from fedbeam.clients import protocol
from fedbeam.clients.addresses import base_url
from fedbeam.clients.connection import Connection, check_secure
from fedbeam.clients.training import Trainer
from fedbeam.clients.visit import Visit
from fedbeam.errors import RefusedError, ServerError, UnavailableError, UsageError
from fedbeam.protos import devices_pb2 as pb
from fedbeam.serving.endpoint import File
from fedbeam.storage import Location

_LOG = logging.getLogger(__name__)
_SHORTEST_PAUSE = 0.05
_ROUND_CLOSED = (401, 404)


def run_device(
    server: str,
    population: str,
    data: Location | Mapping[str, Location],
    rounds: int | None = None,
    *,
    api_key: str | None = None,
    cafile: File = None,
    patience: float = 60,
    on_submit: Callable[[str], None] = lambda task: None,
    on_setback: Callable[[str], None] = _LOG.warning,
    stop: threading.Event | None = None,
) -> int:
    """Returns in how many rounds it took part, once that is `rounds` or `stop` is set.

    `data` is a TFRecord file, or one for each collection URI. The device runs whatever graph the
    server sends. It gives up on a server that has not answered for `patience` seconds.
    """
    check_secure(server := base_url(server, "--server"))
    protocol.check_name("population", population)
    _check_authority(cafile)
    trainer, stop = Trainer(data), stop or threading.Event()
    joined: set[str] = set()
    window, down_since = protocol.retry_window(1), None
    with contextlib.closing(Connection(api_key, cafile)) as connection:
        while not stop.is_set():
            try:
                visit = Visit.check_in(connection, server, population)
                window = visit.welcome.retry_window_if_rejected
                task = visit.ask_for_task()
                if task is not None and task.aggregation_id in joined:
                    visit.decline(task)
                elif task is not None:
                    window = visit.welcome.retry_window_if_accepted
                    if _take_part(visit, task, trainer, on_setback):
                        joined.add(task.aggregation_id)
                        on_submit(task.task_name)
                down_since = None
            except UnavailableError as error:
                if down_since is None:
                    down_since = time.monotonic()
                    on_setback(f"{error} Trying again for {patience:g} s.")
                if time.monotonic() - down_since >= patience:
                    raise ServerError(
                        f"{error} Check --server and that the server runs, or raise --patience."
                    ) from None
            if rounds is not None and len(joined) >= rounds:
                break
            stop.wait(_pause(window))
    return len(joined)


def _take_part(
    visit: Visit, task: pb.TaskAssignment, trainer: Trainer, on_setback: Callable[[str], None]
) -> bool:
    """Says whether the round may hold this device's update."""
    try:
        submit = visit.upload(task, visit.train(task, trainer))
        try:
            submit()
        except UnavailableError as error:
            if not error.may_have_acted:
                raise
            on_setback(f"{error} The update may have counted, so it is not sent again.")
    except RefusedError as error:
        if error.status not in _ROUND_CLOSED:
            raise ServerError(
                f"The update for {task.task_name} was refused. {error} Check the examples."
            ) from None
        on_setback(f"A round of {task.task_name} went on without this device. {error}")
        return False
    return True


def _pause(window: pb.RetryWindow) -> float:
    drawn = random.uniform(protocol.seconds(window.delay_min), protocol.seconds(window.delay_max))
    return min(max(drawn, _SHORTEST_PAUSE), threading.TIMEOUT_MAX)


def _check_authority(cafile: File) -> None:
    try:
        if cafile:
            ssl.create_default_context(cafile=cafile)
    except OSError as error:
        cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(f"Cannot trust {cafile}: {cause}. Give a PEM certificate.") from None
