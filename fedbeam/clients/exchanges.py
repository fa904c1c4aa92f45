"""Where a model run's client gets the model and leaves its upload: a server, or a folder."""

import concurrent.futures
import contextlib
import dataclasses
import threading
import urllib.parse
from collections.abc import Callable, Collection
from typing import Protocol

import requests

from fedbeam.clients import protocol
from fedbeam.clients.connection import Connection
from fedbeam.clients.participants import Participants
from fedbeam.clients.patience import Patience, Result
from fedbeam.compression import NO_LIMIT, Buffer
from fedbeam.engine.models.model import Model, SentModel
from fedbeam.engine.models.validation import ModelValidator
from fedbeam.engine.validation import validate
from fedbeam.errors import (
    DataError,
    FedbeamError,
    MissingFileError,
    RefusedError,
    RoundClosedError,
    RunError,
    ServerError,
    StorageError,
    UsageError,
)
from fedbeam.formats import safetensors
from fedbeam.runs import paths, records
from fedbeam.runs.records import ClientConfig
from fedbeam.runs.run import Run
from fedbeam.steps.spending import require_budget
from fedbeam.storage import Folder

_CONFIG = paths.MODEL_FILES[paths.CLIENT_PLAN]
_LOCAL_PAUSE, _REMOTE_PAUSE = 0.05, 0.5
_STOP_POLL_SECONDS = 0.2
_KEY_TRIES = 10
_REMEDIES = {
    401: "Give the server's key with --api-key-file.",
    403: "Check --name and --api-key-file.",
    404: "Check that it serves a model run: a plan's devices take --population and --data.",
}


@dataclasses.dataclass(frozen=True)
class Offer:
    """What a round sends its clients."""

    round: int
    model: bytes
    config: ClientConfig
    id: str
    """It changes if the round starts again with other files, as after `configure`."""


class Exchange(Protocol):
    """How one client gets each round's model and sends its upload."""

    def next_offer(self, after: int, id: str) -> Offer | None:
        """Returns the offer of a later round or of another id, or else `None` after a while."""

    def has_upload(self, round: int) -> bool:
        """Whether this client has uploaded to the round, maybe before a restart."""

    def upload(self, offer: Offer, upload: Buffer) -> None:
        """Stores an upload whole, or not at all.

        Raises:
            DataError: The upload is invalid.
            RoundClosedError: The round does not take it.
        """

    def rejection(self, round: int, sha256: str) -> str | None:
        """Returns why a round that is over rejected the upload, if it did and will say so."""


class ServerExchange:
    """The calls to `fedbeam serve`. Any server that has the two main calls will do."""

    def __init__(self, url: str, name: str, connection: Connection) -> None:
        self._url, self._name, self._connection = url, name, connection
        self._stop = connection.patience.stop
        self._was_admitted = False

    def next_offer(self, after: int, id: str) -> Offer | None:
        path = f"{protocol.MODEL}?after={after}" + (f"&id={urllib.parse.quote(id)}" if id else "")
        reply = _unless_stopped(lambda: self._send("GET", path, (200, 204)), self._stop)
        if reply is None or reply.status_code == 204:
            self._connection.patience.pause(0, 1)  # A crowded server answers at once.
            return None
        number = reply.headers.get(protocol.ROUND_HEADER, "")
        if not (number.isdecimal() and safetensors.is_safetensors(reply.content)):
            raise ServerError(
                f"{self._url} sent no model. Give the URL that `fedbeam serve` prints."
            )
        found, config = self._send("GET", protocol.MODEL_CONFIG, (200, 404)), ClientConfig()
        if found.status_code == 200:
            config = records.load(found.content, ClientConfig, f"The config from {self._url}")
        round_id = reply.headers.get(protocol.ROUND_ID_HEADER, "")
        return Offer(int(number), reply.content, config, round_id)

    def has_upload(self, round: int) -> bool:
        return self._send("GET", self._path(round), (200, 404, 405, 501)).status_code == 200

    def upload(self, offer: Offer, upload: Buffer) -> None:
        headers = {"Content-Type": protocol.OCTETS}
        headers |= {protocol.ROUND_ID_HEADER: offer.id} if offer.id else {}
        answers = (200, 201, 400, 409, 413)
        reply = self._send("PUT", self._path(offer.round), answers, headers, upload)
        reason = reply.content[:1000].decode(errors="replace").strip()
        if reply.status_code == 409:
            raise RoundClosedError(reason)
        if not reply.ok:
            raise DataError(reason.removeprefix("The upload is invalid: ").removesuffix("."))

    def rejection(self, round: int, sha256: str) -> str | None:
        with contextlib.suppress(ServerError, ValueError, KeyError, TypeError):
            reply = self._send("GET", f"{self._path(round)}?sha256={sha256}", (200,))
            return str(reply.json()["rejected"])
        return None

    def _path(self, round: int) -> str:
        return protocol.MODEL_UPLOAD.format(round=round, client=urllib.parse.quote(self._name, ""))

    def _send(
        self,
        method: str,
        path: str,
        answers: Collection[int],
        headers: dict[str, str] | None = None,
        body: Buffer | None = None,
    ) -> requests.Response:
        tries = _KEY_TRIES if self._was_admitted else 0
        while True:
            try:
                reply = self._connection.send(method, self._url + path, answers, headers, body)
            except RefusedError as error:
                # The server may see a new key a moment later than we do.
                if error.status == 401 and (tries := tries - 1) > 0 and not self._stop.wait(1):
                    continue
                remedy = _REMEDIES.get(error.status, "Check the URL.")
                raise ServerError(f"{error} {remedy}") from None
            self._was_admitted = True
            return reply


