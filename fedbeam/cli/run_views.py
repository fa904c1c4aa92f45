"""A run's status as text, JSON and CSV."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fedbeam.cli.printing import byte_size, counted, metric_value, table
from fedbeam.cli.summaries import round_json
from fedbeam.reporting.display import by_interest, main_metrics

if TYPE_CHECKING:
    from fedbeam.reporting.status import Rejections, Status
    from fedbeam.runs.evaluations import Evaluation

_METRICS_SHOWN, _REASONS_SHOWN, _CONCERNS_SHOWN = 4, 10, 5
_WIDEST_CELL, _WIDEST_LINE = 32, 300


def status_lines(status: "Status") -> Iterator[str]:
    plan, settings = status.config.plan, status.config.settings
    yield (
        f"Plan {plan.sha256[:12]}: {settings.phase}, {plan.path} path, updates of "
        f"{counted(plan.update_tensors, 'tensor')} ({byte_size(plan.update_bytes)}), "
        f"{'with' if plan.noise else 'no'} noise"
    )
    if parent := status.info.parent:
        yield f"Forked from {parent.url} after round {status.info.first_round}"
    sections = [
        _round_lines(status) if status.rounds else ["No round is committed yet."],
        [f"Round {each.round}: {each.text}" for each in status.concerns[-_CONCERNS_SHOWN:]],
        _rejection_lines(status.rejections),
        evaluation_lines(status.evaluations),
        [
            f"Round {status.round + 1} is open, with {counted(status.waiting, 'upload')}; "
            f"it needs at least {settings.min_clients:,}."
        ],
    ]
    for lines in filter(None, sections):
        yield from ("", *lines)


def evaluation_lines(evaluations: Sequence["Evaluation"]) -> list[str]:
    names = main_metrics((each.metrics for each in evaluations), _METRICS_SHOWN)
    rows = [
        (each.name, each.round, each.accepted, each.failed, *_cells(each.metrics, names))
        for each in sorted(evaluations, key=lambda each: (each.name, each.round))
    ]
    heading = ("evaluation", "round", "clients", "failed", *names.values())
    return table([heading, *rows]) if rows else []


def status_json(status: "Status") -> dict[str, Any]:
    rounds = [
        round_json(each) | {"late": status.late[each.round], "moved": each.commit.moved}
        for each in status.rounds
    ]
    return {
        "round": status.round,
        "rounds": rounds,
        "waiting": status.waiting,
        "concerns": list(map(dataclasses.asdict, status.concerns)),
        "evaluations": list(map(dataclasses.asdict, status.evaluations)),
    }


def history_rows(status: "Status") -> Iterator[Sequence[object]]:
    metrics = {each.round: dict(each.metrics) for each in status.rounds}
    names = by_interest(name for each in status.rounds for name in each.metrics)
    evaluated: set[str] = set()
    for each in status.evaluations:
        named = {f"{each.name}:{name}": value for name, value in each.metrics.items()}
        metrics.setdefault(each.round, {}).update(named)
        evaluated.update(named)
    names += by_interest(evaluated)
    counts = ("accepted", "rejected", "excluded")
    facts = ("seconds", "moved", "committed_at")
    columns = (*counts, "late", *facts)
    yield ("round", *columns, *names)
    # The model that a run starts from can be evaluated, though no round of the run made it.
    if (first := status.info.first_round) in metrics:
        yield (first, *(None for _ in columns), *map(metrics[first].get, names))
    for result in status.rounds:
        yield (
            result.round,
            *(getattr(result.commit.counts, count) for count in counts),
            status.late[result.round],
            *(getattr(result.commit, fact) for fact in facts),
            *map(metrics[result.round].get, names),
        )


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _round_lines(status: "Status") -> list[str]:
    names = main_metrics((each.metrics for each in status.rounds), _METRICS_SHOWN)
    rows = [
        (
            each.round,
            each.accepted,
            each.commit.counts.rejected,
            "-" if status.late[each.round] is None else status.late[each.round],
            f"{each.commit.seconds or 0:.2f} s",
            "-" if each.commit.moved is None else f"{each.commit.moved:.3g}",
            *_cells(each.metrics, names),
        )
        for each in status.rounds
    ]
    heading = ("round", "accepted", "rejected", "late", "time", "moved", *names.values())
    lines = table([heading, *rows])
    if any(r.rejected is not None and status.late[r.round] is None for r in status.rounds):
        lines.append("Not every round was searched for late uploads. For one, add --round N.")
    if expired := [each.round for each in status.rounds if each.rejected is None]:
        lines.append(f"Uploads and their reasons have expired up to round {expired[-1]}.")
    return lines


def _rejection_lines(groups: Sequence["Rejections"]) -> list[str]:
    rows = [
        (each.count, each.last_round, _shortened(each.clients[-1], _WIDEST_CELL), each.reason)
        for each in groups[:_REASONS_SHOWN]
    ]
    lines = table([("rejected", "last in round", "such as", "reason"), *rows]) if rows else []
    if others := groups[_REASONS_SHOWN:]:
        count = sum(each.count for each in others)
        lines.append(f"and {count:,} more, for {counted(len(others), 'other reason')}")
    return [_shortened(line, _WIDEST_LINE) for line in lines]


def _cells(metrics: dict[str, Any], names: dict[str, str]) -> list[str]:
    return [_shortened(metric_value(metrics.get(name, "-")), _WIDEST_CELL) for name in names]
