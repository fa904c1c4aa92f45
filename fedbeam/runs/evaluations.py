"""Stores and reads the evaluations of past rounds' models. They never expire."""

import dataclasses
import re
from typing import Any

from fedbeam.runs import paths, records
from fedbeam.runs.run import Run

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}")

_FOLDER = f"{paths.PRIVATE}/evaluations"
_FILE = re.compile(rf"([0-9]+)-({NAME.pattern})\.json")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """One evaluation of one round's model, as it is stored. It never holds a client's name."""

    round: int
    name: str
    """Evaluations of one name make one curve."""
    accepted: int
    """How many clients it covers; 0 for an evaluation by a function."""
    failed: int
    """How many clients failed, or had their update rejected."""
    metrics: dict[str, Any]
    plan_sha256: str
    evaluated_at: str


def write_evaluation(run: Run, evaluation: Evaluation) -> None:
    run.folder.write(_path(evaluation.round, evaluation.name), records.dump(evaluation))


def list_evaluations(run: Run) -> list[tuple[int, str]]:
    """Returns the round and name of each evaluation, in order."""
    matches = map(_FILE.fullmatch, run.folder.list(_FOLDER))
    return sorted((int(match[1]), match[2]) for match in matches if match)


def read_evaluation(run: Run, round: int, name: str) -> Evaluation:
    path = _path(round, name)
    return records.load(run.folder.read(path), Evaluation, run.folder.locate(path))


def _path(round: int, name: str) -> str:
    return f"{paths.numbered(_FOLDER, round)}-{name}.json"
