import gzip
import os
import shutil
import types

import numpy as np
import psutil
import pytest

import fedbeam
from fedbeam import checkpoints
from fedbeam.checkpoints import table, tiles
from fedbeam.errors import StorageError
from fedbeam.steps.round import fold_shard
from tests.support.plans import SmallRun, v2_plan

ZEROS = {
    "a": np.zeros(70_001, "f4"),
    "b": np.zeros(3, "f4"),
    "c": np.zeros((130, 131), "f4"),
    "d": np.zeros(20_003, "f4"),
    "m": np.zeros((), "i8"),
    "n": np.zeros((), "i8"),
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_TILE_BYTES", 100_000)


class Shard:
    """Uploads on disk, which can be folded in tiles or as whole files."""

    def __init__(self, folder, zeros=ZEROS, seed=0, plan=None):
        self.zeros, self.random = zeros, np.random.default_rng(seed)
        plan = plan or v2_plan("federated_sum", zeros)
        self.run = SmallRun(folder, plan, zeros, shard_size=100)

    def update(self, **given):
        """Values of many magnitudes, so that the order of addition shows."""
        scale = 10.0 ** self.random.integers(6)
        tensors = {
            name: (self.random.normal(size=zero.shape) * scale).astype("f4")
            if zero.dtype.kind == "f"
            else zero + 1
            for name, zero in self.zeros.items()
        }
        return checkpoints.encode({f"update/{n}": t for n, t in (tensors | given).items()})

    def fold(self, uploads, in_tiles=True):
        shutil.rmtree(self.run.uploads, ignore_errors=True)
        self.run.upload({f"{n:02d}": bytes(upload) for n, upload in enumerate(uploads)})
        (shard,) = fedbeam.begin_round(self.run.folder).shards
        with pytest.MonkeyPatch.context() as patch:
            if not in_tiles:
                patch.setattr(tiles.TileReader, "can_stream", lambda *_: False)
            partial = fold_shard(shard)
        verdicts = partial.read_verdicts()
        return types.SimpleNamespace(
            partial=shard.attempt.workspace.read(partial.path),
            reasons={int(path): reason for path, reason in verdicts.reasons.items()},
            fingerprints=(verdicts.sizes, verdicts.checksums),
        )


@pytest.mark.parametrize("seed", range(12))
def test_tiles_give_the_bits_and_records_of_whole_files(seed, tmp_path, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(tiles, "_TILE_BYTES", int(random.integers(10_000, 500_000)))
    monkeypatch.setattr(table, "_BLOCK_BYTES", int(random.choice([1, 100_000, 1 << 30])))
    sizes = [*random.integers(16_384, 90_000, random.integers(1, 6)), *random.integers(0, 300, 4)]
    zeros = {f"t{n}": np.zeros(size, "f4") for n, size in enumerate(random.permutation(sizes))}
    shard = Shard(tmp_path, zeros | {"count": np.zeros((), "i8")}, seed)
    uploads = [shard.update(count=np.int64(random.choice([1, 300]))) for _ in range(30)]
    uploads[11], uploads[17] = gzip.compress(uploads[11], 1), uploads[17][:-9]

    in_tiles = shard.fold(uploads)

    assert in_tiles == shard.fold(uploads, in_tiles=False)
    assert list(in_tiles.reasons) == [17]


def test_another_layout_of_the_same_size_gives_the_same_bits(tmp_path):
    shard = Shard(tmp_path)
    uploads = [shard.update(m=np.int64(m), n=np.int64(301 - m)) for m in [1, 300] * 5]

    in_tiles = shard.fold(uploads)

    assert in_tiles == shard.fold(uploads, in_tiles=False)


def test_a_file_of_the_same_size_whose_tensors_lie_elsewhere_still_counts(tmp_path):
    shard = Shard(tmp_path, ZEROS | {"0": np.zeros((), "i8")})
    uploads = [shard.update(**{name: np.int64(300)}) for name in "m0m0"]
    assert len(set(map(len, uploads))) == 1

    in_tiles = shard.fold(uploads)

    assert not in_tiles.reasons
    assert in_tiles == shard.fold(uploads, in_tiles=False)


def test_a_flipped_bit_anywhere_leaves_no_trace_in_the_sums(tmp_path):
    shard = Shard(tmp_path)
    good = [shard.update() for _ in range(3)]
    expected, size = shard.fold(good).partial, len(good[0])
    ends = [block.stop for block in table.find_blocks(memoryview(good[0]))]
    places = [*shard.random.integers(size, size=30), *(e + n for e in ends for n in range(-12, 9))]

    for place in [0, size - 1, *places]:
        flipped = bytearray(good[0])
        flipped[place] ^= 1
        folded = shard.fold([*good[:2], flipped, good[2]])

        assert (list(folded.reasons), folded.partial) == ([2], expected), place


def test_a_damaged_name_and_a_nan_leave_no_trace_in_the_sums(tmp_path):
    shard = Shard(tmp_path)
    good = [shard.update() for _ in range(3)]
    wrong_name = shard.update().replace(b"update/c", b"update/C")
    with_nan = shard.update(d=np.full(20_003, np.nan, "f4"))

    folded = shard.fold([*good[:2], wrong_name, with_nan, good[2]])

    assert (list(folded.reasons), folded.partial) == ([2, 3], shard.fold(good).partial)


def test_an_intact_file_that_fails_a_later_check_leaves_no_trace_in_the_sums(tmp_path):
    plan = v2_plan("federated_sum", ZEROS)
    # A maximum's NaN is looked for in each upload, once its tiles have been added.
    plan.phase[0].server_phase_v2.aggregations[1].intrinsic_uri = "federated_max"
    shard = Shard(tmp_path, plan=plan)
    good = [shard.update() for _ in range(3)]
    expected = shard.fold(good).partial

    folded = shard.fold([*good[:2], shard.update(b=np.full(3, np.nan, "f4")), good[2]])

    assert (folded.reasons, folded.partial) == ({2: "update/b holds NaN"}, expected)


def test_a_file_that_shrinks_while_it_is_open_is_judged_as_it_is_then(tmp_path, monkeypatch):
    shard, preadv = Shard(tmp_path), os.preadv
    good = [shard.update() for _ in range(3)]
    expected = shard.fold(good[:2]).partial

    def shrinking(handle, parts, offset):
        if offset:
            os.truncate(shard.run.uploads / "02", 150_000)
        return preadv(handle, parts, offset)

    monkeypatch.setattr(os, "preadv", shrinking)
    folded = shard.fold(good)

    assert (list(folded.reasons), folded.partial) == ([2], expected)


def test_a_storage_error_fails_the_shard_and_leaves_no_file_open(tmp_path, monkeypatch):
    shard, preadv = Shard(tmp_path), os.preadv
    before = psutil.Process().num_fds()

    def refusing(handle, parts, offset):
        if offset:
            raise PermissionError(13, "Permission denied")
        return preadv(handle, parts, offset)

    monkeypatch.setattr(os, "preadv", refusing)
    with pytest.raises(StorageError, match="Permission denied"):
        shard.fold([shard.update() for _ in range(5)])

    assert psutil.Process().num_fds() <= before
