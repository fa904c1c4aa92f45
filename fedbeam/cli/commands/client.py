"""Take part in a server's rounds, as a device.

It runs whatever TensorFlow graph the server sends, and a graph can read and write your files: use
it only with a server that you trust. It takes part once in each round. On SIGINT or SIGTERM it
finishes the task that is under way, and exits with 0.
"""

import argparse
import os
import re

from fedbeam.cli import arguments as shared
from fedbeam.cli.long_running import stop_on_signal
from fedbeam.cli.printing import note, say
from fedbeam.errors import UsageError

EXAMPLE = (
    "fedbeam client --server http://localhost:8080 --population demo/digits \\\n"
    "    --data app:/examples=writer-07.tfrecord --rounds 10"
)

# A collection URI has one slash after its scheme. A file's URL has two, and may hold "=" too.
_COLLECTION_AND_FILE = re.compile(r"([A-Za-z][\w+.-]*:(?!//)[^=]*|app://[^=]*)=(.+)", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--server", required=True, metavar="URL", help="the server's address")
    parser.add_argument("--population", required=True, metavar="NAME", help="the one to join")
    parser.add_argument(
        "--data",
        required=True,
        nargs="+",
        action="extend",
        metavar="[URI=]FILE",
        help="a TFRecord file of examples for a collection URI; with no URI, for all others",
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


def run(arguments: argparse.Namespace) -> None:
    from fedbeam.clients.device import run_device
    from fedbeam.serving.keys import read_api_key

    key_file = arguments.api_key_file
    with stop_on_signal() as stop:
        run_device(
            arguments.server,
            arguments.population,
            _files(arguments.data),
            arguments.rounds,
            api_key=None if key_file is None else read_api_key(key_file),
            cafile=arguments.cafile,
            patience=arguments.patience,
            on_submit=lambda task: say(f"Took part in a round of {task}"),
            on_warning=note,
            stop=stop,
        )


def _files(given: list[str]) -> dict[str, str]:
    from fedbeam.clients.training import EVERY_COLLECTION

    files: dict[str, str] = {}
    for text in given:
        match = None if os.path.exists(text) else _COLLECTION_AND_FILE.fullmatch(text)
        uri, file = match.groups() if match else (EVERY_COLLECTION, text)
        if files.setdefault(uri, file) != file:
            raise UsageError(
                f"{files[uri]} and {file} are both given for {uri or 'every collection'}. "
                "Give one file for each collection, as --data URI=FILE."
            )
    return files
