"""Says whether a plan can run."""

from typing import TYPE_CHECKING, TypeAlias

from google.protobuf.message import Message

from fedbeam.engine.plans import Plan, open_plan
from fedbeam.errors import MissingFileError
from fedbeam.storage import Location, StorageOptions, read_file

if TYPE_CHECKING:
    from fedbeam.engine.plans.check import PlanReport

Source: TypeAlias = Location | bytes | Message
"""A file's path or URL, or its content."""


def check(
    plan: Source, *, phase: str | None = None, storage_options: StorageOptions = None
) -> "PlanReport":
    """Returns a description of a plan, with the fields of `fedbeam check --json`.

    Args:
        plan: A path, a URL, or the plan itself as bytes or a message.
        phase: The server phase, "v1" or "v2"; by default the latest that the plan has.
        storage_options: Arguments for the fsspec file system.

    Raises:
        PlanError: The plan cannot run. The message says why.
    """
    from fedbeam.engine.plans.check import check_plan  # It imports TensorFlow.

    return check_plan(read_plan(plan, phase, storage_options))


def read_plan(source: Source, phase: str | None, storage_options: StorageOptions) -> Plan:
    data, name = read_source(source, "plan", storage_options)
    return open_plan(data, phase, name)


def read_source(source: Source, kind: str, storage_options: StorageOptions) -> tuple[bytes, str]:
    """Returns the content, and a name for it to start a message with."""
    if isinstance(source, Message):
        source = source.SerializeToString()
    if isinstance(source, bytes):
        return source, f"The {kind}"
    try:
        return read_file(source, storage_options), f"The {kind} {source}"
    except MissingFileError:
        raise MissingFileError(f"The {kind} {source} does not exist. Check the path.") from None
