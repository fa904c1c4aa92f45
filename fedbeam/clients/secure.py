"""A device's side of secure aggregation: its keys and masks, and its calls to the server."""

import contextlib
import secrets
import textwrap
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from fedbeam.clients import protocol
from fedbeam.clients.connection import Connection, operation_result, parse
from fedbeam.errors import DataError, FedbeamError, RefusedError, ServerError
from fedbeam.privacy import sharing
from fedbeam.privacy.masking import LARGEST_MODULUS, Vector
from fedbeam.protos import devices_pb2 as pb

Kind = TypeVar("Kind", bound=Message)

_SHORTEST_POLL, _USUAL_POLL, _LONGEST_POLL = 0.01, 0.5, 60
_POLLED = {
    kind.DESCRIPTOR.full_name: kind
    for kind in (
        pb.AdvertiseKeysMetadata,
        pb.ShareKeysMetadata,
        pb.SubmitSecureAggregationResultMetadata,
    )
}


class LeftCohort(Exception):
    """The device did not see its cohort to the end. The message says why."""

    def __init__(self, reason: str, may_count: bool) -> None:
        super().__init__(reason)
        self.may_count = may_count
        """Whether its input may be in a total all the same, so that it must not be sent again."""


class Participant:
    """One device's secrets in one cohort. Each step takes the server's message, and answers it.

    A step raises DataError if that message could weaken the masks, or is malformed.
    """

    def __init__(self, size: int, threshold: int) -> None:
        if not 2 <= threshold <= size:
            raise DataError(f"the threshold {threshold} does not suit a cohort of {size}")
        self._most, self._threshold = size, threshold
        self._noise, self._encryption = sharing.KeyPair(), sharing.KeyPair()
        self._self_key = secrets.token_bytes(sharing.KEY_BYTES)
        self.keys = pb.PublicKeys(noise=self._noise.public, encryption=self._encryption.public)
        self._held: dict[int, pb.SharePair] = {}
        """Its shares of its peers' keys."""

    def share(self, key_list: pb.KeyList) -> pb.EncryptedShares:
        """Returns the shares of its two secret keys, each pair encrypted for one other device."""
        self._listed, self._session = list(key_list.keys), key_list.session_id
        size = len(self._listed)
        filled = {n: keys for n, keys in enumerate(self._listed) if keys.noise or keys.encryption}
        if size > self._most or len(filled) < self._threshold:
            raise DataError("the list of keys has too many devices, or too few")
        if len(self._session) != sharing.KEY_BYTES:
            raise DataError("the session id is not 32 bytes long")
        pairs = {n: (keys.noise, keys.encryption) for n, keys in filled.items()}
        own = [n for n, pair in pairs.items() if pair == (self.keys.noise, self.keys.encryption)]
        if len(own) != 1:
            raise DataError("the list of keys does not hold this device's exactly once")
        self._position = own[0]
        del filled[self._position]
        self._channels = {n: self._encryption.agree(keys.encryption) for n, keys in filled.items()}
        self._mask_keys = {n: self._noise.agree(keys.noise) for n, keys in filled.items()}
        noise, self_keys = (
            sharing.split(key, size, self._threshold)
            for key in (self._noise.private, self._self_key)
        )
        self._own_share, sealed = self_keys[self._position], [b""] * size
        for n, key in self._channels.items():
            pair = pb.SharePair(noise_key_share=noise[n], self_key_share=self_keys[n])
            sealed[n] = sharing.encrypt(key, pair.SerializeToString())
        return pb.EncryptedShares(pairs=sealed)

    def mask(self, shares: pb.EncryptedShares, inputs: Mapping[Vector, np.ndarray]) -> bytes:
        """Returns the upload of its masked vectors. Its peers are those who sent it shares."""
        if len(shares.pairs) != len(self._listed):
            raise DataError("the list of shares is not as long as that of keys")
        for n, sealed in enumerate(shares.pairs):
            if sealed and n != self._position:
                if n not in self._channels:
                    raise DataError("a device that has no keys sent shares")
                self._held[n] = _parse_pair(sharing.decrypt(self._channels[n], sealed))
        self._require_threshold(len(self._held))
        add = [self._self_key, *(self._mask_keys[n] for n in self._held if n < self._position)]
        subtract = [self._mask_keys[n] for n in self._held if n > self._position]
        masked = pb.MaskedVectors()
        for vector, values in inputs.items():
            hidden = vector.add_masks(values, self._session, add, subtract)
            masked.vectors[vector.name].values = vector.pack(hidden)
        return masked.SerializeToString()

    def unmask(self, request: pb.UnmaskingRequest) -> pb.UnmaskingResponse:
        """Returns one kind of share for each peer, and forgets them so as never to give both."""
        held, self._held = self._held, {}
        dropped = {number - 1 for number in request.dropped}
        if len(dropped) != len(request.dropped) or not dropped <= held.keys():
            raise DataError("the list of dropped devices names one twice, or one that is no peer")
        self._require_threshold(len(held) - len(dropped))
        shares = [pb.UnmaskingResponse.Share() for _ in self._listed]
        shares[self._position].self_key_share = self._own_share
        for n, pair in held.items():
            if n in dropped:
                shares[n].noise_key_share = pair.noise_key_share
            else:
                shares[n].self_key_share = pair.self_key_share
        return pb.UnmaskingResponse(shares=shares)

    def _require_threshold(self, peers: int) -> None:
        if peers + 1 < self._threshold:
            raise DataError("fewer devices remain than the threshold")


