"""Write a run's history as one web page.

It needs no network and runs no script. It holds no secret and, unless asked, no client's name.
"""

import argparse

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.printing import say

EXAMPLE = "fedbeam report runs/digits --out report.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("--out", required=True, metavar="F", help="an .html file: a path or URL")
    parser.add_argument(
        "--parent",
        action=argparse.BooleanOptionalAction,
        help="draw a fork over its parent (default: if the parent can be read)",
    )
    parser.add_argument(
        "--client-names", action="store_true", help="name a few clients for each kind of rejection"
    )


def run(arguments: argparse.Namespace) -> None:
    page = fedbeam.report(**shared.keywords(arguments))
    say(f"Wrote {page}")
