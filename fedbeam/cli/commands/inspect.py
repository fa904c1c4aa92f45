"""Show the tensors of a savepoint, a model or an upload, or how two differ.

With --plan or --run it also says whether that would accept the file, and exits with 1 if not.
"""

import argparse
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fedbeam.cli import arguments as shared
from fedbeam.cli.printing import byte_size, metric_value, say, say_json, table
from fedbeam.text import counted

if TYPE_CHECKING:
    from fedbeam.reporting.inspection import Comparison, Inspection, TensorSummary

EXAMPLE = "fedbeam inspect runs/digits/uploads/000007/client-13.ckpt --plan runs/digits/plan.pb"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a checkpoint or safetensors file: a path or URL"
    )
    parser.add_argument("other", metavar="OTHER", nargs="?", help="another, to compare it with")
    parser.add_argument("--plan", metavar="PLAN", help="say whether this plan would accept FILE")
    parser.add_argument("--run", metavar="RUN", help="say whether its open round would accept FILE")
    shared.add_phase(parser)
    shared.add_json(parser)
    shared.add_storage_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from fedbeam.reporting.inspection import Comparison, inspect

    found = inspect(**shared.keywords(arguments))
    if isinstance(found, Comparison):
        lines, rejected = _comparison_lines(found), False
    else:
        lines = _inspection_lines(arguments.file, found, "run" if arguments.run else "plan")
        rejected = found.acceptance is not None and not found.acceptance.accepted
    if arguments.json:
        say_json(found)
    else:
        say(*lines)
    return int(rejected)


def _inspection_lines(file: str, found: "Inspection", judge: str) -> Iterator[str]:
    yield f"{file}: {counted(len(found.tensors), 'tensor')}, {byte_size(found.bytes)}"
    rows = [(each.name, each.dtype, list(each.shape), _values(each)) for each in found.tensors]
    yield from table(rows, indent="  ")
    verdict = found.acceptance
    if verdict is None:
        return
    if not verdict.accepted:
        yield f"The {judge} would reject this {verdict.role}: {verdict.reason}."
        return
    yield f"The {judge} would accept this {verdict.role}."
    if verdict.unchecked:
        yield f"Only a round knows the secure sums' bounds for {', '.join(verdict.unchecked)}."


def _values(tensor: "TensorSummary") -> str:
    if len(tensor.values) == math.prod(tensor.shape) or tensor.dtype == "string":
        more = ", ..." if len(tensor.values) < math.prod(tensor.shape) else ""
        return ", ".join(map(metric_value, tensor.values)) + more
    parts = [f"{name} {value:.4g}" for name, value in tensor.statistics.items()]
    if tensor.non_finite:
        parts.append(f"{tensor.non_finite:,} NaN or infinite")
    return "  ".join(parts)


def _comparison_lines(found: "Comparison") -> Iterator[str]:
    if not found.differences:
        yield f"The files hold the same {counted(found.same, 'tensor')}."
        return
    differing = counted(len(found.differences), "tensor")
    yield f"The files differ in {differing}, and agree in {found.same:,}."
    yield from table(((each.name, each.description) for each in found.differences), indent="  ")
