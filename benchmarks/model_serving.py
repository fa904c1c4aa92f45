"""Loads `fedbeam serve` and Flower's gRPC server with the same clients. Run it in .venv-models.

In each round every client downloads the model and uploads one of its size. The clients are bare
coroutines that do no training, so that the servers do most of the work. The time is that of the
quickest whole round after the first, aggregation included.
"""

import argparse
import asyncio
import dataclasses
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import safetensors.numpy

import fedbeam
from tests.support.cloud import free_port, wait_until

ROUNDS = 4
MODEL = {f"layer{n}": np.full(100_000, 0.5, np.float32) for n in range(10)}
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

OnModel = Callable[[int], None]
Client = Callable[[int, str, OnModel], Awaitable[None]]


@dataclasses.dataclass(frozen=True)
class Figures:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def our_client() -> Client:
    upload = safetensors.numpy.save({n: t + 0.01 for n, t in MODEL.items()}, {"num_examples": "1"})

    async def client(port: int, name: str, on_model: OnModel) -> None:
        async with aiohttp.ClientSession(f"http://localhost:{port}", raise_for_status=True) as http:
            round = 0
            while round < ROUNDS:
                async with http.get(f"/v1/model?after={round}") as reply:
                    if reply.status == 204:
                        continue
                    await reply.read()
                on_model(round := round + 1)
                async with http.put(f"/v1/rounds/{round}/uploads/{name}", data=upload):
                    pass

    return client


def flower_client() -> Client:
    import grpc
    from flwr.common import ndarrays_to_parameters, serde
    from flwr.proto.transport_pb2 import ClientMessage

    weights = serde.parameters_to_proto(ndarrays_to_parameters([t + 0.01 for t in MODEL.values()]))
    result = ClientMessage.FitRes(parameters=weights, num_examples=1)
    upload = ClientMessage(fit_res=result).SerializeToString()
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]

    async def client(port: int, name: str, on_model: OnModel) -> None:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
            stream = channel.stream_stream("/flwr.proto.FlowerService/Join")()
            for round in range(1, ROUNDS + 1):
                await stream.read()
                on_model(round)
                await stream.write(upload)
            await stream.read()

    return client


def run_flower(port: int, clients: int) -> None:
    import flwr

    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=clients,
        min_available_clients=clients,
        initial_parameters=flwr.common.ndarrays_to_parameters(list(MODEL.values())),
    )
    config = flwr.server.ServerConfig(ROUNDS + 1)
    flwr.server.start_server(server_address=f"127.0.0.1:{port}", config=config, strategy=strategy)


def measure(command: list[str], port: int, client: Client, clients: int) -> Figures:
    starts: dict[int, tuple[float, float]] = {}

    def on_model(round: int) -> None:
        if round not in starts:
            starts[round] = (time.perf_counter(), sum(server.cpu_times()[:2]))

    async def load() -> None:
        await asyncio.gather(*(client(port, f"c{n}", on_model) for n in range(clients)))

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen([sys.executable, "-m", *command], env=os.environ | QUIET, **quiet) as server:
        try:
            wait_until(lambda: any(each.laddr.port == port for each in server.net_connections()))
            asyncio.run(load())
            status = Path(f"/proc/{server.pid}/status").read_text()
        finally:
            server.kill()
    rounds = [np.subtract(*pair[::-1]) for pair in itertools.pairwise(starts.values())]
    return Figures(*np.min(rounds[1:], 0), int(status.split("VmHWM:")[1].split()[0]) << 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, nargs="+", default=[50, 200])
    parser.add_argument("--flower-port", type=int, help="only be Flower's server, on this port")
    arguments = parser.parse_args()
    os.environ.update(QUIET)
    if arguments.flower_port:
        return run_flower(arguments.flower_port, *arguments.clients)
    print("| Clients | Server | Uploads a second | CPU for each, ms | Peak memory, MB |")
    print("|---|---|---|---|---|")
    for clients in arguments.clients:
        with tempfile.TemporaryDirectory() as run:
            fedbeam.init_run(run, model=MODEL, min_clients=clients)
            ours = ["fedbeam", "serve", run, f"--goal={clients}", "--port"]
            theirs = ["benchmarks.model_serving", f"--clients={clients}", "--flower-port"]
            servers = {"fedbeam": (ours, our_client()), "Flower": (theirs, flower_client())}
            for name, (command, client) in servers.items():
                port = free_port()
                found = measure([*command, str(port)], port, client, clients)
                print(
                    f"| {clients} | {name} | {clients / found.seconds:.0f} | "
                    f"{1000 * found.cpu_seconds / clients:.1f} | {found.peak_bytes / 1e6:,.0f} |",
                    flush=True,
                )
    return None


if __name__ == "__main__":
    main()
