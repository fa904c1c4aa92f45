"""A run's history as one self-contained web page."""

import contextlib
import dataclasses
import importlib.resources
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jinja2

from fedbeam.errors import FedbeamError, RunError, UsageError
from fedbeam.reporting import charts
from fedbeam.reporting.concerns import latest_by_name, list_concerns
from fedbeam.reporting.display import (
    by_interest,
    curves,
    describe_total,
    main_metrics,
    spell_epsilon,
    tells_quality,
)
from fedbeam.reporting.status import (
    RejectionTally,
    read_evaluations,
    read_largest_groups,
    read_results,
)
from fedbeam.runs.changes import list_changes
from fedbeam.runs.expiry import Expiry
from fedbeam.runs.history import RoundResult, committed_rounds
from fedbeam.runs.lineage import ancestors, run_name
from fedbeam.runs.records import RunInfo
from fedbeam.runs.run import Run
from fedbeam.steps.spending import read_total
from fedbeam.storage import Location, StorageOptions
from fedbeam.text import printable

_GROUPS_SHOWN = 25
_CONCERNS_SHOWN, _REASONS_SHOWN, _HEADLINE_METRICS = 8, 20, 2
# A chart takes 50 ms, and a row of a table next to nothing.
_METRICS_DRAWN, _METRICS_LISTED = 24, 1000
_WORD_BREAK = re.compile(r"(?<=[/_.:-])|(?<=[a-z])(?=[A-Z])")

_EVALUATED = "Evaluated "
_SECTIONS = _QUALITY, _ROUNDS, _OTHER = "Model quality", "Rounds", "Other metrics"


@dataclasses.dataclass(frozen=True)
class Topic:
    """What one chart is about."""

    section: str
    title: str
    detail: str
    prefix: str = ""
    """The start of the title, for a metric of an evaluation."""


_MOVED = Topic(_ROUNDS, "How far the model moved", "L2 distance from the round before")
_PARTICIPATION = Topic(_ROUNDS, "Participation", "accepted uploads")
_REJECTIONS = Topic(_ROUNDS, "Rejections", "uploads that were not counted")
_LEFT_OUT = Topic(_ROUNDS, "Left out by Krum", "accepted uploads that were far from the others")
_EPSILON = Topic(_ROUNDS, "Privacy spent", "epsilon so far")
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
        self._entries = {
            _EVALUATED: [(each.round, each.name, each.metrics) for each in self.evaluations],
            "": [(result.round, "", result.metrics) for result in self.rounds],
        }

    def latest(self) -> dict[Topic, tuple[int, Any]]:
        """Returns each metric's last round and value, the most important metric first."""
        found = {}
        for prefix, entries in self._entries.items():
            last = {
                name: (n, value) for n, _, metrics in entries for name, value in metrics.items()
            }
            for name in by_interest(last):
                section = _QUALITY if tells_quality(name) else _OTHER
                found[Topic(section, prefix + name.rpartition("/")[2], name, prefix)] = last[name]
        return found

    def curves(self, metrics: Iterable[Topic]) -> dict[Topic, dict[str, charts.Curve]]:
        """Returns the curves of these metrics and of the rounds themselves, by label."""
        found: dict[Topic, dict[str, charts.Curve]] = {}
        for round, topic, label, value in self._values(metrics):
            for suffix, number in ({} if value is None else curves(value)).items():
                found.setdefault(topic, {}).setdefault(label + suffix, {})[round] = number
        return found

    def _values(self, topics: Iterable[Topic]) -> Iterator[tuple[int, Topic, str, Any]]:
        for topic in topics:
            for round, label, metrics in self._entries[topic.prefix]:
                yield round, topic, label, metrics.get(topic.detail)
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
    family = [opened]
    with contextlib.suppress(FedbeamError):  # Stops at an ancestor that cannot be read.
        family.extend(ancestors(opened))
    history = History(opened)
    concerns = list_concerns(opened, history.rounds, history.evaluations)
    rejections = history.rejections.commonest_first()
    shown = rejections[:_REASONS_SHOWN]
    parent_history = _parent_history(family, parent)
    drawn, listed = _choose_metrics(history, parent_history)
    changes = list_changes(opened)
    page = _template().render(
        privacy=read_total(opened),
        changes=changes,
        info=opened.info,
        config=opened.config(),
        lineage=_lineage(family),
        history=history,
        totals={
            count: sum(getattr(result.commit.counts, count) for result in history.rounds)
            for count in ("accepted", "rejected")
        },
        headline=list(_headline(history)),
        listed=listed[:_METRICS_LISTED],
        unlisted=len(listed[_METRICS_LISTED:]),
        concerns=concerns[-_CONCERNS_SHOWN:],
        earlier_concerns=len(concerns[:-_CONCERNS_SHOWN]),
        results=read_largest_groups(opened, history.rounds, _GROUPS_SHOWN),
        sections=_SECTIONS,
        charts=_charts(
            history,
            parent_history,
            drawn,
            [concern.round for concern in concerns[-_CONCERNS_SHOWN:]],
            [change.round for change in changes],
        ),
        rejections=shown if client_names else [dataclasses.replace(g, clients=[]) for g in shown],
        other_rejections=sum(group.count for group in rejections[_REASONS_SHOWN:]),
    )
    target.write("", page.encode(errors="backslashreplace"))
    return str(target)


