"""A run's history as one web page that needs nothing else."""

import dataclasses
import importlib.resources
from typing import Any

import jinja2

from fedbeam.errors import FedbeamError, UsageError
from fedbeam.reporting import charts
from fedbeam.reporting.health import find_concerns
from fedbeam.reporting.lineage import lineage, open_parent
from fedbeam.reporting.metrics import by_interest, curves, main_metrics
from fedbeam.reporting.series import SECTIONS, History, Topic
from fedbeam.reporting.text import printable
from fedbeam.runs.run import Run
from fedbeam.storage import Location, StorageOptions

_CONCERNS_SHOWN, _REASONS_SHOWN, _HEADLINE_METRICS = 8, 20, 2


def report(
    run: Location,
    out: Location,
    *,
    parent: bool | None = None,
    client_names: bool = False,
    storage_options: StorageOptions = None,
) -> str:
    """Writes the page, and returns where. By default a fork's parent is drawn if it can be read."""
    if not str(out).lower().endswith((".html", ".htm")):
        raise UsageError(f"The report is a web page, and {out} is not named as one. Add .html.")
    opened = Run.open(run, storage_options)
    target = opened.open_beside(out)
    history = History(opened)
    concerns = list(find_concerns(history.rounds))
    rejections = history.rejections.commonest_first()
    shown = rejections[:_REASONS_SHOWN]
    page = _template().render(
        info=opened.info,
        lineage=lineage(opened),
        history=history,
        totals={
            count: sum(getattr(result.commit.counts, count) for result in history.rounds)
            for count in ("accepted", "rejected")
        },
        **_last_metrics(history),
        concerns=concerns[-_CONCERNS_SHOWN:],
        earlier_concerns=len(concerns[:-_CONCERNS_SHOWN]),
        sections=SECTIONS,
        charts=_charts(
            history,
            _parent_history(opened, parent),
            [concern.round for concern in concerns[-_CONCERNS_SHOWN:]],
        ),
        rejections=shown if client_names else [dataclasses.replace(g, clients=[]) for g in shown],
        other_rejections=sum(group.count for group in rejections[_REASONS_SHOWN:]),
    )
    target.write("", page.encode(errors="backslashreplace"))
    return str(target)


def _parent_history(run: Run, wanted: bool | None) -> History | None:
    try:
        return None if wanted is False else History(open_parent(run))
    except FedbeamError:
        if wanted:
            raise
        return None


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
    numbers = {name: found[""] for name in metrics if "" in (found := curves(metrics[name]))}
    short_names = main_metrics([numbers], _HEADLINE_METRICS)
    return {
        "headline": {short: numbers[name] for name, short in short_names.items()},
        "texts": {n: str(metrics[n]) for n in by_interest(metrics) if not curves(metrics[n])},
    }


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(count="{:,}".format, printable=printable)
    page = importlib.resources.files("fedbeam.reporting") / "report.html"
    return environment.from_string(page.read_text("utf-8"))
