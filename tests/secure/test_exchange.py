"""Both sides of a cohort's messages, with no network."""

import contextlib
import copy
import random

import numpy as np
import pytest

from fedbeam.clients.secure import Participant
from fedbeam.engine.aggregators.masked import unmask
from fedbeam.errors import DataError
from fedbeam.privacy import sharing
from fedbeam.privacy.masking import Vector
from fedbeam.protos import devices_pb2 as pb
from fedbeam.serving.protocols.secure_exchange import (
    CohortFailure,
    Exchange,
    parse_masked,
    sum_masked,
    threshold_for,
)
from tests.secure.known import KNOWN

pytestmark = pytest.mark.both

VECTORS = [Vector("a:0", 9, 2**13), Vector("b:0", 3, 1000), Vector("c:0", 1, 2**62)]


@pytest.mark.parametrize("case", KNOWN["exchanges"], ids=["four", "eight"])
def test_the_server_answers_recorded_devices_as_the_reference_server_did(case):
    vectors = [Vector(**each) for each in case["vectors"]]
    exchange = Exchange(vectors, case["n"], case["threshold"], case["threshold"])

    def recorded(name):
        clients = enumerate(case["clients"])
        return {position: bytes.fromhex(each[name]) for position, each in clients if name in each}

    for position, sent in (keys := recorded("sent_AdvertiseKeys")).items():
        exchange.take_keys(position, pb.AdvertiseKeys.FromString(sent).keys)
    assert exchange.close_keys(keys).SerializeToString().hex() == case["ShareKeysRequest"]
    for position, sent in (shares := recorded("sent_ShareKeysResponse")).items():
        exchange.take_shares(position, pb.EncryptedShares.FromString(sent))
    replies = {to: each.SerializeToString() for to, each in exchange.close_shares(shares).items()}
    assert recorded("got_MaskedInputCollectionRequest").items() <= replies.items()
    uploads = recorded("sent_MaskedInputCollectionResponse")
    assert exchange.close_inputs(uploads).SerializeToString().hex() == case["UnmaskingRequest"]
    for position, sent in recorded("sent_UnmaskingResponse").items():
        exchange.take_response(position, pb.UnmaskingResponse.FromString(sent))

    totals = unmask(exchange.close_responses(), sum_masked(vectors, uploads.values()))

    assert {name: total.tolist() for name, total in totals.items()} == case["sum"]


@pytest.mark.parametrize("seed", range(150))
def test_under_dropouts_and_damage_the_sum_is_right_or_the_cohort_fails(seed):
    draw = random.Random(seed)
    size, trouble = draw.randint(2, 12), draw.choice([0, 0.03, 0.08])
    threshold = threshold_for(size)
    exchange = Exchange(VECTORS, size, threshold, threshold)
    devices = {position: Participant(size, threshold) for position in range(size)}
    inputs = [
        {v: np.array([draw.randrange(v.modulus) for _ in range(v.length)], "u8") for v in VECTORS}
        for _ in devices
    ]

    def step(make, take):
        """Returns the messages that were taken. The devices of all others are gone."""
        taken = {}
        for position, device in list(devices.items()):
            message = make(position, device)
            if draw.random() < trouble:
                message = cut_short(message)
            with contextlib.suppress(DataError):
                if draw.random() >= trouble:
                    take(position, message)
                    taken[position] = message
                    continue
            del devices[position]
        return taken

    try:
        listed = exchange.close_keys(step(lambda _, device: device.keys, exchange.take_keys))
        shares = exchange.close_shares(step(lambda _, d: d.share(listed), exchange.take_shares))
        uploads = step(
            lambda n, device: device.mask(shares[n], inputs[n]),
            lambda _, upload: parse_masked(VECTORS, upload),
        )
        request = exchange.close_inputs(uploads)
        step(lambda _, device: device.unmask(request), exchange.take_response)
        keys = exchange.close_responses()
    except CohortFailure:
        assert len(devices) < threshold
        return

    totals = unmask(keys, sum_masked(VECTORS, uploads.values()))
    for vector in VECTORS:
        rows = [inputs[position][vector].tolist() for position in uploads]
        assert totals[vector.name].tolist() == [
            sum(c) % vector.modulus for c in zip(*rows, strict=True)
        ]
    assert [each.position for each in keys.included] == list(uploads)
    assert [each.position for each in keys.dropped] == sorted(shares.keys() - uploads.keys())


def cut_short(message):
    if isinstance(message, bytes):
        return message[:-1]
    message = copy.deepcopy(message)
    if isinstance(message, pb.PublicKeys):
        message.noise = message.noise[:-1]
    else:
        del message.ListFields()[0][1][-1]
    return message


