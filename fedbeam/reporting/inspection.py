"""Looks into checkpoint files."""

import dataclasses

from fedbeam.checkpoints.tensors import TensorDifference, compare
from fedbeam.engine.plan import Plan
from fedbeam.errors import DataError, MissingFileError
from fedbeam.reporting.acceptance import Acceptance, judge
from fedbeam.reporting.tensors import TensorSummary, decode_file, summarize
from fedbeam.storage import Location, StorageOptions, read_file


@dataclasses.dataclass(frozen=True)
class Inspection:
    bytes: int
    tensors: list[TensorSummary]
    acceptance: Acceptance | None


@dataclasses.dataclass(frozen=True)
class Comparison:
    same: int
    """How many tensors are equal."""
    differences: list[TensorDifference]


def inspect_file(
    file: Location,
    plan: Location | None = None,
    *,
    phase: str | None = None,
    storage_options: StorageOptions = None,
) -> Inspection:
    """With a plan, a file that cannot be read is no error: that is the reason to reject it."""
    data = _read(file, storage_options)
    try:
        tensors = decode_file(data, str(file))
    except DataError:
        if plan is None:
            raise
        tensors = {}
    acceptance = None
    if plan is not None:
        opened = Plan(_read(plan, storage_options), phase, f"The plan {plan}")
        acceptance = judge(opened, data, tensors)
    return Inspection(len(data), list(map(summarize, tensors, tensors.values())), acceptance)


def compare_files(
    first: Location, second: Location, *, storage_options: StorageOptions = None
) -> Comparison:
    a, b = (decode_file(_read(file, storage_options), str(file)) for file in (first, second))
    differences = compare(a, b)
    return Comparison(len({*a, *b}) - len(differences), differences)


def _read(file: Location, options: StorageOptions) -> bytes:
    try:
        return read_file(file, options)
    except MissingFileError:
        raise MissingFileError(f"{file} does not exist. Check the path.") from None
