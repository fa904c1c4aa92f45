"""Start a run, and publish round 1's client files."""

import argparse
import ast
import contextlib
import json
from typing import Any

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.printing import say, table
from fedbeam.cli.views import file_rows
from fedbeam.errors import UsageError
from fedbeam.runs.config import AGGREGATES, BUFFERS, OPTIMIZERS, OUTLIER_FACTOR

EXAMPLE = (
    "fedbeam init runs/mine --model model.safetensors --min-clients 10\n"
    "  fedbeam init runs/digits --plan plan.pb --checkpoint initial.ckpt --min-clients 10"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument(
        "--min-clients",
        required=True,
        type=shared.positive,
        metavar="K",
        help="the fewest good uploads for a round; a round of one publishes that client's update",
    )
    parser.add_argument(
        "--shard-size",
        type=shared.positive,
        metavar="N",
        help="uploads in a shard (default: grows with the square root of their number)",
    )
    parser.add_argument(
        "--max-upload-bytes",
        type=shared.positive,
        metavar="N",
        help="reject larger uploads (default: what `fedbeam check` shows)",
    )
    parser.add_argument(
        "--outlier-factor",
        type=factor,
        default=OUTLIER_FACTOR,
        metavar="F",
        help="reject a delta over F times the others' median, if it is also over a tenth of the "
        f"model; 0 or off turns this off (default: {OUTLIER_FACTOR:g})",
    )
    _add_model_arguments(parser.add_argument_group("for a model"))
    _add_plan_arguments(parser.add_argument_group("for a plan"))
    _add_privacy_arguments(parser.add_argument_group("for differential privacy"))


def _add_privacy_arguments(group: Any) -> None:
    for flag, (kind, name, meaning) in {
        "--noise-multiplier": (float, "Z", "for a model: add noise of Z times --clip to the sum"),
        "--planned-rounds": (shared.positive, "T", "pick Z so that T rounds spend the budget"),
        "--max-epsilon": (float, "E", "the budget: a round that would pass it does not run"),
        "--delta": (float, "D", "the delta at which epsilon is stated (default: 1e-6)"),
        "--max-participations": (shared.positive, "K", "the most rounds that a client may be in"),
    }.items():
        group.add_argument(flag, type=kind, metavar=name, help=meaning)
    group.add_argument(
        "--tied",
        nargs="*",
        action="extend",
        metavar="A,B",
        help="tensors that are one, and so get one noise (default: found in the model)",
    )


def _add_model_arguments(group: Any) -> None:
    group.add_argument(
        "--model", metavar="M", help="a .safetensors or .npz file, or a Hugging Face folder"
    )
    group.add_argument(
        "--optimizer", type=str.lower, choices=OPTIMIZERS, help="the server's (default: sgd)"
    )
    group.add_argument(
        "--aggregate",
        type=lambda text: text.lower().replace("_", "-"),
        choices=AGGREGATES,
        help="how the deltas become one; all but the mean withstand liars (default: mean)",
    )
    for flag, meaning in {
        "--tolerate": "the share of liars that trimmed-mean and krum withstand (default: 0.2)",
        "--learning-rate": "the server's (default: 1 for sgd, and otherwise 0.01)",
        "--momentum": "for sgd (default: 0)",
        "--beta1": "how slowly the mean of the deltas is forgotten (default: 0.9; 0 for adagrad)",
        "--beta2": "the same for their squares, in adam and yogi (default: 0.99)",
        "--tau": "added to the root of those squares (default: 0.001)",
        "--clip": "scale each delta down to this L2 norm",
    }.items():
        group.add_argument(flag, type=float, metavar="X", help=meaning)
    group.add_argument(
        "--unweighted", action="store_true", help="count clients equally, not by their examples"
    )
    group.add_argument(
        "--buffers",
        nargs="*",
        action="extend",
        metavar="GLOB",
        help=f"running statistics, which bypass the optimizer (default: {' '.join(BUFFERS)})",
    )
    group.add_argument(
        "--client-config",
        nargs="+",
        action="extend",
        metavar="KEY=VALUE",
        help="entries for each client's config, or one JSON object of them",
    )


def _add_plan_arguments(group: Any) -> None:
    group.add_argument("--plan", metavar="P", help="the plan's path or URL")
    group.add_argument("--checkpoint", metavar="C", help="the initial state, if the plan has one")
    shared.add_phase(group)
    group.add_argument(
        "--clear-secure-sums",
        action="store_true",
        help="add the plan's secure sums in the clear, which its clients were not promised",
    )
    group.add_argument(
        "--wrap-integers", action="store_true", help="let integer sums wrap, as TensorFlow's do"
    )


def factor(text: str) -> float:
    return 0 if text.lower() in ("off", "none") else float(text)


def _client_config(entries: list[str]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for entry in entries:
        key, equals, text = entry.partition("=")
        if entry.lstrip().startswith("{") and isinstance(found := _value(entry), dict):
            config |= found
        elif key.strip() and equals and not entry.lstrip().startswith("{"):
            config[key.strip()] = _value(text)
        else:
            raise UsageError(f"Cannot read --client-config {entry!r}. Write KEY=VALUE, or JSON.")
    return config


def _value(text: str) -> Any:
    """Returns what the text is as JSON or as Python, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(text.strip())
    return text


def run(arguments: argparse.Namespace) -> None:
    settings = {k: v for k, v in vars(arguments).items() if k not in ("command", "parser")}
    if arguments.client_config:
        settings["client_config"] = _client_config(arguments.client_config)
    result = fedbeam.init_run(**settings)
    uploads = ("uploads go to", f"{arguments.run.rstrip('/')}/uploads/000001/")
    say("The run has started, and round 1 is open.", *table([*file_rows(result), uploads], "  "))
