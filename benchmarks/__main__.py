"""Prints the tables in docs/performance.md, and draws its chart. Run it with `make bench`."""

import argparse
import importlib
import pathlib
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parents[1]
CURRENT, TFF, MODELS, PEERS = ".venv", ".venv-tff", ".venv-models", ".venv-peers"

# Each suite's module, the environment that it runs in, and any other that it calls.
SUITES = {
    "updates": ("rounds", TFF, PEERS),
    "whole": ("rounds", TFF),
    "paths": ("rounds", TFF),
    "growth": ("scaling", TFF),
    "history": ("scaling", TFF),
    "huge": ("scaling", TFF),
    "many_tensors": ("scaling", TFF),
    "commands": ("commands", TFF),
    "buckets": ("buckets", CURRENT, PEERS),
    "long_listing": ("listing", CURRENT),
    "secure_cohort": ("secure", CURRENT, PEERS),
    "secure_masks": ("secure", CURRENT),
    "analytics": ("analytics", CURRENT),
    "many_keys": ("analytics", CURRENT),
    "model_rounds": ("models", MODELS),
    "model_updates": ("models", CURRENT, PEERS),
    "robust_rounds": ("models", MODELS),
    "robust_memory": ("models", CURRENT),
    "privacy": ("privacy", CURRENT),
    "cold_start": ("models", CURRENT),
    "model_simulation": ("models", MODELS),
    "model_memory": ("models", MODELS),
}


def run_here(name: str, rows: pathlib.Path) -> None:
    suite = getattr(importlib.import_module(f"benchmarks.{SUITES[name][0]}"), name)
    with tempfile.TemporaryDirectory() as scratch, rows.open("a") as file:
        for row in suite(pathlib.Path(scratch)):
            print(row, file=sys.stderr)
            print(row, file=file)


def run_in_its_environment(name: str, rows: pathlib.Path) -> None:
    _, *environments = SUITES[name]
    make = ["make", "--silent", *(f"{each}/ready" for each in environments)]
    python = [f"{environments[0]}/bin/python", "-m", "benchmarks", "--rows", rows, name]
    for command in (make, python):
        subprocess.run(command, cwd=ROOT, check=True)


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
parser.add_argument(
    "--rows", type=pathlib.Path, help="run in this very Python, and add the rows to this file"
)
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")
with tempfile.NamedTemporaryFile("r") as table:
    for name in arguments.suites or SUITES:
        if arguments.rows:
            run_here(name, arguments.rows)
        else:
            run_in_its_environment(name, pathlib.Path(table.name))
    if not arguments.rows:
        print("| Measure | Figure | Target | |\n|---|---|---|---|", table.read(), sep="\n", end="")
