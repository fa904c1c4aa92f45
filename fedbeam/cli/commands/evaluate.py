"""Evaluate the models of past rounds, by a function or a plan.

A plan runs the same simulated clients on each model. The results are stored with the run, and
appear in `status` and `report`.
"""

import argparse

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.loading import load
from fedbeam.cli.printing import note, progress_bar, say, say_json
from fedbeam.cli.views import evaluation_lines

EXAMPLE = (
    "fedbeam evaluate runs/mine --function my.py:evaluate --rounds 0-\n"
    "  fedbeam evaluate runs/digits --plan build/eval/plan.pb --data data/held-out --rounds 0-30"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument_group("by a function").add_argument(
        "--function", metavar="FILE.py:NAME", help="evaluate(weights), which returns metrics"
    )
    plan = parser.add_argument_group("by a plan")
    plan.add_argument("--plan", metavar="P", help="the evaluation plan")
    plan.add_argument(
        "--checkpoint", metavar="C", help="its initial state (default: the initial.ckpt beside it)"
    )
    plan.add_argument("--data", metavar="URI", help="a folder of <client>.tfrecord files")
    parser.add_argument(
        "--rounds",
        "--round",
        metavar="3-7",
        help="such as 3, 3-7 or 0,10-; 0 is the initial model (default: the last)",
    )
    plan.add_argument(
        "--clients", type=shared.positive, metavar="K", help="sample K clients (default: all)"
    )
    plan.add_argument("--seed", type=int, default=0, metavar="S", help="decides the sample")
    parser.add_argument(
        "--name", help="the results' name, whose earlier ones for these rounds they replace"
    )
    shared.add_phase(plan)
    shared.add_json(parser)
    shared.add_beam_options(parser)


def run(arguments: argparse.Namespace) -> None:
    keywords = shared.keywords(arguments)
    keywords["function"] = arguments.function and load(arguments.function)
    with progress_bar("Evaluating", "round") as progress:
        results = fedbeam.evaluate(**keywords, on_warning=note, progress=progress)
    if arguments.json:
        say_json({"evaluations": results})
    else:
        say(*evaluation_lines(results))
