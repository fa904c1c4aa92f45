"""Reads the plans, checkpoints and other files that a user names, and explains a wrong one."""

import contextlib
import os
import re
from typing import TypeAlias

from google.protobuf.message import Message

from fedbeam.checkpoints.table import is_checkpoint
from fedbeam.engine.plans import Plan, open_plan
from fedbeam.errors import CheckpointError, MissingFileError, StorageError
from fedbeam.storage import Folder, Location, StorageOptions, open_folder

Source: TypeAlias = Location | bytes | Message
"""A file's path or URL, or its content."""

_USUAL_NAMES = {"plan": "plan.pb", "checkpoint": "initial.ckpt"}
_NOT_SAVEPOINTS = {
    r"\.data-[0-9]+-of-[0-9]+\Z": "a part of a TensorFlow bundle",
    r"saved_model\.pb\Z": "the graph of a SavedModel",
    r"\.(h5|hdf5|keras)\Z": "a Keras file",
}


def find_checkpoint(plan: Source, given: Source | None, options: StorageOptions) -> Source | None:
    """Returns the checkpoint that was given, or else the one that `compile` put beside the plan."""
    if given is None and isinstance(plan, str | os.PathLike):
        folder, name = (
            open_folder(os.path.dirname(plan) or ".", options),
            _USUAL_NAMES["checkpoint"],
        )
        return folder / name if folder.exists(name) else None
    return given


def read_plan(source: Source, phase: str | None, options: StorageOptions) -> Plan:
    data, name = read_source(source, "plan", options)
    return open_plan(data, phase, name)


def read_source(source: Source, kind: str, options: StorageOptions) -> tuple[bytes, str]:
    """Returns the content, and a name for messages, such as "The plan a/plan.pb"."""
    if isinstance(source, Message):
        source = source.SerializeToString()
    if isinstance(source, bytes):
        return source, f"The {kind}"
    file, name = open_folder(source, options), f"The {kind} {source}"
    try:
        content = file.read("")
    except StorageError as error:
        if kind == "checkpoint" and (found := _describe_tensorflow_path(file)):
            raise _not_a_savepoint(name, found) from None
        if remedy := _remedy_for_folder(file, _USUAL_NAMES.get(kind)):
            raise MissingFileError(f"{name} is a folder. {remedy}") from None
        if isinstance(error, MissingFileError):
            raise MissingFileError(f"{name} does not exist. Check the path.") from None
        raise
    if kind == "checkpoint" and not is_checkpoint(content):
        for pattern, found in _NOT_SAVEPOINTS.items():
            if re.search(pattern, str(source), re.IGNORECASE):
                raise _not_a_savepoint(name, found)
    return content, name


def _remedy_for_folder(path: Folder, usual_name: str | None) -> str | None:
    """Returns what to give in place of a folder, or `None` if the path is no folder."""
    with contextlib.suppress(StorageError):
        if usual_name and path.exists(usual_name):
            return f"Give the {usual_name} in it."
        if os.path.isdir(path.url) if path.is_local else path.children():
            return f"Give a file, such as {usual_name}." if usual_name else "Give one file."
    return None


def _describe_tensorflow_path(path: Folder) -> str | None:
    """Returns what a path is, if it is a TensorFlow checkpoint of several files."""
    with contextlib.suppress(StorageError):
        if open_folder(f"{path.url}.index", path.options).exists(""):
            return "the prefix of a TensorFlow bundle (.index and .data files)"
        if path.exists("saved_model.pb"):
            return "a SavedModel folder"
        if path.exists("checkpoint"):
            return "a folder of TensorFlow bundles"
    return None


def _not_a_savepoint(name: str, found: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is {found}, but a plan starts from one file that holds its whole server state. "
        "Give the initial.ckpt that was made with the plan. To start from trained weights, load "
        "them in the function that builds your model, and compile again."
    )
