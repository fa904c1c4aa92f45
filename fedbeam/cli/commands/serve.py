"""Serve a run to devices over the Federated Compute HTTP protocol.

It hands out the open round's files, checks and stores each upload, and closes rounds as `watch`
does. It listens on loopback unless told otherwise. On SIGINT or SIGTERM it finishes the round that
is under way, and exits with 0.
"""

import argparse

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.long_running import add_tensorboard, stop_on_signal, with_tensorboard
from fedbeam.cli.printing import note, say
from fedbeam.cli.views import say_round

EXAMPLE = "fedbeam serve runs/digits --population demo/digits --goal 20 --port 8080"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("--population", required=True, metavar="NAME", help="what devices ask for")
    shared.add_schedule(parser)
    parser.add_argument("--task", metavar="NAME", help="the task's name (default: the population)")
    parser.add_argument(
        "--retry",
        type=shared.duration,
        default=1.0,
        metavar="1s",
        help="devices come back after one to two times this (default: 1s)",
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
    access.add_argument("--api-key-file", metavar="F", help="the key that devices must send")
    access.add_argument(
        "--allow-anyone", action="store_true", help="serve other machines with no API key"
    )
    add_tensorboard(parser)
    shared.add_beam_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from fedbeam.serving.keys import read_api_key

    key_file = arguments.api_key_file
    api_key = None if key_file is None else read_api_key(key_file)
    with stop_on_signal() as stop:
        fedbeam.serve(
            arguments.run,
            arguments.population,
            arguments.goal,
            arguments.deadline,
            arguments.rounds,
            arguments.beam_options,
            host=arguments.host,
            port=arguments.port,
            certfile=arguments.certfile,
            keyfile=arguments.keyfile,
            public_url=arguments.public_url,
            api_key=api_key,
            allow_anyone=arguments.allow_anyone,
            task=arguments.task,
            retry_seconds=arguments.retry,
            storage_options=arguments.storage_options,
            on_ready=lambda url: say(f"Serving {arguments.population} at {url}"),
            on_round=with_tensorboard(arguments, say_round),
            on_warning=lambda warning: note(f"Still serving. {warning}"),
            stop=stop,
        )
