"""Recompute past rounds, and compare them with what was committed.

Exits with 3 if a round differs, and names the cause. The run is left as it was.
"""

import argparse
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.printing import progress_bar, say, table

if TYPE_CHECKING:
    from fedbeam.steps.replay import RoundReplay

EXAMPLE = "fedbeam replay runs/digits --rounds 3-7"

_DIFFERS = 3
_LINES_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("--rounds", metavar="3-7", help="such as 3, 3-7 or 1,4- (default: all)")
    shared.add_beam_options(parser)


def run(arguments: argparse.Namespace) -> int:
    with progress_bar("Replaying", "round") as progress:
        result = fedbeam.replay(**shared.keywords(arguments), progress=progress)
    say(*_describe(result.rounds) if result.rounds else ["The run has no rounds to replay yet."])
    return 0 if result.ok else _DIFFERS


def _describe(replays: list["RoundReplay"]) -> Iterator[str]:
    stretches = itertools.groupby(enumerate(replays), lambda p: (p[1].status, p[1].round - p[0]))
    for (status, _), stretch in stretches:
        rounds = [replay for _, replay in stretch]
        if status != "differs":
            first, last = rounds[0].round, rounds[-1].round
            label = f"Round {first}" if first == last else f"Rounds {first}-{last}"
            yield f"{label}: {'the same, bit for bit' if status == 'same' else 'expired'}"
            continue
        for replay in rounds:
            yield f"Round {replay.round}: differs"
            tensors = table((each.name, each.description) for each in replay.differences)
            for lines in (replay.causes, tensors):
                yield from (f"  {line}" for line in lines[:_LINES_SHOWN])
                if more := len(lines[_LINES_SHOWN:]):
                    yield f"  and {more:,} more"
