"""Start a run, and publish round 1's client files."""

import argparse

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.printing import say, table
from fedbeam.cli.views import file_rows
from fedbeam.runs.config import OUTLIER_FACTOR

EXAMPLE = "fedbeam init runs/digits --plan plan.pb --checkpoint initial.ckpt --min-clients 10"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("--plan", required=True, metavar="P", help="the plan's path or URL")
    parser.add_argument("--checkpoint", metavar="C", help="the initial state, if the plan has one")
    parser.add_argument(
        "--min-clients",
        required=True,
        type=shared.positive,
        metavar="K",
        help="the fewest good uploads for a round; a round of one publishes that client's update",
    )
    shared.add_phase(parser)
    parser.add_argument(
        "--clear-secure-sums",
        action="store_true",
        help="add the plan's secure sums in the clear, which its clients were not promised",
    )
    parser.add_argument(
        "--wrap-integers", action="store_true", help="let integer sums wrap, as TensorFlow's do"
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


def factor(text: str) -> float:
    return 0 if text.lower() in ("off", "none") else float(text)


def run(arguments: argparse.Namespace) -> None:
    result = fedbeam.init_run(
        arguments.run,
        plan=arguments.plan,
        checkpoint=arguments.checkpoint,
        min_clients=arguments.min_clients,
        phase=arguments.phase,
        clear_secure_sums=arguments.clear_secure_sums,
        wrap_integers=arguments.wrap_integers,
        shard_size=arguments.shard_size,
        max_upload_bytes=arguments.max_upload_bytes,
        outlier_factor=arguments.outlier_factor,
        storage_options=arguments.storage_options,
    )
    uploads = ("uploads go to", f"{arguments.run.rstrip('/')}/uploads/000001/")
    say("The run has started, and round 1 is open.", *table([*file_rows(result), uploads], "  "))
