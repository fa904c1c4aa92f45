"""Times a round of FedAvg in `fedbeam.simulate` and in TFF's own runtime, turn and turn about.

Both start from the same weights and train on the same examples. TFF gets them parsed and in memory;
fedbeam reads them from TFRecord files, writes every upload to disk, and commits the round.
"""

import argparse
import collections
import itertools
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

import fedbeam
from fedbeam import checkpoints
from fedbeam.compiler.federated import temporary_runtime, tff
from fedbeam.compiler.values import from_tensors, to_tensors

# The widths of dense layers, from the input on.
MODELS = {"small": (64, 134, 10), "large": (256, *[336] * 9, 10)}
BATCH = 4


def dense_model(widths: tuple[int, ...]) -> tff.learning.models.VariableModel:
    hidden = [tf.keras.layers.Dense(width, "tanh") for width in widths[1:-1]]
    layers = [tf.keras.Input(widths[:1]), *hidden, tf.keras.layers.Dense(widths[-1])]
    batch = (tf.TensorSpec([None, widths[0]]), tf.TensorSpec([None, widths[-1]]))
    loss = tf.keras.losses.MeanSquaredError()
    return tff.learning.models.from_keras_model(tf.keras.Sequential(layers), loss, batch)


def fed_avg(widths: tuple[int, ...]) -> tff.learning.templates.LearningProcess:
    optimizer = tff.learning.optimizers.build_sgdm(0.01)
    return tff.learning.algorithms.build_weighted_fed_avg(lambda: dense_model(widths), optimizer)


def preprocessing(widths: tuple[int, ...]) -> Callable[[tf.data.Dataset], tf.data.Dataset]:
    def parse(batch: tf.Tensor) -> tuple[tf.Tensor, ...]:
        feature = tf.io.FixedLenFeature([widths[0] + widths[-1]], tf.float32)
        rows = tf.io.parse_example(batch, {"row": feature})["row"]
        return tuple(tf.split(rows, [widths[0], widths[-1]], axis=1))

    return lambda examples: examples.batch(BATCH).map(parse)


def write_client(path: Path, inputs: np.ndarray, targets: np.ndarray) -> None:
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in np.hstack([inputs, targets]):
            example = tf.train.Example()
            example.features.feature["row"].float_list.value.extend(row)
            writer.write(example.SerializeToString())


def measure(folder: Path, widths: tuple[int, ...], settings: argparse.Namespace) -> list[str]:
    random, datasets = np.random.default_rng(0), []
    (data := folder / "data").mkdir()
    for client in range(settings.clients):
        shapes = [(settings.examples, widths[0]), (settings.examples, widths[-1])]
        arrays = tuple(random.standard_normal(shape, np.float32) for shape in shapes)
        write_client(data / f"{client}.tfrecord", *arrays)
        datasets.append(tf.data.Dataset.from_tensor_slices(arrays).batch(BATCH))

    process = fed_avg(widths)
    _, initial = fedbeam.compile_plan(process, preprocess=preprocessing(widths), out=folder)
    fedbeam.init_run(folder / "run", plan=folder / "plan.pb", checkpoint=initial, min_clients=1)
    state = from_tensors(checkpoints.decode(initial), process.state_type)
    seconds = collections.defaultdict(list)
    with temporary_runtime():
        for _ in range(1 + settings.rounds):
            began = time.perf_counter()
            state = process.next(state, datasets).state
            seconds["tff"].append((between := time.perf_counter()) - began)
            [result] = fedbeam.simulate(folder / "run", data, settings.clients)
            seconds["fedbeam"].append(time.perf_counter() - between)
    ours = checkpoints.decode(Path(result.savepoint).read_bytes())
    theirs = to_tensors(state, process.state_type)
    difference = max(np.abs(ours[name] - theirs[name]).max() for name in theirs)
    # The first round of each loads its graphs.
    in_tff, in_fedbeam = (statistics.median(times[1:]) for times in seconds.values())
    size = sum((left + 1) * right for left, right in itertools.pairwise(widths))
    times = [f"{in_tff:.2f} s", f"{in_fedbeam:.2f} s"]
    return [f"{size:,}", *times, f"{in_tff / in_fedbeam:.1f}x", f"{difference:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--examples", type=int, default=16, help="for each client")
    parser.add_argument("--rounds", type=int, default=7, help="timed ones, after one to warm up")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    settings = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(
        f"Median of {settings.rounds} rounds of {settings.clients} clients, {os.cpu_count()} cores"
    )
    print("| Parameters | TFF | fedbeam | Speed-up | Largest difference in a weight |")
    print("|---|---|---|---|---|")
    for name in settings.models:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(measure(Path(folder), MODELS[name], settings))} |", flush=True)


if __name__ == "__main__":
    main()
