"""Take part in a run's rounds, once in each.

For a model run it calls your --train function, through a server or the run's own folder or bucket.
For a plan it is a device, and runs whatever TensorFlow graph the server sends. A graph can read and
write your files: use it only with a server that you trust. On SIGINT or SIGTERM it finishes the
training that is under way, and exits with 0.
"""

import argparse
import os
import re
import threading
from typing import Any

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.loading import load
from fedbeam.cli.long_running import Log, add_log_format
from fedbeam.errors import UsageError
from fedbeam.user_code import running_user_code

EXAMPLE = (
    "fedbeam client --server http://localhost:8080 --train my.py:train --name clinic-a\n"
    "  fedbeam client --server http://localhost:8080 --population demo/digits \\\n"
    "    --data app:/examples=writer-07.tfrecord --rounds 10"
)

# A collection URI has one slash after its scheme. A file's URL has two, and may hold "=" too.
_COLLECTION_AND_FILE = re.compile(r"([A-Za-z][\w+.-]*:(?!//)[^=]*|app://[^=]*)=(.+)", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--server",
        required=True,
        metavar="URL",
        help="the server's address, or a model run's folder or bucket",
    )
    model = parser.add_argument_group("for a model")
    shared.add_train(model)
    model.add_argument("--name", help="this client's name, which no other may have")
    model.add_argument(
        "--insecure", action="store_true", help="allow plain HTTP to another machine"
    )
    plan = parser.add_argument_group("for a plan")
    plan.add_argument("--population", metavar="NAME", help="the one to join")
    plan.add_argument(
        "--data",
        nargs="+",
        action="extend",
        metavar="[URI=]FILE",
        help="a TFRecord file of examples for a collection URI; with no URI, for all others",
    )
    plan.add_argument(
        "--state",
        metavar="DIR",
        help="where the device remembers its rounds (default: ~/.local/state/fedbeam)",
    )
    plan.add_argument(
        "--clear-secure-sums",
        action="store_true",
        help="send the inputs of secure sums in the clear, if the server asks for them so",
    )
    parser.add_argument(
        "--rounds", type=shared.positive, metavar="N", help="exit after taking part in N rounds"
    )
    parser.add_argument("--api-key-file", metavar="F", help="the server's API key")
    parser.add_argument("--cafile", metavar="F", help="trust this PEM certificate authority")
    parser.add_argument(
        "--patience",
        type=shared.duration,
        default=60.0,
        metavar="1m",
        help="give up on a server that has not answered for this long (default: 1m)",
    )
    add_log_format(parser)
    shared.add_storage_options(parser)


def run(arguments: argparse.Namespace) -> int:
    flags = ("train", "name", "population", "data")
    given = {flag for flag in flags if getattr(arguments, flag) is not None}
    if given not in ({"train", "name"}, {"population", "data"}):
        raise UsageError(
            "Give --train and --name for a model run, or else --population and --data for a plan."
        )
    log, take_part = Log(arguments.log_format), _join if "train" in given else _run_device
    return log.run(lambda stop: take_part(arguments, log, stop))


def _join(arguments: argparse.Namespace, log: Log, stop: threading.Event) -> None:
    function = load(arguments.train)

    def train(weights: Any, config: dict[str, Any]) -> tuple:
        with running_user_code(f"In round {config['round']}, {arguments.train}"):
            return function(weights, config)

    keywords = shared.keywords(
        arguments, "train", "population", "data", "state", "clear_secure_sums", "log_format"
    )
    fedbeam.join(train=train, **keywords, on_progress=log.info, on_warning=log.warning, stop=stop)


def _run_device(arguments: argparse.Namespace, log: Log, stop: threading.Event) -> None:
    from fedbeam.clients.memory import default_folder

    if arguments.insecure:
        raise UsageError("--insecure does not go with a plan, whose graph needs TLS. Leave it out.")
    keywords = shared.keywords(arguments, "train", "name", "insecure", "log_format")
    keywords |= {"data": _files(arguments.data), "state": arguments.state or default_folder()}
    fedbeam.run_device(
        **keywords,
        on_submit=lambda task: log.info(f"Took part in a round of {task}"),
        on_warning=log.warning,
        stop=stop,
    )


def _files(given: list[str]) -> dict[str, str]:
    from fedbeam.clients.population import all_shards
    from fedbeam.clients.training import EVERY_COLLECTION

    files: dict[str, str] = {}
    for text in given:
        match = None if os.path.exists(text) else _COLLECTION_AND_FILE.fullmatch(text)
        uri, file = match.groups() if match else (EVERY_COLLECTION, text)
        if all_shards(files.setdefault(uri, file))[0] != all_shards(file)[0]:
            raise UsageError(
                f"{files[uri]} and {file} are both given for {uri or 'every collection'}. "
                "Give one file for each collection, as --data URI=FILE."
            )
    return files
