"""A model run's client: it trains with the user's function, once in each round."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable

from fedbeam.clients.addresses import File, base_url
from fedbeam.clients.connection import Connection, check_secure
from fedbeam.clients.exchanges import Exchange, FolderExchange, Offer, ServerExchange
from fedbeam.clients.functions import Train, make_upload
from fedbeam.clients.keys import ClientKey
from fedbeam.clients.patience import Patience
from fedbeam.errors import (
    DataError,
    RoundClosedError,
    ServerError,
    StorageError,
    UnavailableError,
    UsageError,
)
from fedbeam.formats import safetensors
from fedbeam.runs import records
from fedbeam.runs.run import run_folder
from fedbeam.runs.uploads import check_client_name
from fedbeam.storage import Location, StorageOptions, with_options
from fedbeam.text import printable

_LOG = logging.getLogger(__name__)
_METRICS_SHOWN = 4


def _show(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def join(
    server: Location,
    train: Train,
    name: str,
    rounds: int | None = None,
    *,
    api_key: str | None = None,
    api_key_file: Location | None = None,
    cafile: File = None,
    insecure: bool = False,
    patience: float = 60,
    storage_options: StorageOptions = None,
    on_progress: Callable[[str], None] = _show,
    on_warning: Callable[[str], None] = _LOG.warning,
    stop: threading.Event | None = None,
) -> int:
    """Takes part in a model run's rounds, once in each, also across restarts.

    Args:
        server: The URL of `fedbeam serve`, or else the run's folder or bucket.
        train: `train(weights, config)` returns the new weights, the number of examples and metrics.
            Its own errors pass through.
        name: This client's name, which no other client of the run may have.
        rounds: How many more rounds to take part in. By default there is no end.
        api_key, api_key_file: The server's key, or a file that holds it and may change.
        cafile: A PEM certificate authority to trust.
        insecure: Allows plain HTTP to another machine, though the network then sees everything.
        patience: For how many seconds to ask again after a failure that may pass.
        storage_options: Arguments for a bucket's fsspec file system.
        on_progress: Gets a line about each step. By default it goes to standard error.
        on_warning: Gets a line about each outage, miss and rejection. By default it is logged.
        stop: Ends the client once it is set. Training that is under way is finished and sent first.

    Returns:
        How many rounds it took part in.

    Raises:
        BudgetError: The client joined a folder or bucket, and the run's privacy budget is spent.
        DataError: What `train` returned cannot be an upload, or the upload was refused.
        ServerError, StorageError: The server or the storage stays away, or refuses this client.
        UsageError: An argument is wrong.
    """
    if not callable(train):
        raise UsageError(
            f"train is a {type(train).__name__}. Give a function of weights and config."
        )
    if not (rounds is None or (isinstance(rounds, int) and rounds >= 0)):
        raise UsageError(f"rounds is {rounds!r}. Give a whole number, or None for no end.")
    name, stop = check_client_name(str(name)), stop or threading.Event()
    waiting = Patience(patience, stop, on_warning)
    exchange: Exchange
    with contextlib.ExitStack() as stack:
        if isinstance(server, str) and server.strip().lower().startswith(("http://", "https://")):
            url = _checked_url(server, insecure)
            key = ClientKey(api_key, with_options(api_key_file, storage_options))
            connection = Connection(key, cafile, waiting, insecure)
            stack.callback(connection.close)
            exchange = ServerExchange(url, name, connection)
        else:
            exchange = FolderExchange(run_folder(server, storage_options), name, waiting)
        client = _Client(exchange, train, name, on_progress, on_warning)
        try:
            while not stop.is_set() and (rounds is None or client.rounds < rounds):
                client.step(stop)
        except UnavailableError as error:
            if not stop.is_set():
                remedy = (
                    "The run may be over, as when its privacy budget is spent. Ask its operator"
                    if client.rounds
                    else "Check the URL and that the server runs"
                )
                raise ServerError(f"{error} {remedy}, or raise --patience.") from None
        except StorageError:
            if not stop.is_set():
                raise
    return client.rounds


def _checked_url(server: str, insecure: bool) -> str:
    url = base_url(server, "--server")
    try:
        check_secure(url, insecure)
    except UsageError:
        raise UsageError(
            f"{url} has no TLS, so the network would see the key and the weights. Use https://, "
            "or on a network that you trust give --insecure (in Python, insecure=True)."
        ) from None
    return url


class _Client:
    """What a client remembers from one round to the next."""

    def __init__(
        self,
        exchange: Exchange,
        train: Train,
        name: str,
        on_progress: Callable[[str], None],
        on_warning: Callable[[str], None],
    ) -> None:
        self._exchange, self._train, self._name = exchange, train, name
        self._on_progress, self._on_warning = on_progress, on_warning
        self.rounds = self._last_counted = 0
        self._done = (0, "")
        """The number and id of the last offer that needs nothing more from it."""
        self._sent: tuple[int, str] | None = None
        """The round and hash of its last upload, until it has asked whether that was rejected."""
        self._is_waiting = False

    def step(self, stop: threading.Event) -> None:
        """Takes part in the next round, if one opens soon."""
        offer = self._exchange.next_offer(*self._done)
        if offer is None or stop.is_set():
            if offer is None and not self._is_waiting:
                self._on_progress("Waiting for the next round")
            self._is_waiting = True
            return
        self._is_waiting = False
        if self._sent and (reason := self._exchange.rejection(*self._sent)):
            self._on_warning(f"Round {self._sent[0]} left this client's upload out: {reason}.")
        self._sent = None
        if self._exchange.has_upload(offer.round):
            self._on_progress(f"Round {offer.round}: it already has an upload from {self._name}")
            self._done = (offer.round, offer.id)
        else:
            self._take_part(offer)

    def _take_part(self, offer: Offer) -> None:
        self._on_progress(f"Round {offer.round}: training")
        began = time.monotonic()
        try:
            upload = make_upload(self._train, offer.model, offer.config, offer.round, self._name)
            seconds = time.monotonic() - began
            self._exchange.upload(offer, upload)
        except DataError as error:
            raise DataError(f"The upload for round {offer.round} was refused: {error}.") from None
        except RoundClosedError as error:  # Should it take uploads again, it will be offered again.
            self._on_warning(f"Round {offer.round} went on without this upload. {error}")
            return
        self.rounds += offer.round != self._last_counted  # A round that started again counts once.
        self._last_counted, self._done = offer.round, (offer.round, offer.id)
        self._sent = (offer.round, records.sha256(upload))
        metrics = safetensors.decode(upload).metadata
        shown = [f"{n} {float(metrics[n]):.6g}" for n in metrics if n != "round"][-_METRICS_SHOWN:]
        self._on_progress(
            f"Round {offer.round}: sent, after {seconds:.1f} s of training; {', '.join(shown)}"
        )
