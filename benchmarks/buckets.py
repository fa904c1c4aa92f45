"""Rounds from a real MinIO and from the GCS emulator, which share the machine's cores."""

import concurrent.futures
import itertools
import json
import os
import pathlib
import time
from collections.abc import Iterator

import numpy as np
import obstore.store
import safetensors.numpy

import fedbeam
from benchmarks.timing import PEERS_PYTHON, REPEATS, Row, command, duration, seconds, speedup
from fedbeam.storage import Folder, open_folder
from tests.support import cloud

os.environ.update(NO_GCE_CHECK="true", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
os.environ.update(AWS_EC2_METADATA_DISABLED="true")

# The values in each of 20 tensors, and the number of uploads.
SIZES = {"40 kB": (500, 2000), "4 MB": (50_000, 160)}
DELAY = 0.03

_numbers = itertools.count()


def buckets(scratch: pathlib.Path) -> Iterator[Row]:
    stores = {"MinIO": cloud.minio, "the GCS emulator": cloud.fake_gcs}
    for (name, start), (size, (values, count)) in itertools.product(stores.items(), SIZES.items()):
        random, label = np.random.default_rng(0), f"{count:,} uploads of {size} from {name}"
        model = {f"layer{n}": random.random(values, "f4") for n in range(20)}
        files = {
            f"{client}": safetensors.numpy.save(
                {n: t + random.random(values, "f4") / 100 for n, t in model.items()},
                {"num_examples": f"{10 + client % 50}"},
            )
            for client in range(count)
        }
        (local := open_folder(scratch / f"{next(_numbers)}")).write_all(files)
        with start() as store:
            (uploads := store.folder("uploads")).write_all(files)
            wall, cpu = _time_round(model, uploads, store.folder)
            options = json.dumps(store.options)
            peer = command(PEERS_PYTHON, "-m", "benchmarks.peers", "bucket", uploads, options)
            yield speedup(f"A round of {label}", wall, float(peer), "fsspec and FLARE", 2)

            _, fold = _time_round(model, local, lambda run: open_folder(scratch / run))
            ratio = cpu / (_time_download(store, files) + fold)
            figure = f"{duration(cpu / count)}: {ratio:.2f}x a bare download and a local round"
            yield Row("Its CPU for each upload", figure, "1.5x", ratio <= 1.5)

            uploads.write_all({path: files[path][:-1] for path in list(files)[::100]})
            store.folder("few").write_all(dict(list(files.items())[:10]))
            with cloud.proxy(store) as proxy:
                (few, limit), (few_delayed, delayed) = (
                    _time_behind(proxy, delay, model) for delay in (0, DELAY)
                )
            fixed = few_delayed - few
            measure = f"With 1% bad uploads, {DELAY * 1000:g} ms of latency against none"
            yield Row(measure, f"{delayed / limit:.2f}x the time", "1.3x", delayed <= 1.3 * limit)
            ratio = (delayed - fixed) / limit
            measure = f"The same, less the {duration(fixed)} that latency adds to a round of 10"
            yield Row(measure, f"{ratio:.2f}x the time", "1.3x", ratio <= 1.3)
        local.delete("")


def _time_behind(proxy: cloud.Proxy, delay: float, model: dict) -> list[float]:
    """Returns the seconds of a round of the few uploads, and of them all."""
    proxy.configure(delay=delay)
    folder = proxy.store.folder
    return [_time_round(model, folder(name), folder)[0] for name in ("few", "uploads")]


def _time_round(model: dict, uploads: Folder, run_folder) -> tuple[float, float]:
    """Returns the best seconds of a round, and of this process's CPU in it."""
    times = []
    for _ in range(REPEATS):
        fedbeam.init_run(run := run_folder(f"run-{next(_numbers)}"), model=model, min_clients=10)
        began = time.perf_counter(), time.process_time()
        fedbeam.run_round(run, 1, uploads)
        times.append((time.perf_counter() - began[0], time.process_time() - began[1]))
        run.delete("")  # The emulator slows with each object that it holds.
    return tuple(np.min(times, axis=0))


def _time_download(store: cloud.Store, files: dict) -> float:
    """Returns the CPU seconds that obstore alone takes, on eight threads."""
    settings = {"base_url": store.endpoint, "skip_signature": True}
    if store.protocol == "s3":
        keys = {"access_key_id": cloud.KEY, "secret_access_key": cloud.SECRET}
        settings = {"endpoint": store.endpoint, "region": "us-east-1", **keys}
    url = f"{store.protocol}://{cloud.BUCKET}/uploads"
    client = obstore.store.from_url(url, client_options={"allow_http": True}, **settings)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:

        def download() -> int:
            return sum(pool.map(lambda path: len(client.get(path).bytes()), files))

        return min(seconds(download, time.process_time) for _ in range(REPEATS))
