import concurrent.futures
import ctypes
import gc
import multiprocessing
import sys

import psutil
import pytest
import tensorflow as tf

import fedbeam
from tests.support.corpus import Case


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("_arenas", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_bins", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("_free", ctypes.c_size_t * 2),
    )


def in_use():
    """Not the resident set: freed memory that malloc keeps moves that by tens of megabytes."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    heap, process = mallinfo(), psutil.Process()
    return {
        "bytes": heap.mapped + heap.allocated,
        "objects": sys.getallocatedblocks(),
        "descriptors": process.num_fds(),
    }


def growth_over_rounds(name, run):
    case, usage = Case(name), {}
    case.init(run)
    for round in range(1, 201):
        case.upload(run, round)
        fedbeam.run_round(run)
        if round in (40, 200):
            usage[round] = in_use()
    growth = {kind: usage[200][kind] - usage[40][kind] for kind in usage[40]}
    return growth, tf.io.gfile.glob("ram://fedbeam-*/*")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dp_noise-v1", "fedavg_momentum-v2", "federated_select-v1"])
def test_200_rounds_leave_memory_and_files_flat(name, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))

    # In a process of its own, where nothing that other tests left running can allocate.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        growth, in_memory = fresh.submit(growth_over_rounds, name, tmp_path / "run").result()

    assert growth["objects"] < 5000
    assert growth["bytes"] < 8 << 20
    assert growth["descriptors"] <= 0
    assert not [*temporary.iterdir(), *in_memory]
