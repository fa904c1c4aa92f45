"""Says whether a plan can run."""

import contextlib
import os
import re
from typing import TYPE_CHECKING, TypeAlias

from google.protobuf.message import Message

from fedbeam.checkpoints.table import is_checkpoint
from fedbeam.engine.plans import Plan, open_plan
from fedbeam.errors import CheckpointError, MissingFileError, StorageError
from fedbeam.storage import Location, StorageOptions, open_folder, read_file

if TYPE_CHECKING:
    from fedbeam.steps.forecast import CheckedPlan

Source: TypeAlias = Location | bytes | Message
"""A file's path or URL, or its content."""

_INITIAL = "initial.ckpt"

_OTHER_FILES = {
    r"\.data-[0-9]+-of-[0-9]+\Z": "a part of a TensorFlow bundle",
    r"saved_model\.pb\Z": "the graph of a SavedModel",
    r"\.(h5|hdf5|keras)\Z": "a Keras file",
}


def check(
    plan: Source,
    *,
    phase: str | None = None,
    checkpoint: Source | None = None,
    delta: float | None = None,
    max_epsilon: float | None = None,
    max_participations: int | None = None,
    storage_options: StorageOptions = None,
) -> "CheckedPlan":
    """Returns a description of a plan, with the fields of `fedbeam check --json`.

    Args:
        plan: A path, a URL, or the plan itself as bytes or a message.
        phase: The server phase, "v1" or "v2"; by default the latest that the plan has.
        checkpoint: The state that tells what a plan with noise spends; by default the
            initial.ckpt beside the plan.
        delta, max_epsilon, max_participations: As for `init_run`, to see what they would allow.
        storage_options: Arguments for the fsspec file system.

    Raises:
        PlanError: The plan cannot run. The message says why.
    """
    from fedbeam.engine.plans.check import check_plan  # It imports TensorFlow.
    from fedbeam.steps.forecast import forecast

    opened = read_plan(plan, phase, storage_options)
    report = check_plan(opened)
    source = find_checkpoint(plan, checkpoint, storage_options) if report.noise else None
    state = None if source is None else read_source(source, "checkpoint", storage_options)
    given = {"delta": delta, "max_epsilon": max_epsilon, "max_participations": max_participations}
    try:
        return forecast(opened, report, state, {k: v for k, v in given.items() if v is not None})
    except CheckpointError:
        if checkpoint is not None:
            raise
        return forecast(opened, report, None, {})  # The one beside it is another plan's.


def find_checkpoint(plan: Source, given: Source | None, options: StorageOptions) -> Source | None:
    """Returns the checkpoint that was given, or else the one that `compile` put beside the plan."""
    if given is None and isinstance(plan, str | os.PathLike):
        beside = open_folder(os.path.dirname(plan) or ".", options)
        return beside / _INITIAL if beside.exists(_INITIAL) else None
    return given


def read_plan(source: Source, phase: str | None, storage_options: StorageOptions) -> Plan:
    data, name = read_source(source, "plan", storage_options)
    return open_plan(data, phase, name)


def read_source(source: Source, kind: str, storage_options: StorageOptions) -> tuple[bytes, str]:
    """Returns the content, and a name for it to start a message with."""
    if isinstance(source, Message):
        source = source.SerializeToString()
    if isinstance(source, bytes):
        return source, f"The {kind}"
    name = f"The {kind} {source}"
    try:
        content = read_file(source, storage_options)
    except StorageError as error:
        if kind == "checkpoint" and (found := _in_place_of_a_file(source, storage_options)):
            raise _not_a_savepoint(name, found) from None
        if kind == "plan" and _holds_a_plan(source, storage_options):
            raise MissingFileError(f"{name} is a folder. Give the plan.pb in it.") from None
        if isinstance(error, MissingFileError):
            raise MissingFileError(f"{name} does not exist. Check the path.") from None
        raise
    if kind == "checkpoint" and not is_checkpoint(content):
        for pattern, found in _OTHER_FILES.items():
            if re.search(pattern, str(source), re.IGNORECASE):
                raise _not_a_savepoint(name, found)
    return content, name


def _holds_a_plan(source: Location, options: StorageOptions) -> bool:
    with contextlib.suppress(StorageError):
        return open_folder(source, options).exists("plan.pb")
    return False


def _in_place_of_a_file(source: Location, options: StorageOptions) -> str | None:
    """Returns what else that TensorFlow calls a checkpoint has this path."""
    folder = open_folder(source, options)
    with contextlib.suppress(StorageError):
        if open_folder(f"{folder.url}.index", folder.options).exists(""):
            return "the prefix of a TensorFlow bundle (.index and .data files)"
        if folder.exists("saved_model.pb"):
            return "a SavedModel folder"
        if folder.exists("checkpoint"):
            return "a folder of TensorFlow bundles"
    return None


def _not_a_savepoint(name: str, found: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is {found}, but a plan starts from one file that holds its whole server state. "
        "Give the initial.ckpt that was made with the plan. To start from trained weights, load "
        "them in the function that builds your model, and compile again."
    )
