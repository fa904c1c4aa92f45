"""Sums up and compares the checkpoint and safetensors files that a user names."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any, Literal

import numpy as np
from google.protobuf.message import DecodeError

from fedbeam.checkpoints.tensors import TensorDifference, compare, require_specs
from fedbeam.compression import gunzip
from fedbeam.engine.plans import Plan
from fedbeam.engine.validation import validate
from fedbeam.errors import CheckpointError, DataError, UsageError
from fedbeam.formats.update import UploadReader, open_upload
from fedbeam.protos import plan_pb2
from fedbeam.runs.config import Settings
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import clients_in
from fedbeam.steps.sources import read_plan, read_source
from fedbeam.steps.tasks import load_task, plan_task
from fedbeam.storage import Location, StorageOptions

# The file may be a device's, so its gzip may not expand without bound.
_ALWAYS_EXPANDED_BYTES, _MOST_EXPANSION = 256 << 20, 20
_TABLE = re.compile(r"\.(csv|tsv|parquet)(\.gz)?\Z", re.IGNORECASE)
_VALUES_SHOWN, _TEXT_SHOWN = 4, 60


@dataclasses.dataclass(frozen=True)
class Acceptance:
    """Whether a plan would take a file."""

    role: Literal["upload", "savepoint"]
    accepted: bool
    reason: str | None
    unchecked: list[str]
    """The secure tensors whose bounds lie in a round's state, not in the plan."""


@dataclasses.dataclass(frozen=True)
class TensorSummary:
    """One tensor of a file, in brief."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    values: list[Any]
    """The first few, as text where JSON has no such number."""
    statistics: dict[str, float]
    """Of the finite values; for complex ones, of their magnitudes."""
    non_finite: int


@dataclasses.dataclass(frozen=True)
class Inspection:
    """A file's size and tensors, and whether a plan would take it."""

    bytes: int
    tensors: list[TensorSummary]
    acceptance: Acceptance | None


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How the tensors of two files differ."""

    same: int
    """How many tensors are equal."""
    differences: list[TensorDifference]


def inspect(
    file: Location,
    other: Location | None = None,
    *,
    plan: Location | None = None,
    run: Location | None = None,
    phase: str | None = None,
    storage_options: StorageOptions = None,
) -> Inspection | Comparison:
    """Returns a summary of a file's tensors, or how they differ from another file's.

    Args:
        file: The path or URL of a savepoint, a model or an upload.
        other: A file to compare it with.
        plan, run: Also says whether this plan, or this run's open round, would take the file.
        phase: The plan's server phase; by default V2, if it has one.
        storage_options: Arguments for the fsspec file system.

    Raises:
        FedbeamError: A file is missing, or cannot be read as tensors.
    """
    if sum(each is not None for each in (other, plan, run)) > 1:
        raise UsageError("--plan and --run judge one file. Give one of them, or a second file.")
    if other is not None:
        return _compare(file, other, storage_options)
    data = _read(file, storage_options)
    try:
        tensors = decode_file(data, str(file))
    except DataError:
        if plan is None and run is None:
            raise
        tensors = {}
    acceptance = None
    if plan is not None:
        acceptance = _judge_by_plan(read_plan(plan, phase, storage_options), data, tensors)
    elif run is not None:
        acceptance = _judge_in_run(Run.open(run, storage_options), data)
    return Inspection(len(data), list(map(_summarize, tensors, tensors.values())), acceptance)


def _compare(first: Location, second: Location, storage_options: StorageOptions) -> Comparison:
    a, b = (decode_file(_read(file, storage_options), str(file)) for file in (first, second))
    differences = compare(a, b)
    return Comparison(len({*a, *b}) - len(differences), differences)


def _read(file: Location, options: StorageOptions) -> bytes:
    return read_source(file, "file", options)[0]


def decode_file(data: bytes, name: str) -> dict[str, np.ndarray]:
    """Returns a file's tensors, in the natural order of their names."""
    limit = max(_ALWAYS_EXPANDED_BYTES, _MOST_EXPANSION * len(data))
    try:
        checkpoint = UploadReader(0, limit, {} if _TABLE.search(name) else None).open(data)
        return {name: checkpoint.tensor(name) for name in sorted(checkpoint.specs, key=_natural)}
    except DataError as error:
        if clients_in(name.rpartition("/")[2]) > 1:
            raise CheckpointError(
                f"{name} is a cohort of secure aggregation, whose sums are masked. Give --run to "
                "see whether the open round would take it."
            ) from None
        if _is_plan(data, limit):
            raise CheckpointError(
                f"{name} is a plan, not a file of tensors. Describe it with `fedbeam check`."
            ) from None
        raise CheckpointError(
            f"Cannot read {name}: {error}. Give an undamaged savepoint, client init or upload."
        ) from None


