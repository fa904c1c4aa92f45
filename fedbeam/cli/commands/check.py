"""Say whether a plan can run, and how."""

import argparse
from typing import TYPE_CHECKING

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli import settings
from fedbeam.cli.printing import byte_size, say, say_json, table
from fedbeam.reporting.display import describe_total, spell_epsilon
from fedbeam.text import counted

if TYPE_CHECKING:
    from fedbeam.engine.graphs.noise import Noise
    from fedbeam.steps.check import CheckedPlan

EXAMPLE = "fedbeam check plan.pb"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", help="the plan's path or URL")
    shared.add_phase(parser)
    privacy = parser.add_argument_group("to see what a plan with noise would spend")
    privacy.add_argument(
        "--checkpoint", metavar="C", help="its state (default: the initial.ckpt beside the plan)"
    )
    settings.add_numbers(privacy, settings.BUDGET)
    shared.add_json(parser)
    shared.add_storage_options(parser)


def run(arguments: argparse.Namespace) -> None:
    report = fedbeam.check(**shared.keywords(arguments))
    if arguments.json:
        say_json(report)
        return
    secure = [f"{name}: {bound}" for name, bound in report.secure_sums.items()]
    if secure:
        secure.append("by secure aggregation, unless `init` is given --clear-secure-sums")
    update = counted(len(report.update_tensors), "column" if report.analytics else "tensor")
    if report.update_bytes:  # It is 0 where no shape is fixed.
        update += f", {byte_size(report.update_bytes)}"
    update += f"; an upload may take {byte_size(report.upload_limit)}"
    sections = {
        "phases": [f"{' and '.join(report.phases)}; {report.phase} runs"],
        "path": [f"{report.path}: {report.path_reason}"],
        "update": [update, *table(report.update_tensors.items())],
        "state": [counted(len(report.state_tensors), "tensor")],
        "metrics": report.metrics,
        "noise": _describe(report.noise),
        **(_privacy_sections(report) if report.noise else {}),
        "secure sums": secure,
        "select": ["slices are published with each client init"] if report.select else [],
    }
    rows = [
        ("" if index else label, line)
        for label, lines in sections.items()
        for index, line in enumerate(lines or ["none"])
    ]
    say(f"{arguments.plan} can run.", *table(rows, indent="  "))


def _privacy_sections(report: "CheckedPlan") -> dict[str, list[str]]:
    if report.privacy is None:
        return {"privacy": ["give --checkpoint to see what a round spends"]}
    lines = [
        f"epsilon {spell_epsilon(epsilon)} at delta {delta:g} after {counted(rounds, 'round')}"
        for rounds, (epsilon, delta) in report.spent_after.items()
    ]
    if report.privacy.no_bound or report.privacy.max_epsilon:
        lines.append(f"at the start: {describe_total(report.privacy)}")
    return {"privacy": lines, "not covered": list(report.privacy.not_covered)}


def _describe(noise: "Noise") -> list[str]:
    meanings = {
        "seeded from each attempt's secret": () if noise.unseedable else noise.secret,
        "seeded by the plan, so every round draws the same numbers": noise.fixed,
        "the plan keeps the seed in its state, so keep its savepoints secret": noise.in_state,
        "cannot be seeded, so rounds run unseeded and are not replayable": noise.unseedable,
    }
    return [f"{', '.join(ops)}: {meaning}" for meaning, ops in meanings.items() if ops]
