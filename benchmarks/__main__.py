"""Prints the tables in docs/performance.md, and draws its chart. Run it with `make bench`."""

import argparse
import pathlib
import sys
import tempfile

from benchmarks import commands, rounds, scaling

SUITES = {
    suite.__name__: suite
    for suite in (
        rounds.updates,
        rounds.whole,
        rounds.paths,
        scaling.growth,
        scaling.history,
        scaling.huge,
        commands.commands,
        commands.emulator,
    )
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
names = parser.parse_args().suites or list(SUITES)
if unknown := set(names) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")
rows = []
for name in names:
    with tempfile.TemporaryDirectory() as scratch:
        for row in SUITES[name](pathlib.Path(scratch)):
            print(row, file=sys.stderr)
            rows.append(row)
print("| Measure | Figure | Target | |\n|---|---|---|---|", *rows, sep="\n")
