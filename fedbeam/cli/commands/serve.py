"""Serve a run to its clients over HTTP.

It hands out the open round's files, checks and stores each upload, and closes rounds as `watch`
does. A model run has two plain calls, and a plan has the Federated Compute protocol. It also
answers /healthz and /metrics. It listens on loopback unless told otherwise. On SIGINT or SIGTERM it
finishes the round that is under way, and exits with 0.
"""

import argparse

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.long_running import Log, add_driver_flags, driver_keywords

EXAMPLE = (
    "fedbeam serve runs/mine --goal 20\n"
    "  fedbeam serve runs/digits --population demo/digits --goal 20 --port 8080"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    shared.add_schedule(parser)
    plan = parser.add_argument_group("for a plan")
    plan.add_argument("--population", metavar="NAME", help="what devices ask for")
    plan.add_argument("--task", metavar="NAME", help="the task's name (default: the population)")
    plan.add_argument(
        "--retry",
        type=shared.duration,
        default=1.0,
        metavar="1s",
        help="devices come back after one to two times this (default: 1s)",
    )
    secure = parser.add_argument_group("for a plan with secure sums")
    secure.add_argument(
        "--cohort-size",
        type=shared.positive,
        metavar="N",
        help="how many devices mask their inputs together (default: the goal, at most 100)",
    )
    secure.add_argument(
        "--step-timeout",
        type=shared.duration,
        default=60.0,
        metavar="60s",
        help="how long each step of a cohort waits for a device (default: 60s)",
    )
    network = parser.add_argument_group("network")
    network.add_argument("--host", default="localhost", metavar="H", help="default: localhost")
    network.add_argument(
        "--port", type=int, default=8080, metavar="P", help="0 takes any free one (default: 8080)"
    )
    network.add_argument(
        "--public-url", metavar="U", help="the address that replies name, such as a load balancer's"
    )
    network.add_argument("--certfile", metavar="F", help="serve TLS with this PEM certificate")
    network.add_argument("--keyfile", metavar="F", help="the certificate's private key")
    access = network.add_mutually_exclusive_group()
    access.add_argument(
        "--api-key-file",
        metavar="F",
        help="clients' keys, one a line, as KEY or KEY NAME; a change needs no restart",
    )
    access.add_argument(
        "--allow-anyone", action="store_true", help="serve other machines with no API key"
    )
    add_driver_flags(parser)
    shared.add_beam_options(parser)


def run(arguments: argparse.Namespace) -> int:
    log, served = Log(arguments.log_format), arguments.population or "the model"
    return log.run(
        lambda stop: fedbeam.serve(
            **driver_keywords(arguments, log),
            on_ready=lambda url: log.info(f"Serving {served} at {url}", url=url),
            on_info=log.info,
            on_warning=lambda warning: log.warning(f"Still serving. {warning}"),
            stop=stop,
        )
    )
