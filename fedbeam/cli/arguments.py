"""Arguments that several commands take."""

import argparse
import contextlib
import json
import re
from typing import Any

_SECONDS = {
    **dict.fromkeys(["", "s", "sec", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
# The value of such a key stays text, even if it is all digits.
_CREDENTIAL = re.compile("key|secret|token|pass|project")
_NOT_KEYWORDS = ("command", "parser", "json")


def keywords(arguments: argparse.Namespace, *without: str) -> dict[str, Any]:
    """Returns the flags as keywords for the command's function, except --json and `without`."""
    return {
        "options" if name == "beam_options" else name: value
        for name, value in vars(arguments).items()
        if name not in (*_NOT_KEYWORDS, *without)
    }


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder: a local path or a URL")
    add_storage_options(parser)


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-option",
        dest="storage_options",
        action=_StorageOption,
        metavar="KEY=VALUE",
        help="an argument for the fsspec file system, such as token=key.json; may be repeated",
    )


def add_beam_options(parser: argparse.ArgumentParser) -> None:
    """Sends the flags that the command does not know to `arguments.beam_options`."""
    parser.set_defaults(beam_options=[])
    parser.add_argument_group("Beam options", "follow these, such as --runner=DataflowRunner")


def add_phase(parser: Any) -> None:
    parser.add_argument(
        "--phase",
        type=str.lower,
        choices=["v1", "v2"],
        help="the server phase (default: v2 if any)",
    )


def add_exclude(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument(
        "--exclude", nargs="+", action="extend", default=[], metavar="CLIENT", help=help
    )


def add_schedule(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--goal", required=True, type=positive, metavar="K", help="start a round at K uploads"
    )
    parser.add_argument(
        "--deadline",
        type=duration,
        metavar="10m",
        help="this long after a round opens, start it as soon as it has --min-clients uploads",
    )
    parser.add_argument("--rounds", type=positive, metavar="N", help="exit after N more rounds")


def add_train(group: Any) -> None:
    group.add_argument(
        "--train",
        metavar="FILE.py:NAME",
        help="train(weights, config), which returns the weights, a number of examples and metrics",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def positive(text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")


def duration(text: str) -> float:
    """Returns the seconds in text such as `90`, `45s`, `10 min` or `1h30m`."""
    compact = text.lower().replace(" ", "")
    parts = re.findall(r"([0-9]+(?:\.[0-9]+)?)([a-z]*)", compact)
    units = [unit for _, unit in parts]
    known = all(unit in _SECONDS for unit in units) and (all(units) or len(parts) == 1)
    if parts and known and "".join(map("".join, parts)) == compact:
        return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 45s, 10m or 1h30m")


class _StorageOption(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        key, equals, text = values.partition("=")
        if not key or not equals:
            parser.error("--storage-option takes KEY=VALUE")  # Not quoted: it may be a secret.
        value: Any = text
        if text.lower() in ("true", "false"):
            value = text.lower() == "true"
        elif text.startswith(("{", "[")) or not _CREDENTIAL.search(key):
            with contextlib.suppress(ValueError):
                value = json.loads(text)
        setattr(namespace, self.dest, {**(getattr(namespace, self.dest) or {}), key: value})
