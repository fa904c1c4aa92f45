"""A run's history as one web page that needs nothing else."""

import contextlib
import dataclasses
import importlib.resources
from collections.abc import Iterator
from typing import Any

import jinja2

from fedbeam.errors import FedbeamError, RunError, UsageError
from fedbeam.reporting import charts
from fedbeam.reporting.display import by_interest, curves, main_metrics, tells_quality
from fedbeam.reporting.status import RejectionTally, find_concerns, read_evaluations, read_results
from fedbeam.runs.expiry import Expiry
from fedbeam.runs.history import RoundResult, committed_rounds
from fedbeam.runs.lineage import ancestors, run_name
from fedbeam.runs.records import RunInfo
from fedbeam.runs.run import Run
from fedbeam.storage import Location, StorageOptions
from fedbeam.text import printable

_CONCERNS_SHOWN, _REASONS_SHOWN, _HEADLINE_METRICS = 8, 20, 2


_SECTIONS = _QUALITY, _ROUNDS, _OTHER = "Model quality", "Rounds", "Other metrics"


@dataclasses.dataclass(frozen=True)
class Topic:
    """What one chart is about."""

    section: str
    title: str
    detail: str


_MOVED = Topic(_ROUNDS, "How far the model moved", "L2 distance from the round before")
_PARTICIPATION = Topic(_ROUNDS, "Participation", "accepted uploads")
_REJECTIONS = Topic(_ROUNDS, "Rejections", "uploads that were not counted")
_LEFT_OUT = Topic(_ROUNDS, "Left out by Krum", "accepted uploads that were far from the others")
_THROUGHPUT = Topic(_ROUNDS, "Throughput", "uploads a second")
_TIME = Topic(_ROUNDS, "Time", "seconds from listing to commit")


class History:
    """A run's rounds and evaluations. It keeps no client's name but the few in `rejections`."""

    def __init__(self, run: Run) -> None:
        self.expired_through = Expiry.read(run).uploads
        self.rejections = RejectionTally()
        self.rounds: list[RoundResult] = []
        for result in read_results(run, committed_rounds(run)):
            self.rejections.add(result)
            self.rounds.append(dataclasses.replace(result, rejected=None))
        self.evaluations = read_evaluations(run)

    def curves(self) -> dict[Topic, dict[str, charts.Curve]]:
        """Returns each topic's curves, by label."""
        found: dict[Topic, dict[str, charts.Curve]] = {}
        for round, topic, label, value in self._values():
            for suffix, number in ({} if value is None else curves(value)).items():
                found.setdefault(topic, {}).setdefault(label + suffix, {})[round] = number
        return found

    def _values(self) -> Iterator[tuple[int, Topic, str, Any]]:
        evaluated = [(each.round, each.name, each.metrics) for each in self.evaluations]
        trained = [(result.round, "", result.metrics) for result in self.rounds]
        for prefix, entries in (("Evaluated ", evaluated), ("", trained)):
            for name in by_interest(name for *_, metrics in entries for name in metrics):
                section = _QUALITY if tells_quality(name) else _OTHER
                topic = Topic(section, prefix + name.rpartition("/")[2], name)
                for round, label, metrics in entries:
                    yield round, topic, label, metrics.get(name)
        for result in self.rounds:
            yield from ((result.round, *value) for value in _round_values(result))


@dataclasses.dataclass(frozen=True)
class Link:
    """The run, or one of its ancestors."""

    name: str
    id: str
    info: RunInfo | None
    """`None` if the run cannot be read."""