def _parent_history(family: list[Run], wanted: bool | None) -> History | None:
    run, *found = family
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


def _choose_metrics(
    history: History, parent: History | None
) -> tuple[list[Topic], list[tuple[Topic, int, str]]]:
    """Returns the metrics to draw, and for each of the others its last round and value."""
    own = history.latest()
    latest = own | {
        t: last for t, last in (parent.latest() if parent else {}).items() if t not in own
    }
    kinds: dict[tuple[str, str], list[Topic]] = {}
    for topic in (topic for topic in latest if curves(latest[topic][1])):
        kinds.setdefault((topic.section, topic.prefix), []).append(topic)
    # Each kind takes its turn, so that an accuracy for each class does not crowd out the loss.
    turns = {topic: turn for kind in kinds.values() for turn, topic in enumerate(kind)}
    drawn = set(sorted(turns, key=turns.__getitem__)[:_METRICS_DRAWN])
    listed = [
        (topic, round, f"{value:.6g}" if isinstance(value, float) else str(value))
        for topic, (round, value) in own.items()
        if topic not in drawn
    ]
    return [topic for topic in latest if topic in drawn], listed


def _charts(
    history: History,
    parent: History | None,
    metrics: list[Topic],
    marked_rounds: list[int],
    changed: list[int],
) -> list[tuple[Topic, charts.Chart]]:
    own, inherited = history.curves(metrics), parent.curves(metrics) if parent else {}
    return [
        (topic, charts.draw(own.get(topic, {}), inherited.get(topic, {}), marked_rounds, changed))
        for topic in own | inherited
    ]


def _headline(history: History) -> Iterator[tuple[str, float, str]]:
    """Yields the label, value and source of the main metrics: the evaluated ones lead."""
    sources = [
        ("evaluated", each.metrics, f"{each.name}, round {each.round}")
        for each in latest_by_name(history.evaluations)[:1]
    ]
    sources += [("", last.metrics, "as clients report it") for last in history.rounds[-1:]]
    for kind, metrics, source in sources:
        drawn = {name: curves(value) for name, value in metrics.items()}
        numbers = {name: found[""] for name, found in drawn.items() if "" in found}
        for name, short in main_metrics([numbers], _HEADLINE_METRICS).items():
            label = kind or ("training" if history.evaluations and "train" not in short else "")
            yield f"{label} {short}".strip(), numbers[name], source


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(count="{:,}".format, printable=printable, words=_WORD_BREAK.split)
    environment.filters.update(total=describe_total, epsilon=spell_epsilon)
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
    yield _EPSILON, "", result.commit.spent.total.epsilon if result.commit.spent else None
    yield _THROUGHPUT, "", (counts.accepted + counts.rejected) / seconds if seconds else None
    yield _TIME, "", seconds


def _lineage(runs: list[Run]) -> list[Link]:
    """Returns a link for a run and each ancestor, and one for a parent that cannot be read."""
    links = [Link(run_name(str(run)), run.info.id, run.info) for run in runs]
    if parent := runs[-1].info.parent:
        links.append(Link(run_name(parent.url), parent.id, None))
    return links
