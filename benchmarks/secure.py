"""Secure aggregation: the server's work for one cohort, beside the unmasking in Flower's SecAgg."""

import pathlib
import sys
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.timing import Row, command, duration, seconds, speedup

DEVICES, DROPPED, THRESHOLD, LENGTH, MODULUS = 100, 10, 67, 1_000_000, 1 << 32
PEERS_PYTHON = pathlib.Path(__file__).parents[1] / ".venv-peers" / "bin" / "python"


def cpu(action):
    return seconds(action, time.process_time)


def secure_cohort(scratch: pathlib.Path) -> Iterator[Row]:
    serving, job = ours()
    shares, masks = map(float, command(PEERS_PYTHON, "-m", "benchmarks.secure").split())
    what = f"CPU for a cohort of {DEVICES} with 1 M elements and {DROPPED} dropouts"
    yield Row(what, f"{duration(serving)} in the server and {duration(job)} in the round")
    yield speedup("All of that", serving + job, shares + masks, "Flower's unmasking", 2)
    yield speedup("All of that", serving + job, masks, "Flower's masks alone", 2)


def secure_masks(scratch: pathlib.Path) -> Iterator[Row]:
    from fedbeam.privacy.masking import Vector

    keys, zeros = [number.to_bytes(32) for number in range(40)], np.zeros(LENGTH, np.uint64)
    # Just above a power of two, half of the samples are discarded.
    moduli = {"2^23": 2**23, "2^32": 2**32, "2^62": 2**62, "1,000,003": 1_000_003}
    for name, modulus in (moduli | {"2^20 + 1": 2**20 + 1, "2^61 + 1": 2**61 + 1}).items():
        vector = Vector("update:0", LENGTH, modulus)
        tries = (cpu(lambda v=vector: v.add_masks(zeros, bytes(32), keys, [])) for _ in range(3))
        each = min(tries) / len(keys)
        yield Row(f"A mask of 1 M elements modulo {name}", duration(each), "5 ms", each < 0.005)


def ours() -> tuple[float, float]:
    """Returns the CPU time of every message and of storing the cohort, and that of its fold."""
    from fedbeam.clients.secure import Participant
    from fedbeam.engine.aggregators.masked import unmask
    from fedbeam.formats import cohort
    from fedbeam.privacy.masking import Vector
    from fedbeam.serving.protocols.secure_exchange import Exchange, parse_masked, sum_masked

    vectors, spent = [Vector("update:0", LENGTH, MODULUS)], 0.0
    exchange = Exchange(vectors, DEVICES, THRESHOLD, THRESHOLD)
    devices = dict(enumerate(Participant(DEVICES, THRESHOLD) for _ in range(DEVICES)))
    values = np.random.default_rng(0).integers(0, 1 << 22, LENGTH).astype(np.uint64)

    def server(call, *arguments):
        nonlocal spent
        began = time.process_time()
        result = call(*arguments)
        spent += time.process_time() - began
        return result

    for position, device in devices.items():
        server(exchange.take_keys, position, device.keys)
    listed = server(exchange.close_keys, devices)
    for position, device in devices.items():
        server(exchange.take_shares, position, device.share(listed))
    shares = server(exchange.close_shares, devices)
    included = [position for position in devices if position % (DEVICES // DROPPED)]
    uploads = [devices[n].mask(shares[n], {vectors[0]: values}) for n in included]
    for upload in uploads:
        server(parse_masked, vectors, upload)
    request = server(exchange.close_inputs, included)
    for position in included:
        server(exchange.take_response, position, devices[position].unmask(request))
    keys, sums = server(exchange.close_responses), server(sum_masked, vectors, uploads)
    _, upload, private = server(cohort.encode, keys, sums, [b""] * len(included))

    began = time.process_time()
    stored = cohort.decode(upload, lambda name: private)
    total = unmask(stored.keys, {"update:0": stored.masked_sum("update:0")})["update:0"]
    job = time.process_time() - began
    assert (total == values * np.uint64(len(included))).all()
    return spent, job


def flower() -> tuple[float, float]:
    """Returns the CPU time of the functions that Flower's unmask stage calls, as often as it does.

    Rebuilding a key is so slow that one of each kind is timed, and that time is multiplied.
    """
    import os

    from flwr.common.secure_aggregation.crypto.shamir import combine_shares, create_shares
    from flwr.common.secure_aggregation.crypto.symmetric_encryption import generate_shared_key
    from flwr.common.secure_aggregation.ndarrays_arithmetic import (
        parameters_mod,
        parameters_subtraction,
    )
    from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen
    from flwr.supercore.primitives import asymmetric

    private, public = asymmetric.generate_key_pairs()
    private, public = (
        asymmetric.private_key_to_bytes(private),
        asymmetric.public_key_to_bytes(public),
    )
    included, rebuilding = DEVICES - DROPPED, 0.0
    for secret, count in ((os.urandom(32), included), (private, DROPPED)):
        shares = create_shares(secret, THRESHOLD, DEVICES)[:included]
        rebuilding += count * cpu(lambda shares=shares: combine_shares(shares))

    began, total = time.process_time(), [np.zeros(LENGTH, np.int64)]
    for number in range(included + DROPPED * (DEVICES - 1)):
        key = number.to_bytes(32)
        if number >= included:
            pair = asymmetric.bytes_to_private_key(private), asymmetric.bytes_to_public_key(public)
            key = generate_shared_key(*pair)
        total = parameters_subtraction(total, pseudo_rand_gen(key, MODULUS, [(LENGTH,)]))
    parameters_mod(total, MODULUS)
    return rebuilding, time.process_time() - began


if __name__ == "__main__":
    sys.stdout.write("{} {}\n".format(*flower()))
