"""Run one round as one Beam job.

It is safe to run again after any failure. A scheduler should pass --round, so that a retry
reports the committed round and does not start the next. With --goal or --deadline, the exit status
is 75 until one of them is met.
"""

import argparse
from typing import TYPE_CHECKING

from fedbeam.cli import arguments as shared
from fedbeam.cli.printing import progress_bar, say, say_json, table
from fedbeam.cli.views import round_json, say_round
from fedbeam.text import counted

if TYPE_CHECKING:
    from fedbeam.pipelines.round import SubmittedRound

EXAMPLE = "fedbeam round runs/digits --round 1 --updates uploads/"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("--round", type=shared.positive, metavar="N", help="default: the open one")
    parser.add_argument(
        "--updates", metavar="URI", help="a folder in place of RUN/uploads/N; needs --round"
    )
    parser.add_argument("--goal", type=shared.positive, metavar="K", help="wait for K uploads")
    parser.add_argument(
        "--deadline",
        type=shared.duration,
        metavar="20h",
        help="this long after the last commit, --min-clients uploads will do",
    )
    shared.add_exclude(parser, "clients to leave out")
    parser.add_argument(
        "--no-wait", action="store_true", help="return as soon as Dataflow has the job"
    )
    shared.add_json(parser)
    shared.add_beam_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from fedbeam.pipelines.round import SubmittedRound, run_round, submit_round
    from fedbeam.pipelines.runners.launcher import Launcher

    keywords = shared.keywords(arguments, "no_wait")
    if arguments.no_wait or not Launcher(arguments.beam_options).starts_jobs:
        result = submit_round(**keywords)
    else:
        with progress_bar("Folding", "shard") as progress:
            result = run_round(**keywords, progress=progress)
    if isinstance(result, SubmittedRound):
        _say_submitted(result, arguments.json)
    elif arguments.json:
        say_json(round_json(result))
    else:
        say_round(result)


def _say_submitted(submitted: "SubmittedRound", as_json: bool) -> None:
    job = submitted.job
    facts = {"name": job.name, "id": job.id, "url": job.url, "template": job.template}
    if as_json:
        say_json({"round": submitted.round, "uploads": submitted.uploads, "job": facts})
        return
    state = "submitted" if job.id else "written as a template" if job.template else "checked only"
    rows = [(f"job {label}", fact) for label, fact in facts.items() if fact]
    say(
        f"Round {submitted.round} {state}: {counted(submitted.uploads, 'upload')}",
        *table(rows, indent="  "),
    )
