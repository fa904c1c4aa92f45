"""The other commands, whole, on a small and a large model."""

import pathlib
from collections.abc import Iterator

import numpy as np

from benchmarks.timing import Row, command, duration, seconds
from tests.support.commands import FEDBEAM
from tests.support.pages import ROOT

CLIENTS, ROUNDS = 40, 5
# For `fedbeam compile`.
MODEL = """
import sys
sys.path.append({root!r})
from benchmarks.simulation import dense_model, fed_avg, preprocessing, tff

WIDTHS = {widths}
train, preprocess = fed_avg(WIDTHS), preprocessing(WIDTHS)
evaluation = lambda: tff.learning.algorithms.build_fed_eval(lambda: dense_model(WIDTHS))
"""


def commands(scratch: pathlib.Path) -> Iterator[Row]:
    from benchmarks.simulation import MODELS

    small, large = (_time_commands(scratch / name, widths) for name, widths in MODELS.items())
    for name in small:
        yield Row(
            f"`{name}`, 10 K and 1 M parameters",
            f"{duration(small[name])}; {duration(large[name])}",
        )


def _time_commands(folder: pathlib.Path, widths: tuple[int, ...]) -> dict[str, float]:
    from benchmarks.simulation import write_client

    (data := folder / "data").mkdir(parents=True)
    random = np.random.default_rng(0)
    for client in range(CLIENTS):
        arrays = (random.standard_normal((16, width), "f4") for width in (widths[0], widths[-1]))
        write_client(data / f"{client}.tfrecord", *arrays)
    (model := folder / "model.py").write_text(MODEL.format(widths=widths, root=str(ROOT)))
    run, preprocess = folder / "run", ("--preprocess", f"{model}:preprocess")
    files = ("--plan", folder / "plan.pb", "--checkpoint", folder / "initial.ckpt")
    command(FEDBEAM, "compile", f"{model}:evaluation", *preprocess, "--out", folder / "eval")
    steps = {
        "compile": (f"{model}:train", *preprocess, "--out", folder),
        "init": (run, *files, "--min-clients", 1),
        "simulate": (run, "--data", data, "--clients", CLIENTS, "--rounds", ROUNDS),
        "evaluate": (run, "--plan", folder / "eval" / "plan.pb", "--data", data, "--rounds", "1-"),
        "fork": (run, folder / "fork", "--round", ROUNDS, "--exclude", "0"),
        "export": (run, "--out", folder / "model.safetensors"),
        "report": (run, "--out", folder / "report.html"),
    }
    return {n: seconds(lambda n=n: command(FEDBEAM, n, *steps[n])) for n in steps}
