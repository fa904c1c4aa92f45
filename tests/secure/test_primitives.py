"""The primitives of secure aggregation, against the answers of Federated Compute's C++."""

import hashlib
import itertools
import random

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedbeam.errors import DataError
from fedbeam.privacy import sharing
from fedbeam.privacy.masking import Vector
from tests.secure.known import KNOWN

pytestmark = pytest.mark.both

unhex = bytes.fromhex
MASKS = KNOWN["masks"]
KEY, SESSION = unhex(MASKS["key"]), unhex(MASKS["session_id"])


def masks(modulus, length, add=(KEY,), subtract=()):
    vector = Vector(MASKS["name"], length, modulus)
    return vector, vector.add_masks(np.zeros(length, "u8"), SESSION, add, subtract)


def slow_mask(modulus, length, key):
    """The mask, drawn one sample at a time."""
    bits = (modulus - 1).bit_length()
    info = SESSION + bits.to_bytes(4) + length.to_bytes(4) + MASKS["name"].encode()
    seed = hashlib.sha256(bits.to_bytes(4) + key + b"\2" + len(info).to_bytes(4) + info).digest()
    stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    draws = iter(lambda: int.from_bytes(stream.update(bytes(-(-bits // 8)))) % 2**bits, None)
    return list(itertools.islice((x % modulus for x in draws if x >= 2**bits - modulus), length))


def test_key_pairs_agree_on_the_known_keys():
    for case in KNOWN["ecdh"]:
        a, b = (sharing.KeyPair(unhex(case[f"private_{side}"])) for side in "ab")

        assert (a.public.hex(), b.public.hex()) == (case["public_a"], case["public_b"])
        assert a.agree(b.public).hex() == b.agree(a.public).hex() == case["shared"]


def test_session_ids_are_the_known_ones():
    for case in KNOWN["session_ids"]:
        pairs = [(unhex(pair["noise_pk"]), unhex(pair["enc_pk"])) for pair in case["pairs"]]

        assert sharing.session_id(pairs).hex() == case["session_id"]


def test_frames_are_the_known_ones_and_show_tampering(monkeypatch):
    for case in KNOWN["aes_gcm"]:
        key, message, frame = (unhex(case[name]) for name in ("key", "plaintext", "framed"))
        monkeypatch.setattr(sharing.secrets, "token_bytes", lambda size, frame=frame: frame[:size])

        assert (sharing.encrypt(key, message), sharing.decrypt(key, frame)) == (frame, message)
        for broken in (b"", frame[:-1], frame[:-1] + bytes([frame[-1] ^ 1])):
            with pytest.raises(DataError):
                sharing.decrypt(key, broken)


def test_any_threshold_of_shares_rebuilds_the_key():
    draw = random.Random(0)
    for case in KNOWN["shamir"]:
        key, threshold, known = unhex(case["secret"]), case["threshold"], case["shares"]
        for shares in (list(map(unhex, known)), sharing.split(key, len(known), threshold)):
            for count in (threshold, threshold, len(shares)):
                chosen = {n: [shares[n]] for n in draw.sample(range(len(shares)), count)}

                assert sharing.rebuild(chosen, threshold) == [key]


@pytest.mark.parametrize("seed", range(20))
def test_one_spare_share_exposes_any_wrong_bit(seed):
    draw = random.Random(seed)
    threshold = draw.randint(2, 67)
    shares = sharing.split(draw.randbytes(32), threshold + 1, threshold)
    wrong = draw.randrange(len(shares))
    shares[wrong] = (int.from_bytes(shares[wrong]) ^ 1 << draw.randrange(288)).to_bytes(36)

    with pytest.raises(DataError, match="do not agree"):
        sharing.rebuild({n: [share] for n, share in enumerate(shares)}, threshold)


def test_packing_is_the_known_one():
    for case in KNOWN["packing"]:
        vector = Vector("", len(case["values"]), case["modulus"])

        assert vector.pack(np.array(case["values"], "u8")).hex() == case["packed"]
        assert vector.unpack(unhex(case["packed"])).tolist() == case["values"]


def test_every_width_packs_as_one_string_of_bits():
    draw = random.Random(0)
    for bits, length in itertools.product(range(1, 63), (1, 8, 21)):
        values = [draw.getrandbits(bits) for _ in range(length)]
        whole, smaller = Vector("", length, 2**bits), Vector("", length, 2 ** (bits - 1) + 1)
        packed = whole.pack(np.array(values, "u8"))

        assert int.from_bytes(packed, "little") == sum(v << n * bits for n, v in enumerate(values))
        assert smaller.unpack(packed).tolist() == [value % smaller.modulus for value in values]


def test_masks_are_the_known_ones():
    for case in MASKS["single"]:
        vector, mask = masks(case["modulus"], case["length"])

        assert (mask[:12].tolist(), int(mask[-1])) == (case["first"], case["last"])
        assert hashlib.sha256(vector.pack(mask)).hexdigest() == case["sha256_of_packed"]
    for case in MASKS["combined"]:
        add, subtract = (list(map(unhex, case[side])) for side in ("add", "subtract"))

        assert masks(case["modulus"], case["length"], add, subtract)[1].tolist() == case["values"]
    swept = (masks(modulus, 16) for modulus in [*range(2, 1100), *range(1100, 70001, 37)])
    packed = b"".join(vector.pack(mask) for vector, mask in swept)
    assert hashlib.sha256(packed).hexdigest() == MASKS["sweep_sha256"]


@pytest.mark.parametrize("modulus", [2**20, 2**56, 2**20 + 1, 2**62 - 57])
@pytest.mark.parametrize(("length", "keys"), [(35_000, 1), (3, 600)])
def test_long_masks_and_many_masks_add_up_as_single_samples_do(modulus, length, keys):
    keys = [n.to_bytes(32) for n in range(keys)]
    columns = zip(*(slow_mask(modulus, length, key) for key in keys), strict=True)

    assert masks(modulus, length, (), keys)[1].tolist() == [-sum(c) % modulus for c in columns]
