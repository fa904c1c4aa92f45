"""A tff.program that adds up the `count` feature of its clients' examples, for two rounds.

python examples/program.py              two `fedbeam client` processes take part
python examples/program.py --simulate   the same program, with no devices
"""

import argparse
import asyncio
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from fedbeam import program
from fedbeam.protos import ExampleSelector

POPULATION, COLLECTION = "test/population", "app:/example"
COUNTS = {"first": [0, 3, 5, 1], "second": [2, 4]}
ROUNDS = 2


@tff.tensorflow.computation(tff.SequenceType(np.str_))
def sum_counts(examples: tf.data.Dataset) -> tf.Tensor:
    def add(total: tf.Tensor, example: tf.Tensor) -> tf.Tensor:
        parsed = tf.io.parse_single_example(example, {"count": tf.io.FixedLenFeature([], tf.int64)})
        return total + tf.cast(parsed["count"], tf.int32)

    return examples.reduce(0, add)


@tff.federated_computation(
    tff.FederatedType(np.int32, tff.SERVER),
    tff.FederatedType(tff.SequenceType(np.str_), tff.CLIENTS),
)
def add_counts(state: tff.Value, examples: tff.Value) -> tuple[tff.Value, tff.Value]:
    total = tff.federated_sum(tff.federated_map(sum_counts, examples))
    clients = tff.federated_sum(tff.federated_value(1, tff.CLIENTS))
    new_state = tff.federated_map(tff.tensorflow.computation(lambda a, b: a + b), (state, total))
    return new_state, tff.federated_zip((clients,))


async def count(
    source: tff.program.FederatedDataSource, releases: tff.program.ReleaseManager
) -> None:
    update = program.FederatedComputation(add_counts, name="count")
    clients, state = source.iterator(), 0
    for round in range(1, ROUNDS + 1):
        state, metrics = update(state, clients.select(len(COUNTS)))
        await releases.release(metrics, key=f"metrics/{round}")
    await releases.release(state, key="result")


def write_clients(folder: Path) -> Path:
    for client, counts in COUNTS.items():
        with tf.io.TFRecordWriter(str(folder / f"{client}.tfrecord")) as writer:
            for number in counts:
                example = tf.train.Example()
                example.features.feature["count"].int64_list.value.append(number)
                writer.write(example.SerializeToString())
    return folder


@contextlib.contextmanager
def devices(port: int, data: Path) -> Iterator[list[subprocess.Popen]]:
    command = [sys.executable, "-m", "fedbeam", "client", f"--server=http://localhost:{port}"]
    command += [f"--population={POPULATION}", f"--rounds={ROUNDS}"]
    processes = [
        subprocess.Popen([*command, f"--data={COLLECTION}={data / client}.tfrecord"])
        for client in COUNTS
    ]
    try:
        yield processes
        for process in processes:
            process.wait(60)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--simulate", action="store_true", help="use no devices")
    parser.add_argument("--run", help="keep the rounds in this folder")
    arguments = parser.parse_args()
    releases = tff.program.MemoryReleaseManager()
    with (
        tempfile.TemporaryDirectory() as folder,
        program.FederatedContext(POPULATION, run=arguments.run) as context,
    ):
        data = write_clients(Path(folder))
        selector = ExampleSelector(collection_uri=COLLECTION)
        if arguments.simulate:
            asyncio.run(count(program.SimulatedDataSource(data, selector), releases))
        else:
            with devices(context.server_port, data):
                asyncio.run(count(program.FederatedDataSource(POPULATION, selector), releases))
    for key, value in releases.values().items():
        print(key, value)


if __name__ == "__main__":
    main()
