"""Model runs beside Flower: a whole round, a simulation, and peak memory."""

import os
import pathlib
import shutil
import statistics
import time
from collections.abc import Iterator, Sequence

import numpy as np
import safetensors.numpy

import fedbeam
from benchmarks import flower, light_clients
from benchmarks.timing import REPEATS, Row, peak_memory, repeat, seconds, speedup

TOLERATE = 0.2
REAL_MODEL = "distilbert/distilgpt2"


def model_rounds(scratch: pathlib.Path) -> Iterator[Row]:
    """A whole warm round from files, beside Flower's aggregation alone from memory."""
    yield round_beside_flower(scratch, "mean", 400, wanted=2)


def round_beside_flower(
    scratch: pathlib.Path, rule: str, count: int, wanted: float, repeats: int = REPEATS
) -> Row:
    """Returns the row for one of `--aggregate`'s rules, on updates of 1 M in 20 tensors."""
    random, folder = np.random.default_rng(0), scratch / rule
    model = {f"layer{n}": random.standard_normal((200, 250), "f4") for n in range(20)}
    results = [
        ([t + random.random(t.shape, "f4") / 100 for t in model.values()], 10 + client % 50)
        for client in range(count)
    ]
    files = [
        _save(folder / f"{client}.safetensors", dict(zip(model, arrays, strict=True)), examples)
        for client, (arrays, examples) in enumerate(results)
    ]
    os.sync()
    robust = {} if rule == "mean" else {"aggregate": rule}
    runs = [_start(folder / f"run-{n}", model, files, **robust) for n in range(1 + repeats)]
    _, *ours = (seconds(lambda run=run: _run_round(run, count)) for run in runs)
    theirs = flower.time_aggregation(rule, results, TOLERATE, repeats)
    shutil.rmtree(folder)
    measure = f"Warm round of a model, {rule} of {count:,} uploads of 1 M"
    return speedup(measure, min(ours), theirs, "Flower's aggregation", wanted)


def model_simulation(scratch: pathlib.Path) -> Iterator[Row]:
    """100 light clients a round, beside Flower's simulation engine."""
    clients, rounds, ours = 100, 10, []
    fedbeam.init_run(
        run := scratch / "run", model=light_clients.initial_weights(), min_clients=clients
    )
    simulate, began = fedbeam.simulate, time.perf_counter()  # Neither side's imports are timed.
    simulate(
        run,
        train=light_clients.train,
        clients=clients,
        rounds=rounds,
        on_round=lambda _: ours.append(time.perf_counter() - began),
    )
    theirs = flower.time_simulation(scratch, clients, rounds)
    each = (statistics.median(np.diff(ends)) for ends in (ours, theirs))
    yield speedup(f"`simulate`, a round of {clients} light clients", *each, "Flower", 3)
    yield speedup(f"The same, {rounds} rounds with start-up", ours[-1], theirs[-1], "Flower", None)


def model_memory(scratch: pathlib.Path) -> Iterator[Row]:
    """The peak memory of FedAvg on a real model. The uploads are links to four files."""
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_UPDATE_CHECK="1")
    import transformers

    net = transformers.AutoModel.from_pretrained(REAL_MODEL)
    model = {name: tensor.numpy() for name, tensor in net.state_dict().items()}
    size = sum(tensor.nbytes for tensor in model.values())
    distinct = [
        _save(scratch / f"{n}.safetensors", {k: t * (1 + n / 1000) for k, t in model.items()}, n)
        for n in range(1, 5)
    ]
    files, limit = repeat(distinct, 200), 300e6 + 4 * size
    for count in (20, 200):
        peak = peak_memory(run := _start(scratch / "run", model, files[:count]))
        assert fedbeam.status(run).rounds[-1].accepted == count
        shutil.rmtree(run)
        measure = f"Peak memory, {count} uploads of DistilGPT2 ({size / 1e6:.0f} MB)"
        yield Row(measure, f"{peak / 1e6:,.0f} MB", f"{limit / 1e6:,.0f} MB", peak < limit)


def _save(path: pathlib.Path, tensors: dict[str, np.ndarray], examples: int) -> str:
    path.parent.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, path, {"num_examples": str(examples)})
    return str(path)


def _start(run: pathlib.Path, model: dict, files: Sequence[str], **settings) -> pathlib.Path:
    fedbeam.init_run(run, model=model, min_clients=10, **settings)
    (uploads := run / "uploads" / "000001").mkdir(parents=True, exist_ok=True)
    for client, file in enumerate(files):
        os.link(file, uploads / f"{client}.safetensors")
    return run


def _run_round(run: pathlib.Path, count: int) -> None:
    assert fedbeam.run_round(run).accepted == count
