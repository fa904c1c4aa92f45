"""FedAvg plans of several shapes, with distinct uploads and fresh runs for them."""

import dataclasses
import functools
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterable, Sequence

import numpy as np
from isal import igzip

import fedbeam
from benchmarks.timing import DISTINCT_BYTES, REPEATS, repeat, seconds
from fedbeam import checkpoints
from fedbeam.checkpoints import TensorSpec
from fedbeam.engine.plans import open_plan
from fedbeam.protos.tensors_pb2 import DT_FLOAT

# Federated Compute's builder made the plans in this folder. The others are compiled on first use.
PLANS = pathlib.Path(__file__).with_name("plans")
COMPILED = pathlib.Path(__file__).parents[1] / "build" / "benchmark-plans"
# The widths of dense layers, from the input on.
WIDTHS = {
    "large": (1666,) * 10 + (10,),
    "huge": (5000,) * 23,
    "deepest": (8,) * 1001,
    "deep": (63,) * 251,
    "shallow": (63,) * 26,
    "lopsided": (30_011, 97, 7, 3),
}


@dataclasses.dataclass(frozen=True)
class Workload:
    model: str
    phase: str = "v1"
    graph_path: bool = False

    @functools.cached_property
    def plan(self) -> bytes:
        name = f"{self.model}-{self.phase}.pb"
        path = PLANS / name if self.model not in WIDTHS else COMPILED / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_compile(WIDTHS[self.model], self.phase))
        return _subtracting(path.read_bytes()) if self.graph_path else path.read_bytes()

    @functools.cached_property
    def update(self) -> dict[str, np.ndarray]:
        return _random_tensors(open_plan(self.plan).aggregation.inputs.values())

    @property
    def weights(self) -> dict[str, np.ndarray]:
        return {name: tensor for name, tensor in self.update.items() if tensor.ndim}

    def write_uploads(self, folder: pathlib.Path, count: int, gzipped: bool = False) -> list[str]:
        """No two are alike, and their counts take varints of several lengths."""
        folder.mkdir(parents=True)
        for client in range(count):
            scale = np.float32(1 + client / 1e6)
            data = checkpoints.encode(
                {
                    n: t * scale if t.dtype.kind == "f" else t + client % 300
                    for n, t in self.update.items()
                }
            )
            (folder / f"client-{client:06d}").write_bytes(igzip.compress(data) if gzipped else data)
        os.sync()  # Or the disk would still be busy while we measure.
        return sorted(map(str, folder.iterdir()))

    def repeat_uploads(self, folder: pathlib.Path, count: int) -> list[str]:
        """Distinct ones, far more than the processor can cache, and then links to those."""
        size = sum(tensor.nbytes for tensor in self.update.values())
        return repeat(self.write_uploads(folder, min(count, DISTINCT_BYTES // size)), count)

    def start(
        self, run: pathlib.Path, uploads: Sequence[str] = (), rounds: int = 1
    ) -> pathlib.Path:
        """A new run, whose first rounds have these uploads."""
        state = checkpoints.encode(_random_tensors(open_plan(self.plan).state.values()))
        fedbeam.init_run(run, plan=self.plan, checkpoint=state, min_clients=1)
        for round in range(1, rounds + 1):
            (folder := run / "uploads" / f"{round:06d}").mkdir(parents=True)
            for upload in uploads:
                os.link(upload, folder / os.path.basename(upload))
        os.sync()
        return run

    def time_round(self, uploads: Sequence[str], repeats: int = REPEATS) -> float:
        """The best time of a whole `run_round`, in a process that has run one before."""
        run = pathlib.Path(tempfile.mkdtemp(dir=pathlib.Path(uploads[0]).parents[1]))
        self.start(run, uploads, repeats + 1)
        times = [seconds(lambda: fedbeam.run_round(run)) for _ in range(repeats + 1)]
        assert fedbeam.run_round(run, 1).accepted == len(uploads)
        shutil.rmtree(run)
        return min(times[1:])


def _compile(widths: tuple[int, ...], phase: str) -> bytes:
    from benchmarks.simulation import fed_avg, preprocessing
    from fedbeam.compiler import compile_next

    plan = compile_next(
        fed_avg(widths).next, phase=phase, preprocess=preprocessing(widths), tflite=False
    )
    return plan.SerializeToString()


def _random_tensors(specs: Iterable[TensorSpec]) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {
        spec.name: random.standard_normal(spec.shape, "f4") / np.float32(100)
        if spec.shape
        else np.ones((), spec.dtype)
        for spec in specs
    }


def _subtracting(plan: bytes) -> bytes:
    """The same work, but no plain sum: the float accumulators subtract."""
    opened = open_plan(plan)
    graph = opened.roles["shard"][0]
    nodes = graph.dependencies([opened.ops.aggregate_into_accumulators_op])
    for node in nodes:
        if node.op == "AddV2" and node.attr["T"].type == DT_FLOAT:
            node.op = "Sub"
    opened.message.server_graph_bytes.value = graph.definition.SerializeToString()
    return opened.message.SerializeToString()
