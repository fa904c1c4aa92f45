"""The other commands, whole, on a small and a large model; and a round on the GCS emulator."""

import pathlib
from collections.abc import Iterator

import numpy as np

import fedbeam
from benchmarks.timing import Row, command, duration, seconds
from benchmarks.workloads import Workload
from tests.support import cloud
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


def emulator(scratch: pathlib.Path) -> Iterator[Row]:
    for model, label, count in [("small", "10 K", 2000), ("medium", "1 M", 200)]:
        workload = Workload(model, "v2")
        files = workload.write_uploads(scratch / model, count)
        local = workload.time_round(files)
        with cloud.fake_gcs() as store:
            times = []
            uploads = store.folder("uploads")
            uploads.write_all(
                {f"{n}": pathlib.Path(path).read_bytes() for n, path in enumerate(files)}
            )
            for repeat in range(3):
                run = store.folder(f"run-{repeat}")
                workload.start(run, rounds=0)
                times.append(
                    seconds(lambda run=run, uploads=uploads: fedbeam.run_round(run, 1, uploads))
                )
        figure = f"{duration(min(times))}; {duration(local)} on local disk"
        yield Row(f"GCS emulator on the same cores, {count:,} updates of {label}", figure)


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
