import gzip

import numpy as np
import pytest

import fedbeam
from fedbeam.engine.models import slices
from fedbeam.storage.bucket import BucketFolder
from tests.support import cloud
from tests.support.model_runs import ModelRun, saved

RULES = ["mean", "median", "trimmed-mean", "krum"]


def start(location, rule, clients, size):
    random = np.random.default_rng(0)
    model = {"w": random.random(size, "f4"), "h": np.zeros(5, "f2")}
    run = ModelRun(location, model, aggregate=rule, optimizer="adam", shard_size=4)
    run.upload_all(
        [{n: t + random.random(t.shape, "f4") for n, t in model.items()} for _ in range(clients)]
    )
    run.upload("zipped", gzip.compress(saved(model, num_examples=1), 1))
    return run


def expected(tmp_path, *arguments):
    run = start(tmp_path / "reference", *arguments)
    run.round()
    return run.savepoint()


@pytest.mark.parametrize("rule", RULES)
def test_a_bucket_gives_the_same_bytes(store, name, tmp_path, rule):
    run = start(store.folder(name), rule, 6, 1000)

    assert run.round().accepted == 7

    assert run.savepoint() == expected(tmp_path, rule, 6, 1000)
    assert fedbeam.replay(run.folder).ok


def test_an_upload_that_the_bucket_inflates_counts(s3, name, tmp_path):
    run = start(s3.folder(name), "median", 6, 1000)
    path = "uploads/000001/c0001.safetensors"
    zipped = gzip.compress(run.folder.read(path))
    run.folder._fs.pipe_file(run.folder._key(path), zipped, ContentEncoding="gzip")

    assert run.round().accepted == 7

    assert run.savepoint() == expected(tmp_path, "median", 6, 1000)


def test_many_clients_in_a_bucket_are_transposed_in_large_reads(gcs, name, tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 1 << 20)  # Read straight, a range has 64 kB.
    run, sizes, read = start(gcs.folder(name), "median", 15, 1 << 17), [], BucketFolder._read_range

    def note(folder, path, offset, size):
        sizes.append(size)
        return read(folder, path, offset, size)

    monkeypatch.setattr(BucketFolder, "_read_range", note)
    run.round()

    assert np.percentile(sizes, 50, weights=sizes, method="inverted_cdf") == 256 << 10
    assert sum(size for size in sizes if size < 256 << 10) < 0.01 * sum(sizes)
    assert run.savepoint() == expected(tmp_path, "median", 15, 1 << 17)


@pytest.fixture(scope="module")
def dask_flags():
    with cloud.dask_cluster() as cluster:
        yield ["--runner=DaskRunner", f"--dask_client_address={cluster.scheduler_address}"]


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_dask_and_a_real_store_give_the_same_bytes(dask_flags, minio, name, tmp_path, rule):
    run = start(minio.folder(name), rule, 9, 2_000_000)  # More than one slice.

    run.round(options=dask_flags)

    assert run.savepoint() == expected(tmp_path, rule, 9, 2_000_000)
    assert fedbeam.replay(run.folder, options=dask_flags).ok
