"""The flags for a run's settings, which `init` and `configure` share."""

import argparse
import ast
import contextlib
import json
from collections.abc import Callable
from typing import Any

from fedbeam.cli import arguments as shared
from fedbeam.errors import UsageError
from fedbeam.runs.config import AGGREGATES, BUFFERS, OPTIMIZERS, OUTLIER_FACTOR

_CAN_BE_OFF = (
    *("--shard-size", "--max-upload-bytes", "--clip", "--noise-multiplier"),
    *("--max-epsilon", "--max-participations"),
)
_Numbers = dict[str, tuple[Callable[[str], Any], str, str]]

_GENERAL: _Numbers = {
    "--shard-size": (
        shared.positive,
        "N",
        "uploads in a shard (default: grows with the square root of their number)",
    ),
    "--max-upload-bytes": (
        shared.positive,
        "N",
        "reject larger uploads (default: what `fedbeam check` shows)",
    ),
}
_FOR_MODELS: _Numbers = {
    flag: (float, "X", meaning)
    for flag, meaning in {
        "--tolerate": "the share of bad clients, for trimmed-mean and krum (default: 0.2)",
        "--learning-rate": "the server's step size (default: 1 for sgd, and otherwise 0.01)",
        "--momentum": "for sgd (default: 0)",
        "--beta1": "the decay rate of the deltas' running mean (default: 0.9; 0 for adagrad)",
        "--beta2": "the decay rate of their squares, in adam and yogi (default: 0.99)",
        "--tau": "added to the square root in the denominator (default: 0.001)",
        "--clip": "scale each delta down to this L2 norm",
    }.items()
}
_FOR_NOISE: _Numbers = {
    "--noise-multiplier": (float, "Z", "for a model: add noise of Z times --clip to the sum"),
    "--planned-rounds": (shared.positive, "T", "pick Z so that T more rounds spend the budget"),
}
BUDGET: _Numbers = {
    "--max-epsilon": (float, "E", "the budget: a round that would pass it does not run"),
    "--delta": (float, "D", "the delta at which epsilon is stated (default: 1e-6)"),
    "--max-participations": (shared.positive, "K", "the most rounds that a client may be in"),
}


def add_settings(parser: argparse.ArgumentParser, is_new: bool) -> tuple[Any, Any]:
    """Adds the flags, and returns the groups for a model and for a plan.

    For a run that exists, a flag that is left out is None, and most can be turned off.
    """
    switch: Any = "store_true" if is_new else argparse.BooleanOptionalAction

    parser.add_argument(
        "--min-clients",
        required=is_new,
        type=shared.positive,
        metavar="K",
        help="the fewest good uploads for a round; a round of one publishes that client's update",
    )
    add_numbers(parser, _GENERAL, is_new)
    parser.add_argument(
        "--outlier-factor",
        type=_or_off(float),
        default=OUTLIER_FACTOR if is_new else None,
        metavar="F",
        help="reject a delta over F times the others' median, if it is also over a tenth of the "
        f"model; 0 or off turns this off (default: {OUTLIER_FACTOR:g})",
    )

    model = parser.add_argument_group("for a model")
    model.add_argument(
        "--optimizer", type=str.lower, choices=OPTIMIZERS, help="on the server (default: sgd)"
    )
    model.add_argument(
        "--aggregate",
        type=lambda text: text.lower().replace("_", "-"),
        choices=AGGREGATES,
        help="how the deltas become one; all but the mean withstand bad clients (default: mean)",
    )
    add_numbers(model, _FOR_MODELS, is_new)
    model.add_argument(
        "--unweighted", action=switch, help="count clients equally, not by their examples"
    )
    model.add_argument(
        "--buffers",
        nargs="*",
        action="extend",
        metavar="GLOB",
        help=f"running statistics, which bypass the optimizer (default: {' '.join(BUFFERS)})",
    )
    model.add_argument(
        "--client-config",
        nargs="+",
        action="extend",
        metavar="KEY=VALUE",
        help="entries for each client's config, or one JSON object of them",
    )

    plan: Any = parser.add_argument_group("for a plan")
    shared.add_phase(plan)
    plan.add_argument(
        "--clear-secure-sums",
        action=switch,
        help="add the plan's secure sums in the clear, which its clients were not promised",
    )
    plan.add_argument(
        "--wrap-integers", action=switch, help="let integer sums wrap, as TensorFlow's do"
    )

    privacy = parser.add_argument_group("for differential privacy")
    add_numbers(privacy, _FOR_NOISE | BUDGET, is_new)
    privacy.add_argument(
        "--tied",
        nargs="*",
        action="extend",
        metavar="A,B",
        help="tied tensors, which must get the same noise (default: found in the model)",
    )
    return model, plan


def add_numbers(group: Any, numbers: _Numbers, is_new: bool = True) -> None:
    for flag, (kind, name, meaning) in numbers.items():
        kind = _or_off(kind) if flag in _CAN_BE_OFF and not is_new else kind
        group.add_argument(flag, type=kind, metavar=name, help=meaning)


def keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags as the arguments of `init_run` or `configure`."""
    given = shared.keywords(arguments)
    if arguments.client_config:
        given["client_config"] = _client_config(arguments.client_config)
    return given


def parse_value(text: str) -> Any:
    """Returns the text parsed as JSON or as a Python literal, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return parse(text.strip())
    return text


def _or_off(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        return 0 if text.lower() in ("off", "none", "0") else parse(text)

    return number


def _client_config(entries: list[str]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for entry in entries:
        key, equals, text = entry.partition("=")
        if entry.lstrip().startswith("{") and isinstance(found := parse_value(entry), dict):
            config |= found
        elif key.strip() and equals and not entry.lstrip().startswith("{"):
            config[key.strip()] = parse_value(text)
        else:
            raise UsageError(f"Cannot read --client-config {entry!r}. Write KEY=VALUE, or JSON.")
    return config
