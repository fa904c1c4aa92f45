"""Devices whose every call a test makes, over HTTP and by the protocol's field numbers."""

import collections
import time

import numpy as np

from fedbeam import checkpoints
from fedbeam.clients.secure import Participant
from fedbeam.privacy.masking import Vector
from fedbeam.protos import devices_pb2 as pb
from tests.serving import wire
from tests.serving.servers import PATIENCE

ABORTED = 10
STEPS = ("start", "advertisekeys", "sharekeys", "submit", "unmask")
_RESPONSES = {
    "start": "StartSecureAggregationResponse",
    "advertisekeys": "AdvertiseKeysResponse",
    "sharekeys": "ShareKeysResponse",
    "submit": "SubmitSecureAggregationResultResponse",
}


def field(number, data):
    size, prefix = len(data), b""
    while size > 127:
        size, prefix = size >> 7, prefix + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + prefix + bytes([size]) + data


class Device(wire.Device):
    """`secure` has its secure tensors by vector name, and `plain` the others."""

    def __init__(self, url, secure, plain=None, key=None):
        super().__init__(url, headers={"x-goog-api-key": key} if key else {})
        self.secure, self.checkpoint = secure, checkpoints.encode(plain) if plain else None
        self.results, self.calls, self.dismissal = {}, collections.OrderedDict(), None
        self.has_task = self.ask()
        self.token = self.has_task and self.authorization

    def call(self, verb, body=b""):
        token = self.authorization if verb == "start" else self.token
        path = f"/v1/secureaggregations/{self.aggregation}/clients/{token}:{verb}"
        return self.post(path, body)

    def send(self, verb, body=None):
        """Makes the step's call, by default with the right message."""
        body = self.message(verb) if body is None else body
        self.calls[verb] = body, self.call(verb, body)
        return self.calls[verb][1]

    def message(self, verb):
        if verb == "start":
            return b""
        if verb == "advertisekeys":
            cohort = wire.fields(wire.fields(self.results["start"])[3])
            self.participant = Participant(cohort[1], cohort[2])
            return field(3, field(1, self.participant.keys.SerializeToString()))
        if verb == "sharekeys":
            listed = pb.KeyList.FromString(wire.fields(self.results["advertisekeys"])[1])
            return field(3, self.participant.share(listed).SerializeToString())
        if verb == "submit":
            self.upload_all()
            names = [self.resource_name(4), *([self.resource_name(5)] if self.checkpoint else [])]
            return b"".join(field(3 + n, name.encode()) for n, name in enumerate(names))
        asked = pb.UnmaskingRequest.FromString(wire.fields(self.results["submit"]).get(1, b""))
        return field(3, self.participant.unmask(asked).SerializeToString())

    @property
    def moduli(self):
        start = pb.StartSecureAggregationResponse.FromString(self.results["start"])
        return {name: start.aggregands[name].modulus for name in start.aggregands}

    def upload_all(self):
        shares = pb.EncryptedShares.FromString(wire.fields(self.results["sharekeys"])[1])
        inputs = {
            Vector(name, np.size(values), self.moduli[name]): np.ravel(values)
            for name, values in self.secure.items()
        }
        self.masked = self.participant.mask(shares, inputs)
        uploads = {4: self.masked, 5: self.checkpoint}
        return [self.put(number, body).status for number, body in uploads.items() if body]

    def put(self, number, body):
        self.resource = self.resource_name(number)
        return self.upload(body)

    def resource_name(self, number):
        return wire.text(self.results["start"], number, 2)

    def poll(self, verb):
        name = wire.text(self.calls[verb][1].body, 1)
        return wire.request("GET", f"{self.url}/v1/{name}?%24alt=proto", None, self.headers)

    def wait(self, verb):
        """Polls the step's operation to its end, and says whether the device is still in."""
        end, reply = time.monotonic() + PATIENCE, self.calls[verb][1]
        while reply.status == 200 and not (operation := wire.fields(reply.body)).get(3):
            assert time.monotonic() < end
            if verb != "start":  # A real device would otherwise poll with no pause.
                kind = _RESPONSES[verb].replace("Response", "Metadata")
                assert wire.text(operation[2], 1) == wire.PACKAGE + kind
                assert wire.fields(wire.fields(operation[2])[2])[1]
            time.sleep(0.003)
            reply = self.poll(verb)
        if reply.status != 200:
            self.dismissal = f"{reply.status} {reply.body.decode()}"
        elif 4 in operation:
            assert wire.fields(operation[4])[1] == ABORTED
            self.dismissal = wire.text(operation[4], 2)
        else:
            assert wire.text(operation[5], 1) == wire.PACKAGE + _RESPONSES[verb]
            self.results[verb] = wire.fields(operation[5]).get(2, b"")
            self.token = wire.text(self.results["start"], 6)
        return self.dismissal is None


def play(devices, steps=STEPS, hurry=None):
    """Takes devices through steps, and returns those that are still in.

    `hurry` is called once they have sent each step's message, to end the wait for others.
    """
    for verb in steps:
        for device in devices:
            device.send(verb)
        if hurry:
            hurry()
        if verb != "unmask":
            devices = [device for device in devices if device.wait(verb)]
    return devices
