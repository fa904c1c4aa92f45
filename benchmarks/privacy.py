"""What noise, the total and a limit on participations cost."""

import pathlib
import sys
import time
from collections.abc import Iterator

import numpy as np

import fedbeam
from benchmarks.timing import Row, best, command, duration, seconds
from fedbeam.privacy.noise import Generator
from fedbeam.privacy.participation import Participations
from fedbeam.privacy.seeds import Seed

VALUES, CLIENTS = 10_000_000, 1_000_000


def privacy(scratch: pathlib.Path) -> Iterator[Row]:
    values = np.zeros(VALUES // 100, np.float32)
    ours, numpy = Generator(Seed.draw(), "benchmark"), np.random.default_rng()
    secure, plain = (
        seconds(lambda add=add: [add() for _ in range(100)], time.process_time)
        for add in (lambda: ours.add_gaussian(values, 1), lambda: values + numpy.normal(values))
    )
    yield Row(
        f"Noise on {VALUES:,} values",
        f"{duration(secure)} of CPU; NumPy's generator, which is not secure: {duration(plain)}",
    )

    names = [f"client-{number}" for number in range(CLIENTS)]
    table = Participations.empty().add(names).encode()

    def count(clients: list[str]) -> None:
        counts = Participations.decode(table)
        counts.of(clients)
        counts.add(clients).encode()

    for size in (1000, CLIENTS):
        taken = seconds(lambda size=size: count(names[:size]), time.process_time)
        yield Row(f"Counting a round of {size:,} among {CLIENTS:,} clients", duration(taken))

    run = scratch / "run"
    settings = {"clip": 1, "max_epsilon": 8, "planned_rounds": 1000}
    fedbeam.init_run(run, model=[values[:10]], min_clients=1, **settings)
    fedbeam.simulate(run, train=lambda weights, _: (weights, 1, {}), population=1, rounds=20)
    taken = best(lambda: command(sys.executable, "-m", "fedbeam", "status", run), 5)
    yield Row("`status` of a run with a budget", duration(taken), "0.5 s", taken < 0.5)