class FolderExchange:
    """A run's folder or bucket. It needs only clients/ and uploads/, and reads the rest if it may.

    It asks again after a failure of the storage.
    """

    def __init__(self, folder: Folder, name: str, patience: Patience) -> None:
        self._folder, self._name, self._patience = folder, name, patience
        self._file = name + protocol.MODEL_SUFFIX
        self._pause = self._shortest = _LOCAL_PAUSE if folder.is_local else _REMOTE_PAUSE
        self._newest = 0
        self._run: Run | None = None
        with contextlib.suppress(StorageError, RunError):
            self._run = Run.open(folder)
        if not folder.exists(_CONFIG):
            if self._run:
                self._run.client_config()  # It says why a plan's run will not do.
            raise UsageError(
                f"{folder} is no model run: it has no {_CONFIG}. Give the folder of "
                "`fedbeam init --model`, or a server's URL with its http:// or https://."
            )

    def next_offer(self, after: int, id: str) -> Offer | None:
        if offer := self._patiently(lambda: self._read_offer(after, id)):
            self._pause = self._shortest
            return offer
        self._patience.stop.wait(self._pause)
        self._pause = min(1.1 * self._pause, 10 * self._shortest)
        return None

    def _read_offer(self, after: int, id: str) -> Offer | None:
        round, config = self._open_round(), self._folder.read(_CONFIG)
        if self._run:  # No driver will run a round past the budget, so waiting would never end.
            with contextlib.suppress(StorageError, RunError):
                require_budget(self._run, round)
        if round <= after and records.sha256(config) == id:
            return None
        try:
            model = self._folder.read(_model_path(round))
        except MissingFileError:  # It is being published, or has just expired.
            self._newest = 0
            return None
        loaded = records.load(config, ClientConfig, self._folder.locate(_CONFIG))
        return Offer(round, model, loaded, records.sha256(config))

    def _open_round(self) -> int:
        """Returns the newest round that has a model. While nothing changes, it lists nothing."""
        known, exists = self._newest, self._folder.exists
        if not known or exists(_model_path(known + 1)) or not exists(_model_path(known)):
            self._newest = max(paths.numbers(self._folder.children(paths.CLIENTS)), default=0)
        return self._newest

    def has_upload(self, round: int) -> bool:
        try:
            return (self._folder / paths.uploads(round)).exists(self._file)
        except StorageError:  # We may lack the right to read. An upload never replaces another.
            return False

    def upload(self, offer: Offer, upload: Buffer) -> None:
        self._check(offer, upload)
        if self._patiently(self._open_round) > offer.round:
            raise RoundClosedError(f"Round {offer.round} is closed.")
        if records.sha256(self._patiently(lambda: self._folder.read(_CONFIG))) != offer.id:
            raise RoundClosedError(f"Round {offer.round} has another config now.")
        uploads = self._folder / paths.uploads(offer.round)
        if not self._patiently(lambda: uploads.create(self._file, bytes(upload))):
            raise RoundClosedError(f"Round {offer.round} has another upload from this client.")

    def _check(self, offer: Offer, upload: Buffer) -> None:
        """Makes the round's own checks, as a server would."""
        sent, weighted, refusal = safetensors.decode(offer.model), False, None
        with contextlib.suppress(FedbeamError):
            if self._run:
                config = self._run.config()
                weighted = bool(config.settings.model and config.settings.model.is_weighted)
                refusal = Participants(self._run, offer.round, config).refusal(self._name)
        if refusal:
            raise DataError(refusal)
        model = SentModel(Model.of(sent.tensors(), sent.metadata, None), lambda: offer.model)
        validate(ModelValidator(model, offer.round, weighted, None, NO_LIMIT), upload)

    def rejection(self, round: int, sha256: str) -> str | None:
        return read_rejection(self._run, round, self._name) if self._run else None

    def _patiently(self, ask: Callable[[], Result]) -> Result:
        return self._patience.retry(ask, StorageError)


def read_rejection(run: Run, round: int, client: str) -> str | None:
    """Returns why a committed round left a client's upload out, if its records are within reach."""
    with contextlib.suppress(StorageError, RunError):
        if run.is_committed(round) and (commit := run.commit(round)).counts.rejected:
            return run.record(commit).rejected.get(client)
    return None


def _unless_stopped(call: Callable[[], Result], stop: threading.Event) -> Result | None:
    """Returns the result of a call that may wait long, or `None` as soon as `stop` is set."""
    future: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()  # A pool's would hold up the exit.
    while not stop.is_set():
        if concurrent.futures.wait([future], _STOP_POLL_SECONDS).done:
            return future.result()
    return None


def _model_path(round: int) -> str:
    return paths.published(round - 1, paths.CLIENT_INIT, is_model=True)