class Seven:
    """A cohort of seven with a threshold of five, whose last device sends no keys."""

    def __init__(self):
        self.exchange = Exchange(VECTORS, 7, 5, 5)
        self.devices = [Participant(7, 5) for _ in range(6)]
        for position, device in enumerate(self.devices):
            self.exchange.take_keys(position, device.keys)
        self.listed = self.exchange.close_keys(range(6))

    def share(self):
        for position, device in enumerate(self.devices):
            self.exchange.take_shares(position, device.share(self.listed))
        return self.exchange.close_shares(range(6))

    def mask(self):
        for device, shares in zip(self.devices, self.share().values(), strict=True):
            device.mask(shares, {})

    def responses(self, included):
        self.mask()
        request = self.exchange.close_inputs(range(included))
        return [device.unmask(request) for device in self.devices[:included]]


@pytest.mark.parametrize(
    ("included", "kind"), [(6, "self_key_share"), (5, "noise_key_share")], ids=["spare", "public"]
)
@pytest.mark.parametrize("liar", [0, 4])
def test_one_wrong_bit_in_a_share_fails_the_cohort(included, kind, liar):
    cohort = Seven()
    responses = cohort.responses(included)
    share = getattr(responses[liar].shares[5], kind)
    setattr(responses[liar].shares[5], kind, share[:-1] + bytes([share[-1] ^ 1]))
    for position, response in enumerate(responses):
        cohort.exchange.take_response(position, response)

    with pytest.raises(CohortFailure, match="wrong share"):
        cohort.exchange.close_responses()


def test_the_server_takes_no_share_of_the_other_kind():
    cohort = Seven()
    response = cohort.responses(5)[0]
    for position, kind in [(5, "self_key_share"), (1, "noise_key_share"), (6, "self_key_share")]:
        wrong = copy.deepcopy(response)
        setattr(wrong.shares[position], kind, bytes(36))

        with pytest.raises(DataError, match="kinds"):
            cohort.exchange.take_response(0, wrong)


def test_the_server_takes_no_key_that_would_make_the_others_abort():
    exchange, good = Exchange(VECTORS, 3, 3, 3), Participant(3, 3).keys
    exchange.take_keys(0, good)
    fresh = sharing.KeyPair().public
    for noise in (b"", b"\2" + b"\xff" * 32, b"\4" + fresh[1:], good.encryption):
        with pytest.raises(DataError):
            exchange.take_keys(1, pb.PublicKeys(noise=noise, encryption=fresh))


@pytest.mark.parametrize(("size", "threshold"), [(3, 1), (3, 0), (3, 4), (-1, 2)])
def test_a_device_refuses_a_useless_threshold(size, threshold):
    with pytest.raises(DataError, match="threshold"):
        Participant(size, threshold)


BAD_KEY_LISTS = {
    "too long": lambda listed: listed.keys.add(),
    "too few": lambda listed: (listed.keys[1].Clear(), listed.keys[2].Clear()),
    "session id": lambda listed: setattr(listed, "session_id", bytes(31)),
    "bad point": lambda listed: setattr(listed.keys[1], "noise", b"\2" + b"\xff" * 32),
    "half a pair": lambda listed: listed.keys[1].ClearField("encryption"),
    "own absent": lambda listed: listed.keys[0].Clear(),
    "own twice": lambda listed: listed.keys[6].CopyFrom(listed.keys[0]),
}


@pytest.mark.parametrize("damage", BAD_KEY_LISTS)
def test_a_device_shares_nothing_with_a_bad_list_of_keys(damage):
    cohort = Seven()
    BAD_KEY_LISTS[damage](cohort.listed)

    with pytest.raises(DataError):
        cohort.devices[0].share(cohort.listed)


BAD_SHARES = {
    "too short": lambda pairs: pairs[:-1],
    "from no keys": lambda pairs: [*pairs[:-1], pairs[1]],
    "swapped": lambda pairs: [b"", pairs[2], pairs[1], *pairs[3:]],
    "too few": lambda pairs: [b"", b"", b"", *pairs[3:]],
}


@pytest.mark.parametrize("damage", BAD_SHARES)
def test_a_device_uploads_nothing_after_bad_shares(damage):
    cohort = Seven()
    pairs = BAD_SHARES[damage](list(cohort.share()[0].pairs))

    with pytest.raises(DataError):
        cohort.devices[0].mask(pb.EncryptedShares(pairs=pairs), {})


@pytest.mark.parametrize("dropped", [[1], [0], [8], [2, 2], [7], [2, 3]])
def test_a_device_gives_no_shares_for_a_bad_list_of_dropped_devices(dropped):
    cohort = Seven()
    cohort.mask()

    with pytest.raises(DataError):
        cohort.devices[0].unmask(pb.UnmaskingRequest(dropped=dropped))


def test_a_device_answers_only_one_request_to_unmask():
    cohort = Seven()
    cohort.responses(5)

    with pytest.raises(DataError):
        cohort.devices[0].unmask(pb.UnmaskingRequest())