class SecureSubmission:
    """A device's calls from joining a cohort to unmasking it.

    `on_submit` is called just before the call after which its input may count.
    """

    def __init__(
        self, connection: Connection, task: pb.TaskAssignment, on_submit: Callable[[], None]
    ) -> None:
        self._connection, self._on_submit = connection, on_submit
        self._to = task.aggregation_data_forwarding_info
        self._names = {"aggregation": task.aggregation_id, "token": task.authorization_token}
        self._submitted = False

    def send(self, secure: Mapping[str, np.ndarray], checkpoint: bytes | None) -> None:
        """Sends the secure tensors under masks, and the checkpoint beside them.

        Raises:
            LeftCohort: The server dismissed the device or broke the protocol, or it had to stop.
            ServerError: The server refused a call, or its moduli cannot hold these tensors.
        """
        try:
            self._exchange(secure, checkpoint)
        except DataError as error:
            self._abort(str(error))
            raise LeftCohort(f"The device left its cohort: {error}.", self._submitted) from None
        except RefusedError as error:
            # A server whose tokens work only once refuses the repeat of a submit that it took.
            is_out = error.status in (400, 404) or (
                error.status == 401 and not self._connection.may_have_acted
            )
            if error.status == 409 or (self._submitted and not is_out):
                raise LeftCohort(str(error), may_count=True) from None
            raise
        except FedbeamError:
            self._abort("the device failed")
            raise

    def _exchange(self, secure: Mapping[str, np.ndarray], checkpoint: bytes | None) -> None:
        start = self._step(protocol.START_SECURE, pb.Empty(), pb.StartSecureAggregationResponse)
        self._to = start.forwarding_info
        self._names["token"] = start.client_token or self._names["token"]
        inputs = {_vector(start, name, values): values.ravel() for name, values in secure.items()}
        device = Participant(start.cohort.size, start.cohort.threshold)

        advertised = pb.AdvertiseKeysRequest(advertised=pb.AdvertiseKeys(keys=device.keys))
        keys = self._step(protocol.ADVERTISE_KEYS, advertised, pb.AdvertiseKeysResponse)
        shared = pb.ShareKeysRequest(shares=device.share(keys.key_list))
        received = self._step(protocol.SHARE_KEYS, shared, pb.ShareKeysResponse)

        masked = device.mask(received.shares, inputs)
        submit = pb.SubmitSecureAggregationResultRequest()
        self._connection.upload(start.masked_resource, masked, compress=False)
        submit.masked_resource_name = start.masked_resource.resource_name
        if checkpoint is not None:
            self._connection.upload(start.plain_resource, checkpoint, compress=False)
            submit.plain_resource_name = start.plain_resource.resource_name
        self._on_submit()
        self._submitted = True
        asked = self._step(protocol.SUBMIT_MASKED, submit, pb.SubmitSecureAggregationResultResponse)
        response = pb.UnmaskRequest(response=device.unmask(asked.request))
        with contextlib.suppress(FedbeamError):  # It is included, whatever the reply.
            self._connection.call(self._to, protocol.UNMASK, response, pb.Empty, **self._names)

    def _step(self, path: str, request: Message, reply: type[Kind]) -> Kind:
        """Makes a call, and polls its operation until that is done."""
        operation = self._connection.call(self._to, path, request, pb.Operation, **self._names)
        while not operation.done:
            if not operation.name.startswith(protocol.OPERATIONS):
                raise DataError("an unfinished operation has no name")
            pause = _polling_interval(operation.metadata)
            if (polled := self._connection.poll(self._to, operation.name, pause)) is None:
                raise DataError("it was told to stop")
            operation = polled
        if operation.HasField("error"):
            reason = f"The server said: {textwrap.shorten(operation.error.message, 300)}"
            raise LeftCohort(reason, may_count=False)
        return operation_result(operation, reply)

    def _abort(self, reason: str) -> None:
        status = pb.Status(code=protocol.INTERNAL, message=reason)
        request = pb.AbortSecureAggregationRequest(status=status)
        self._connection.notify(self._to, protocol.ABORT_SECURE, request, **self._names)


def _vector(start: pb.StartSecureAggregationResponse, name: str, values: np.ndarray) -> Vector:
    modulus = start.aggregands[name].modulus if name in start.aggregands else 0
    if not 2 <= modulus <= LARGEST_MODULUS:
        raise ServerError(f"The server gave no usable modulus for {name}. Check the server.")
    is_whole = values.size and values.dtype.kind in "iu"
    if not (is_whole and int(values.min()) >= 0 and int(values.max()) < modulus):
        raise ServerError(
            f"The secure input {name} must hold whole numbers from 0 to {modulus - 1}, and does "
            "not. Check the examples, and the bound of the plan's secure sum."
        )
    return Vector(name, values.size, modulus)


def _parse_pair(data: bytes) -> pb.SharePair:
    try:
        pair = pb.SharePair.FromString(data)
    except DecodeError:
        pair = pb.SharePair()
    if not len(pair.noise_key_share) == len(pair.self_key_share) == sharing.SHARE_BYTES:
        raise DataError("a pair of shares is malformed")
    return pair


def _polling_interval(metadata: pb.Any) -> float:
    kind = _POLLED.get(metadata.type_url.rpartition("/")[2])
    if kind is None:
        return _USUAL_POLL
    asked = protocol.seconds(parse(metadata.value, kind).polling_interval)  # type: ignore[attr-defined]
    return min(max(asked, _SHORTEST_POLL), _LONGEST_POLL)