def report(
    run: Location,
    out: Location,
    *,
    parent: bool | None = None,
    client_names: bool = False,
    storage_options: StorageOptions = None,
) -> str:
    """Writes a run's history as a web page, and returns the page's path or URL.

    Args:
        run: The run's folder, as a path or URL.
        out: The .html file to write.
        parent: Whether to draw a fork over its parent. By default it is, if that can be read.
        client_names: Whether to name a few clients for each reason for rejection.
        storage_options: Arguments for the run's fsspec file system.

    Raises:
        UsageError: `out` is not named as a web page.
        RunError: The run cannot be read, or the parent that was asked for cannot.
    """
    if not str(out).lower().endswith((".html", ".htm")):
        raise UsageError(f"The report is a web page, and {out} is not named as one. Add .html.")
    opened = Run.open(run, storage_options)
    target = opened.open_beside(out)
    line = [opened]
    with contextlib.suppress(FedbeamError):  # An ancestor that cannot be read ends the line.
        line.extend(ancestors(opened))
    history = History(opened)
    concerns = list(find_concerns(history.rounds))
    rejections = history.rejections.commonest_first()
    shown = rejections[:_REASONS_SHOWN]
    page = _template().render(
        info=opened.info,
        config=opened.config(),
        lineage=_lineage(line),
        history=history,
        totals={
            count: sum(getattr(result.commit.counts, count) for result in history.rounds)
            for count in ("accepted", "rejected")
        },
        **_last_metrics(history),
        concerns=concerns[-_CONCERNS_SHOWN:],
        earlier_concerns=len(concerns[:-_CONCERNS_SHOWN]),
        sections=_SECTIONS,
        charts=_charts(
            history,
            _parent_history(line, parent),
            [concern.round for concern in concerns[-_CONCERNS_SHOWN:]],
        ),
        rejections=shown if client_names else [dataclasses.replace(g, clients=[]) for g in shown],
        other_rejections=sum(group.count for group in rejections[_REASONS_SHOWN:]),
    )
    target.write("", page.encode(errors="backslashreplace"))
    return str(target)


def _parent_history(line: list[Run], wanted: bool | None) -> History | None:
    run, *found = line
    if not wanted:
        with contextlib.suppress(FedbeamError):
            return History(found[0]) if found and wanted is None else None
        return None
    if run.info.parent is None:
        raise RunError(f"{run} is no fork, so it has no parent to draw. Leave out --parent.")
    if not found:
        raise RunError(
            f"The parent of {run} cannot be read at {run.info.parent.url}. "
            "Put it there or beside the fork, or leave out --parent."
        )
    return History(found[0])


def _charts(
    history: History, parent: History | None, marked_rounds: list[int]
) -> list[tuple[Topic, charts.Chart]]:
    own, inherited = history.curves(), parent.curves() if parent else {}
    return [
        (topic, charts.draw(own.get(topic, {}), inherited.get(topic, {}), marked_rounds))
        for topic in own | inherited
    ]


def _last_metrics(history: History) -> dict[str, Any]:
    metrics = history.rounds[-1].metrics if history.rounds else {}
    drawn = {name: curves(value) for name, value in metrics.items()}
    numbers = {name: found[""] for name, found in drawn.items() if "" in found}
    short_names = main_metrics([numbers], _HEADLINE_METRICS)
    return {
        "headline": {short: numbers[name] for name, short in short_names.items()},
        "texts": {n: str(metrics[n]) for n in by_interest(metrics) if not drawn[n]},
    }


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(count="{:,}".format, printable=printable)
    page = importlib.resources.files("fedbeam.reporting") / "report.html"
    return environment.from_string(page.read_text("utf-8"))


def _round_values(result: RoundResult) -> Iterator[tuple[Topic, str, float | None]]:
    counts, seconds = result.commit.counts, result.commit.seconds
    yield _MOVED, "", result.commit.moved
    yield _PARTICIPATION, "", counts.accepted
    yield _REJECTIONS, "rejected", counts.rejected
    yield _REJECTIONS, "excluded", counts.excluded
    if (own := result.commit.config.settings.model) and own.aggregate == "krum":
        yield _LEFT_OUT, "", counts.left_out
    yield _THROUGHPUT, "", (counts.accepted + counts.rejected) / seconds if seconds else None
    yield _TIME, "", seconds


def _lineage(runs: list[Run]) -> list[Link]:
    """Returns a link for each run of a line, and one for a parent that cannot be read."""
    links = [Link(run_name(str(run)), run.info.id, run.info) for run in runs]
    if parent := runs[-1].info.parent:
        links.append(Link(run_name(parent.url), parent.id, None))
    return links
