"""Loads a `fedbeam serve` process with devices on loopback, and checks what its rounds counted.

Each device makes all of the protocol's calls and downloads, and tries again if its round closes.
Its update is zero but for a one at a place of its own, so the final state counts each device.
"""

import argparse
import asyncio
import collections
import dataclasses
import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np
import psutil

import fedbeam
from fedbeam import checkpoints
from fedbeam.clients import protocol
from fedbeam.protos import devices_pb2 as pb
from fedbeam.runs.history import late_uploads, read_savepoint
from fedbeam.runs.run import Run
from tests.support.plans import v1_plan

POPULATION = "benchmark"
AT_ONCE = 200
LONGEST_SECONDS = 300
BODIES_BYTES = 100e6  # Past this, devices share their places.


@dataclasses.dataclass(frozen=True)
class Load:
    devices: int
    goal: int
    parameters: int

    @property
    def places(self) -> int:
        return min(self.devices, int(BODIES_BYTES / 4 / self.parameters))


LOADS = {
    "many": Load(devices=2000, goal=500, parameters=10_000),
    "large": Load(devices=200, goal=200, parameters=1_000_000),
    "large-again": Load(devices=600, goal=200, parameters=1_000_000),
}


async def visit(http: aiohttp.ClientSession, url: str, upload: bytes) -> bool:
    """Says whether the upload was acknowledged."""

    async def post(path: str, body: bytes = b"", **names: str) -> bytes:
        async with http.post(url + path.format(population=POPULATION, **names), data=body) as reply:
            return await reply.read()

    def result(operation: bytes) -> bytes:
        return pb.Operation.FromString(operation).response.value

    session = pb.EligibilityEvalTaskResponse.FromString(await post(protocol.CHECK_IN)).session_id
    answer = result(await post(protocol.START_TASK, session=session))
    task = pb.StartTaskAssignmentResponse.FromString(answer).task_assignment
    if not task.aggregation_id:
        return False
    for resource in (task.plan, task.init_checkpoint):
        async with http.get(resource.uri) as download:
            async for _ in download.content.iter_any():
                pass
    await post(protocol.REPORT_TASK, session=session)
    call = functools.partial(post, aggregation=task.aggregation_id)
    answer = result(await call(protocol.START_UPLOAD, token=task.authorization_token))
    slot = pb.StartAggregationDataUploadResponse.FromString(answer)
    name = slot.resource.resource_name
    await post(protocol.UPLOAD, upload, resource=name)
    submit = pb.SubmitAggregationResultRequest(resource_name=name).SerializeToString()
    await call(protocol.SUBMIT, submit, token=slot.client_token)
    return True


async def drive(url: str, load: Load, uploads: list[bytes], server: psutil.Process) -> dict:
    waiting, acknowledged = iter(range(load.devices)), collections.Counter()
    memory, refused = [server.memory_info().rss], 0

    async def devices(http: aiohttp.ClientSession) -> None:
        nonlocal refused
        for device in waiting:
            while True:
                try:
                    if await visit(http, url, uploads[device % load.places]):
                        break
                except aiohttp.ClientResponseError as error:
                    if error.status not in (401, 404):
                        raise
                    refused += 1
                await asyncio.sleep(0.2)
            acknowledged[device % load.places] += 1
            memory.append(server.memory_info().rss)

    connector, began = aiohttp.TCPConnector(limit=AT_ONCE), time.monotonic()
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as http:
        everyone = asyncio.gather(*(devices(http) for _ in range(AT_ONCE)))
        await asyncio.wait_for(everyone, LONGEST_SECONDS)
    seconds = time.monotonic() - began
    return {"acknowledged": acknowledged, "refused": refused, "seconds": seconds, "memory": memory}


def measure(load: Load, folder: Path) -> str:
    zeros = np.zeros(load.parameters, np.float32)
    plan = v1_plan({"sum": zeros})
    plan.phase[0].server_phase.ClearField("metrics")
    state = checkpoints.encode({"server/sum": zeros})
    fedbeam.init_run(folder, plan=plan, checkpoint=state, min_clients=1)
    uploads = [
        checkpoints.encode({"update/sum": np.eye(1, load.parameters, place, np.float32)[0]})
        for place in range(load.places)
    ]
    command = [sys.executable, "-m", "fedbeam", "serve", folder, f"--population={POPULATION}"]
    command += [f"--goal={load.goal}", "--port=0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            found = asyncio.run(drive(server.stdout.readline().split()[-1], load, uploads, server))
            rounds = load.devices // load.goal
            next(line for line in server.stdout if line.startswith(f"Round {rounds} committed"))
            status = Path(f"/proc/{server.pid}/status").read_text()
        finally:
            server.kill()

    run = Run.open(folder)
    counted = checkpoints.decode(read_savepoint(run, rounds))["server/sum"]
    late = sum(len(late_uploads(run, run.commit(number + 1))) for number in range(rounds))
    if late or {p: counted[p] for p in np.flatnonzero(counted)} != found["acknowledged"]:
        sys.exit(f"{load}: {late} uploads were late, and {counted.sum():.0f} were counted.")
    idle, *memory = (size / 1e6 for size in found["memory"])
    quarters = ", ".join(f"{max(part):.0f}" for part in np.array_split(memory, 4))
    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return (
        f"{load.devices:,} uploads of {len(uploads[0]) / 1e6:.2f} MB in {rounds} rounds: "
        f"{found['seconds']:.1f} s, {counted.sum():.0f} counted once, {late} late, "
        f"{found['refused']} refused and sent again. "
        f"Server MB: {idle:.0f} idle; {quarters} by quarter; {peak:.0f} at its peak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--load", choices=LOADS, action="append", help="default: all")
    for name in parser.parse_args().load or LOADS:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(LOADS[name], Path(folder)), flush=True)


if __name__ == "__main__":
    main()
