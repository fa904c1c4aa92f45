"""Start a run, and publish round 1's client files."""

import argparse

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli import settings
from fedbeam.cli.printing import say, table
from fedbeam.cli.views import file_rows, privacy_lines

EXAMPLE = (
    "fedbeam init runs/mine --model model.safetensors --min-clients 10\n"
    "  fedbeam init runs/digits --plan plan.pb --min-clients 10"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    for_models, for_plans = settings.add_settings(parser, is_new=True)
    for_models.add_argument(
        "--model", metavar="M", help="a .safetensors or .npz file, or a Hugging Face folder"
    )
    for_plans.add_argument("--plan", metavar="P", help="the plan's path or URL")
    for_plans.add_argument(
        "--checkpoint", metavar="C", help="its initial state (default: the initial.ckpt beside it)"
    )


def run(arguments: argparse.Namespace) -> None:
    result = fedbeam.init_run(**settings.keywords(arguments))
    rows = [*file_rows(result), ("uploads go to", f"{arguments.run.rstrip('/')}/uploads/000001/")]
    if result.commit.config.is_masked:
        rows.append(("secure sums", "only by secure aggregation, through `fedbeam serve`"))
    own, spent = result.commit.config.settings.model, result.commit.spent
    if own and own.noise_multiplier:
        rows.append(("noise multiplier", f"{own.noise_multiplier:g}"))
        rows += [("tied, with one noise", ", ".join(group)) for group in own.tied]
    say("The run has started, and round 1 is open.", *table(rows, "  "))
    if spent:
        say(*privacy_lines(spent.total))