def _is_plan(data: bytes, limit: int) -> bool:
    try:
        phases = plan_pb2.Plan.FromString(bytes(gunzip(data, limit))).phase
    except (DataError, DecodeError):
        return False
    return any(each.HasField("server_phase") or each.HasField("server_phase_v2") for each in phases)


def _summarize(name: str, tensor: np.ndarray) -> TensorSummary:
    flat, is_text = tensor.ravel(), tensor.dtype.kind == "O"
    statistics, non_finite = {}, 0
    if not is_text:
        numbers = (np.abs(flat) if flat.dtype.kind == "c" else flat).astype(float)
        finite = numbers[np.isfinite(numbers)]
        non_finite = numbers.size - finite.size
        statistics = _statistics(finite) if finite.size else {}
    values = [_plain(value) for value in flat[:_VALUES_SHOWN].tolist()]
    dtype = "string" if is_text else tensor.dtype.name
    return TensorSummary(name, dtype, tensor.shape, values, statistics, non_finite)


def _statistics(values: np.ndarray) -> dict[str, float]:
    low, high = float(values.min()), float(values.max())
    scale = max(-low, high) or 1.0
    values /= scale  # So that no square overflows.
    mean, deviation = float(values.mean()), float(values.std())
    return {"min": low, "max": high, "mean": mean * scale, "std": deviation * scale}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value[:_TEXT_SHOWN].decode(errors="backslashreplace")
    return str(value) if isinstance(value, complex) or not np.isfinite(value) else value


def _natural(name: str) -> list[tuple[int, str]]:
    """Returns a sort key that puts 2 before 10."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split("([0-9]+)", name)]


def _judge_in_run(run: Run, data: bytes) -> Acceptance:
    """Returns the open round's verdict on an upload. It is not compared with other uploads."""
    round = run.last_round() + 1
    task = load_task(run, run.config(), round, run.inputs(round).files)
    try:
        validate(task.validator(True), data)
    except DataError as error:
        return Acceptance("upload", False, str(error), [])
    return Acceptance("upload", True, None, [])


def _judge_by_plan(plan: Plan, data: bytes, names: Collection[str]) -> Acceptance:
    """Returns the plan's verdict. `names`, the file's tensors, tell a savepoint from an upload."""
    is_state = any(name.partition("/")[0] == "server" for name in names)
    is_upload = not is_state or any(name in names for name in plan.aggregation.inputs)
    if plan.is_analytics:  # Its results may have the names of its uploads' columns.
        is_upload = plan.state.keys().isdisjoint(names)
    reason = None
    try:
        if is_upload:
            settings = Settings(1, plan.phase, clear_secure_sums=True)
            validate(plan_task(plan, settings).validator(True), data)
        else:
            require_specs(open_upload(data).specs, plan.state.values())
    except DataError as error:
        reason = str(error)
    if not is_upload:
        return Acceptance("savepoint", reason is None, reason, [])
    return Acceptance("upload", reason is None, reason, plan.aggregation.bounded_by_state)
