"""Flower's side of the benchmarks of model runs: its aggregation, and its simulation engine."""

import functools
import json
import os
import pathlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from benchmarks import light_clients
from benchmarks.timing import REPEATS, best, command

# Flower reads these as it loads. With the last, Ray keeps to loopback.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
# By default Ray's workers give way to every other process.
os.environ.update(RAY_worker_niceness="0")

Results = Sequence[tuple[list[np.ndarray], int]]


def time_aggregation(rule: str, results: Results, tolerate: float, repeats: int = REPEATS) -> float:
    """Returns the seconds of Flower's fastest way to apply one of `--aggregate`'s rules.

    The results, each a list of arrays and a number of examples, are in memory already.
    """
    return min(best(way, repeats) for way in _ways(rule, results, tolerate))


def _ways(rule: str, results: Results, tolerate: float) -> Iterator[Callable[[], object]]:
    from flwr.app import ArrayRecord, MetricRecord, RecordDict
    from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
    from flwr.server.strategy import aggregate
    from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

    liars = int(tolerate * len(results))
    yield {
        "mean": lambda: aggregate.aggregate(results),
        "median": lambda: aggregate.aggregate_median(results),
        "trimmed-mean": lambda: aggregate.aggregate_trimmed_avg(results, tolerate),
        "krum": lambda: aggregate.aggregate_krum(results, liars, len(results) - liars),
    }[rule]
    if rule == "mean":  # What FedAvg calls in the older interface, and in the newer.
        fine = Status(Code.OK, "")
        yield functools.partial(
            aggregate.aggregate_inplace,
            [(None, FitRes(fine, ndarrays_to_parameters(w), n, {})) for w, n in results],
        )
        records = (
            RecordDict({"arrays": ArrayRecord(w), "metrics": MetricRecord({"n": n})})
            for w, n in results
        )
        yield functools.partial(aggregate_arrayrecords, list(records), "n")


def time_simulation(scratch: pathlib.Path, clients: int, rounds: int) -> list[float]:
    """Returns when each round of the light clients ended, in seconds."""
    (home := scratch / "home").mkdir()
    # Without this file Ray asks each cloud's metadata server where it runs, even with reports off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    program = (sys.executable, "-m", __name__, clients, rounds)
    return json.loads(command("env", f"HOME={home}", *program).splitlines()[-1])


def _simulate(clients: int, rounds: int) -> None:
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    client, server, times = ClientApp(), ServerApp(), []

    @client.train()
    def train(message, context):
        weights = message.content["arrays"].to_numpy_ndarrays()
        config = {"client": context.node_config["partition-id"]}
        weights, examples, metrics = light_clients.train(weights, config)
        metrics = MetricRecord({"num-examples": examples, **metrics})
        return Message(RecordDict({"a": ArrayRecord(weights), "m": metrics}), reply_to=message)

    def count(replies, _):
        assert len(replies) == clients
        times.append(time.perf_counter())
        return MetricRecord()

    @server.main()
    def main(grid, context):
        everyone = {"min_train_nodes": clients, "min_available_nodes": clients}
        strategy = FedAvg(fraction_evaluate=0, train_metrics_aggr_fn=count, **everyone)
        strategy.start(grid, ArrayRecord(light_clients.initial_weights()), rounds)

    # Its default is two cores for each client.
    one_core = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server, client, clients, backend_config=one_core)
    print(json.dumps(times))


if __name__ == "__main__":
    _simulate(*map(int, sys.argv[1:]))
