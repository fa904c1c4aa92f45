"""Run each round as soon as it is ready.

It goes on after storage errors, and two may watch one run. On SIGINT or SIGTERM it finishes the
round that is under way, and exits with 0.
"""

import argparse

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.long_running import Log, add_driver_flags, driver_keywords

EXAMPLE = "fedbeam watch gs://bucket/digits --goal 500 --deadline 10m"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    shared.add_schedule(parser)
    parser.add_argument(
        "--metrics-port", type=int, metavar="P", help="answer /healthz and /metrics on this port"
    )
    parser.add_argument(
        "--metrics-host", default="localhost", metavar="H", help="default: localhost"
    )
    add_driver_flags(parser)
    shared.add_beam_options(parser)


def run(arguments: argparse.Namespace) -> int:
    log = Log(arguments.log_format)
    return log.run(
        lambda stop: fedbeam.watch(
            **driver_keywords(arguments, log),
            on_ready=lambda url: log.info(f"Health and metrics are at {url}", url=url),
            on_warning=lambda warning: log.warning(f"Still watching. {warning}"),
            stop=stop,
        )
    )
