"""The runs that a fork descends from."""

import contextlib
import dataclasses
import re

from fedbeam.errors import FedbeamError, RunError
from fedbeam.runs.run import Run


@dataclasses.dataclass(frozen=True)
class Link:
    name: str
    id: str
    created_at: str | None = None
    """`None` if the run cannot be read."""
    forked_after: int | None = None


def run_name(url: str) -> str:
    """The last part alone: the rest of a URL may tell of a machine, or hold a signature."""
    return re.split("[/@]", url.partition("?")[0].rstrip("/"))[-1]


def open_parent(run: Run) -> Run:
    if (parent := run.info.parent) is None:
        raise RunError(f"{run} is no fork, so it has no parent to draw. Leave out --parent.")
    # Runs that were moved together still lie side by side.
    beside = f"{run.folder.url.rpartition('/')[0]}/{run_name(parent.url)}"
    for url in (beside, parent.url):
        with contextlib.suppress(FedbeamError):
            if (found := Run.open(run.open_beside(url))).info.id == parent.id:
                return found
    raise RunError(
        f"The parent of {run} cannot be read at {parent.url}. "
        "Put it there or beside the fork, or leave out --parent."
    )


def lineage(run: Run) -> list[Link]:
    """The run, then its ancestors as far as they are known."""
    info = run.info
    forked_after = info.first_round if info.parent else None
    link = Link(run_name(str(run)), info.id, info.created_at, forked_after)
    if info.parent is None:
        return [link]
    try:
        return [link, *lineage(open_parent(run))]
    except RunError:
        return [link, Link(run_name(info.parent.url), info.parent.id)]
