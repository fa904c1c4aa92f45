"""Model runs beside Flower: a whole round, a simulation, and peak memory."""

import json
import os
import pathlib
import shutil
import statistics
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np
import safetensors.numpy

import fedbeam
from benchmarks import analytics, flower, light_clients
from benchmarks.timing import (
    PEERS_PYTHON,
    REPEATS,
    Row,
    command,
    duration,
    peak_memory,
    repeat,
    seconds,
    speedup,
)
from tests.support.commands import FEDBEAM

TOLERATE = 0.2
REAL_MODEL = "distilbert/distilgpt2"


def model_rounds(scratch: pathlib.Path) -> Iterator[Row]:
    """A whole warm round from files, beside Flower's aggregation alone from memory."""
    yield round_beside_flower(scratch, "mean", 400, wanted=2)


def robust_rounds(scratch: pathlib.Path) -> Iterator[Row]:
    """The same for each robust rule."""
    for rule, wanted in {"median": 5, "trimmed-mean": 5, "krum": 3}.items():
        yield round_beside_flower(scratch, rule, 400, wanted, repeats=1)


def robust_memory(scratch: pathlib.Path) -> Iterator[Row]:
    """The peak memory of the robust rules. Past 400, the uploads are links."""
    model, files = _random_uploads(scratch / "uploads", 400)
    files = repeat(files, 4000)
    for rule in ("median", "krum"):  # The trimmed mean is the median's own code.
        for count in (400, 4000):
            peak = peak_memory(run := _start(scratch / "run", model, files[:count], aggregate=rule))
            taken = duration(fedbeam.status(run).rounds[-1].commit.seconds)
            shutil.rmtree(run)
            figure = f"{peak / 1e6:,.0f} MB, in {taken}"
            yield Row(
                f"Peak memory, {rule} of {count:,} uploads of 1 M", figure, "1 GB", peak < 1e9
            )


def model_updates(scratch: pathlib.Path) -> Iterator[Row]:
    """The time for each added upload: the slope between a smaller and a larger round."""
    model, files = _random_uploads(scratch / "uploads", 250)
    counts, files, ours = (250, 2500), repeat(files, 2500), []
    for count in counts:
        runs = [_start(scratch / f"{count}-{n}", model, files[:count]) for n in range(REPEATS + 1)]
        ours.append(min(seconds(lambda run=run, n=count: _run_round(run, n)) for run in runs))
    np.savez(scratch / "update.npz", **model)
    peer = command(PEERS_PYTHON, "-m", "benchmarks.peers", "flare-weighing", scratch, *counts)
    slopes = (np.polyfit(counts, times, 1)[0] for times in (ours, json.loads(peer)))
    yield speedup("Each added upload of a model of 1 M", *slopes, "FLARE", 2)


def cold_start(scratch: pathlib.Path) -> Iterator[Row]:
    """A small round as a scheduler runs it, in a new process."""
    model, files = _random_uploads(scratch / "uploads", 20, shape=(20, 25))
    times: dict[str, list[float]] = {"model": [], "query": [], "bare": []}
    for number in range(5):
        query = analytics.start_run(scratch / f"query-{number}")
        analytics.write_reports(query / "uploads" / "000001", np.arange(2000).reshape(20, 100))
        commands = {
            "model": (FEDBEAM, "round", _start(scratch / f"{number}", model, files)),
            "query": (FEDBEAM, "round", query),
            "bare": (sys.executable, "-c", "import apache_beam"),
        }
        for name, words in commands.items():
            times[name].append(seconds(lambda words=words: command(*words)))
    bare = min(times.pop("bare"))
    for kind, ours in ((kind, min(each)) for kind, each in times.items()):
        both = f"{duration(ours)} against {duration(bare)}"
        figure = f"{ours / bare:.2f} times `import apache_beam` ({both})"
        yield Row(f"A cold `fedbeam round` of a small {kind}", figure, "1.3", ours < 1.3 * bare)


def round_beside_flower(
    scratch: pathlib.Path, rule: str, count: int, wanted: float, repeats: int = REPEATS
) -> Row:
    """Returns the row for one of `--aggregate`'s rules, on updates of 1 M in 20 tensors."""
    model, files = _random_uploads(folder := scratch / rule, count)
    loaded = map(safetensors.numpy.load_file, files)
    results = [(list(each.values()), _examples(client)) for client, each in enumerate(loaded)]
    runs = [_start(folder / f"run-{n}", model, files, aggregate=rule) for n in range(1 + repeats)]
    _, *ours = (seconds(lambda run=run: _run_round(run, count)) for run in runs)
    theirs = flower.time_aggregation(rule, results, TOLERATE, repeats)
    shutil.rmtree(folder)
    measure = f"Warm round of a model, {rule} of {count:,} uploads of 1 M"
    return speedup(measure, min(ours), theirs, "Flower's aggregation", wanted)


def model_simulation(scratch: pathlib.Path) -> Iterator[Row]:
    """100 light clients a round, beside Flower's simulation engine, without start-up."""
    clients, rounds, ours = 100, 7, []
    fedbeam.init_run(
        run := scratch / "run", model=light_clients.initial_weights(), min_clients=clients
    )
    fedbeam.simulate(
        run,
        train=light_clients.train,
        clients=clients,
        rounds=rounds,
        on_round=lambda _: ours.append(time.perf_counter()),
    )
    theirs = flower.time_simulation(scratch, clients, rounds)
    each = (statistics.median(np.diff(ends)) for ends in (ours, theirs))
    yield speedup(f"`simulate`, a round of {clients} light clients", *each, "Flower", 3)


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


def _random_uploads(
    folder: pathlib.Path, count: int, shape: tuple[int, int] = (200, 250)
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Returns a model of 20 tensors, and its uploads."""
    random = np.random.default_rng(0)
    model = {f"layer{n}": random.standard_normal(shape, "f4") for n in range(20)}
    files = []
    for client in range(count):
        trained = {name: t + random.random(shape, "f4") / 100 for name, t in model.items()}
        files.append(_save(folder / f"{client}.safetensors", trained, _examples(client)))
    os.sync()
    return model, files


def _examples(client: int) -> int:
    return 10 + client % 50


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
