"""Times Flower, NVIDIA FLARE or a bare loop. The first two need the peers' environment.

python -m benchmarks.peers PEER FOLDER COUNT ... prints the seconds for each count of updates.
FOLDER holds update.npz. Each peer reads its own format from files that are made here.

python -m benchmarks.peers bucket URL OPTIONS prints the seconds for the uploads in a folder.
"""

import concurrent.futures
import functools
import json
import os
import pathlib
import shutil
import sys

import numpy as np

from benchmarks.timing import DISTINCT_BYTES, best, best_threads, repeat

TILE_VALUES, SIDE_BY_SIDE = 1 << 18, 8


def flower(tensors):
    from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, serde
    from flwr.proto.transport_pb2 import Parameters
    from flwr.server.strategy.aggregate import aggregate_inplace

    def write(update):
        parameters = ndarrays_to_parameters(list(update.values()))
        return serde.parameters_to_proto(parameters).SerializeToString()

    def load(path):
        stored = Parameters.FromString(pathlib.Path(path).read_bytes())
        return None, FitRes(Status(Code.OK, ""), serde.parameters_from_proto(stored), 10, {})

    return write, lambda files: aggregate_inplace(list(map(load, files)))


def flare(tensors, weighs=False):
    from nvflare.app_common.aggregators.weighted_aggregation_helper import WeightedAggregationHelper
    from safetensors.numpy import load_file, save

    def add(files):
        # A plan's updates come already weighted, so there FLARE is spared the multiplication too.
        helper = WeightedAggregationHelper(weigh_by_local_iter=weighs)
        for path in files:
            helper.add(load_file(path), 10.0, path, 0)
        return helper.get_result()

    return save, add


def bare_loop(tensors, checks=False):
    """Reads flat arrays side by side, a tile at a time, and adds them. It parses nothing."""
    from fastcrc import crc32

    size = sum(tensor.size for tensor in tensors.values())

    def add(files):
        total, tile = np.zeros(size, "f4"), np.empty(TILE_VALUES, "f4")
        for first in range(0, len(files), SIDE_BY_SIDE):
            handles = [os.open(path, os.O_RDONLY) for path in files[first : first + SIDE_BY_SIDE]]
            for start in range(0, size, TILE_VALUES):
                values, part = tile[: size - start], total[start : start + TILE_VALUES]
                for handle in handles:
                    os.preadv(handle, [values], 4 * start)
                    if checks:
                        crc32.iscsi(values.view("u1").data)
                        values.dot(values)
                    part += values
            for handle in handles:
                os.close(handle)

    return lambda update: b"".join(tensor.tobytes() for tensor in update.values()), add


def bucket(url, options):
    """Threads list and download with fsspec, and feed one helper of FLARE's."""
    import fsspec
    from nvflare.app_common.aggregators.weighted_aggregation_helper import WeightedAggregationHelper
    from safetensors.numpy import load

    fs, folder = fsspec.url_to_fs(url, use_listings_cache=False, **json.loads(options))

    def add(threads):
        helper = WeightedAggregationHelper()
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            list(
                pool.map(
                    lambda path: helper.add(load(fs.cat_file(path)), 10.0, path, 0), fs.find(folder)
                )
            )
        return helper.get_result()

    print(min(best(lambda threads=threads: add(threads), 2) for threads in (4, 16)))


def main(peer, folder, *counts):
    tensors = dict(np.load(f"{folder}/update.npz"))
    weighing = functools.partial(flare, weighs=True)
    peers = {"flower": flower, "flare": flare, "flare-weighing": weighing}
    peers |= {"bare": bare_loop, "checked": functools.partial(bare_loop, checks=True)}
    write, add = peers[peer](tensors)
    (own := pathlib.Path(folder, peer)).mkdir()
    most, size = max(map(int, counts)), sum(tensor.nbytes for tensor in tensors.values())
    files = [str(own / str(client)) for client in range(min(most, DISTINCT_BYTES // size))]
    for client, path in enumerate(files):
        update = {name: tensor * np.float32(1 + client / 1e6) for name, tensor in tensors.items()}
        pathlib.Path(path).write_bytes(write(update))
    os.sync()
    files = repeat(files, most)
    print(json.dumps([best_threads(add, files[: int(count)])[0] for count in counts]))
    shutil.rmtree(own)


if __name__ == "__main__":
    bucket(*sys.argv[2:]) if sys.argv[1] == "bucket" else main(*sys.argv[1:])
