"""A round, its uploads, its outliers and a run's status, as text, JSON and CSV."""

import dataclasses
import os
import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fedbeam.cli.printing import byte_size, metric_value, say, table
from fedbeam.reporting.display import by_interest, describe_total, main_metrics
from fedbeam.text import counted, shortened

if TYPE_CHECKING:
    from fedbeam.privacy.accounting import Total
    from fedbeam.reporting.outliers import Outliers
    from fedbeam.reporting.results import LargestGroups
    from fedbeam.reporting.status import Rejections, RoundUploads, Status
    from fedbeam.runs.changes import PastChange
    from fedbeam.runs.evaluations import Evaluation
    from fedbeam.runs.history import RoundResult

_UPLOAD_COLUMNS = ("client", "verdict", "bytes", "reason")
_METRICS_SHOWN, _REJECTIONS_SHOWN, _REASONS_SHOWN = 4, 5, 10
_CONCERNS_SHOWN, _CHANGES_SHOWN = 5, 10
_WIDEST_CELL, _WIDEST_LINE, _WIDEST_BAR = 32, 300, 30


def say_round(result: "RoundResult") -> None:
    """Prints a round's result."""
    say(*round_lines(result))


def round_lines(result: "RoundResult") -> list[str]:
    rejected = list((result.rejected or {}).items())
    rows = [(f"rejected {client}", reason) for client, reason in rejected[:_REJECTIONS_SHOWN]]
    if more := len(rejected[_REJECTIONS_SHOWN:]):
        rows.append((f"and {more:,} more", f"see `fedbeam status RUN --round {result.round}`"))
    rows += [(name, metric_value(value)) for name, value in result.metrics.items()]
    if result.commit.spent:
        rows.append(("privacy", describe_total(result.commit.spent.total)))
    return [_round_heading(result), *table([*rows, *file_rows(result)], indent="  ")]


def _round_heading(result: "RoundResult") -> str:
    counts = result.commit.counts
    state = "was already committed" if result.already_done else "committed"
    excluded = f", {counts.excluded:,} excluded" if counts.excluded else ""
    left_out = f" ({counts.left_out:,} left out)" if counts.left_out else ""
    return (
        f"Round {result.round} {state}: {counts.accepted:,} accepted{left_out}, "
        f"{counts.rejected:,} rejected{excluded}, in {result.commit.seconds or 0:.2f} s"
    )


def file_rows(result: "RoundResult") -> list[tuple[str, str]]:
    files = {"savepoint": result.savepoint, "client init": result.client_init}
    return [(label, url) for label, url in files.items() if url]


def round_json(result: "RoundResult") -> dict[str, Any]:
    return {
        "round": result.round,
        "accepted": result.accepted,
        "left_out": result.commit.counts.left_out,
        "rejected": result.rejected,
        "metrics": result.metrics,
        "seconds": result.commit.seconds,
        "committed_at": result.commit.committed_at,
        "replayable": result.commit.replayable,
        "epsilon": result.commit.spent.total.epsilon if result.commit.spent else None,
    }


def upload_lines(found: "RoundUploads") -> Iterator[str]:
    if found.result is None:
        yield f"Round {found.round} is open, with {counted(len(found.uploads or ()), 'upload')}."
    else:
        yield _round_heading(found.result)
        metrics = found.result.metrics
        yield from table(((name, metric_value(metrics[name])) for name in metrics), indent="  ")
    if found.uploads is None:
        yield "Its uploads have expired, and their names with them."
    elif found.uploads:
        rows = (
            (u.client, u.verdict, "-" if u.bytes is None else byte_size(u.bytes), u.reason or "")
            for u in found.uploads
        )
        yield from ("", *table([("client", "verdict", "size", "reason"), *rows]))


def upload_rows(found: "RoundUploads") -> Iterator[Sequence[object]]:
    yield _UPLOAD_COLUMNS
    yield from ([getattr(u, column) for column in _UPLOAD_COLUMNS] for u in found.uploads or ())


def uploads_json(found: "RoundUploads") -> dict[str, Any]:
    facts = round_json(found.result) if found.result else {"round": found.round}
    return facts | {"uploads": found.uploads}


def outlier_lines(found: "Outliers", run: str) -> Iterator[str]:
    count = len(found.outliers)
    divided = f", each divided by its weight {found.weight}" if found.weight else ""
    yield f"Round {found.round}: compared {counted(found.compared, 'upload')}{divided}."
    if count:
        rows = [
            (
                each.client,
                " and ".join(each.stands_out),
                f"{each.size:.3g} x usual",
                "-" if each.cosine is None else f"{each.cosine:+.2f}",
                "-" if each.examples is None else f"{each.examples:g}",
            )
            for each in found.outliers
        ]
        yield from ("", *table([("client", "stands out in", "size", "cosine", "examples"), *rows]))
        fork = ["fedbeam", "fork", run, "NEW", "--round", str(found.round)]
        first = found.outliers[0].client
        exclude = [f"--exclude={first}"] if first.startswith("-") else ["--exclude", first]
        advice = f"To redo the round without {'it' if count == 1 else 'the first'}:"
        if found.noise:
            advice = "With noise no upload may count twice. To roll back and collect new ones:"
            exclude = []
        yield from ("", advice, f"  {' '.join(map(_shell_word, fork + exclude))}")
    else:
        yield "None stands out in size or direction."
    if found.dominant:
        share = f"{found.dominant.share:.0%}"
        yield from ("", f"One client claims {share} of the round's examples. --json names it.")
    if found.changed:
        yield from ("", "These uploads are gone, or changed after the round counted them:")
        yield from (f"  {client}" for client in found.changed)


def outlier_rows(found: "Outliers") -> Iterator[Sequence[object]]:
    yield ("client", "stands_out", "size", "cosine", "examples", "score")
    for each in found.outliers:
        client, kinds, *numbers = dataclasses.astuple(each)
        yield (client, " and ".join(kinds), *numbers)
    yield from ((client, "changed", None, None, None, None) for client in found.changed)


def _shell_word(text: str) -> str:
    """Returns the text quoted for a shell. Unprintable text needs the form $'...'."""
    if text.isprintable():
        return shlex.quote(text)
    spelt = os.fsencode(text).decode("latin-1").encode("unicode_escape").decode()
    return "$'" + spelt.replace("'", r"\'") + "'"


def status_lines(status: "Status") -> Iterator[str]:
    task, settings = status.config.task, status.config.settings
    sent = f"updates of {counted(task.update_tensors, 'tensor')} ({byte_size(task.update_bytes)})"
    if task.analytics:
        sent = f"reports of {counted(task.update_tensors, 'column')}"
    yield f"{status.config.describe()}, {sent}, {'with' if task.noise else 'no'} noise"
    if parent := status.info.parent:
        yield f"Forked from {parent.url} after round {status.info.first_round}"
    sections = [
        _history_lines(status) if status.rounds else ["No round is committed yet."],
        change_lines(status.changes[-_CHANGES_SHOWN:]),
        privacy_lines(status.privacy),
        [f"Round {each.round}: {each.text}" for each in status.concerns[-_CONCERNS_SHOWN:]],
        *map(_group_lines, status.results),
        _rejection_lines(status.rejections),
        evaluation_lines(status.evaluations),
        [
            f"Round {status.round + 1} is open, with {counted(status.waiting, 'upload')}; "
            f"it needs at least {settings.min_clients:,}."
        ],
    ]
    for lines in filter(None, sections):
        yield from ("", *lines)


def privacy_lines(total: "Total | None") -> list[str]:
    if total is None:
        return []
    lines = [f"Privacy: {describe_total(total)}."]
    if total.not_covered and total.epsilon is not None:
        lines += ["These have no noise, and the guarantee does not cover them:"]
        lines += [f"  {name}" for name in total.not_covered]
    return lines


def change_lines(changes: Sequence["PastChange"]) -> list[str]:
    rows = [(f"{each.round}*", each.made_at[:16], "; ".join(each.notes)) for each in changes]
    return table([("from round", "changed at (UTC)", "change"), *rows]) if rows else []


def evaluation_lines(evaluations: Sequence["Evaluation"]) -> list[str]:
    names = main_metrics((each.metrics for each in evaluations), _METRICS_SHOWN)
    rows = [
        (each.name, each.round, each.accepted or "-", each.failed, *_cells(each.metrics, names))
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
        "privacy": status.privacy,
        "changes": status.changes,
        "opened_at": status.opened_at,
        "concerns": status.concerns,
        "evaluations": status.evaluations,
        "results": status.results,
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
    counts = ["accepted", "rejected", "excluded"]
    if any(each.commit.counts.left_out for each in status.rounds):
        counts.append("left_out")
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


def _history_lines(status: "Status") -> list[str]:
    commits = [each.commit for each in status.rounds]
    changed = {each.round for each in status.changes}
    columns: dict[str, list[object]] = {
        "round": [f"{c.round}*" if c.round in changed else c.round for c in commits],
        "accepted": [c.counts.accepted for c in commits],
        "left out": [c.counts.left_out for c in commits],
        "rejected": [c.counts.rejected for c in commits],
        "late": ["-" if status.late[c.round] is None else status.late[c.round] for c in commits],
        "time": [f"{c.seconds or 0:.2f} s" for c in commits],
        "moved": ["-" if c.moved is None else f"{c.moved:.3g}" for c in commits],
    }
    if not any(columns["left out"]):  # Only Krum leaves uploads out.
        del columns["left out"]
    if set(columns["moved"]) == {"-"}:  # There is no model, as in analytics.
        del columns["moved"]
    names = main_metrics((each.metrics for each in status.rounds), _METRICS_SHOWN)
    rows = [
        (*facts, *_cells(each.metrics, names))
        for each, *facts in zip(status.rounds, *columns.values(), strict=True)
    ]
    lines = table([(*columns, *names.values()), *rows])
    if any(r.rejected is not None and status.late[r.round] is None for r in status.rounds):
        lines.append("Not every round was searched for late uploads. For one, add --round N.")
    if expired := [each.round for each in status.rounds if each.rejected is None]:
        lines.append(f"Uploads and their reasons have expired up to round {expired[-1]}.")
    return lines


def _group_lines(groups: "LargestGroups") -> list[str]:
    rows = [
        (*(shortened(cell, _WIDEST_CELL) for cell in cells), "#" * round(_WIDEST_BAR * share))
        for cells, (share, _) in zip(groups.cells(), groups.bars(), strict=True)
    ]
    lines = table([(*groups.keys, *groups.sums, ""), *rows], indent="  ") if rows else []
    return [groups.title, *lines, *groups.notes()]


def _rejection_lines(groups: Sequence["Rejections"]) -> list[str]:
    rows = [
        (each.count, each.last_round, shortened(each.clients[-1], _WIDEST_CELL), each.reason)
        for each in groups[:_REASONS_SHOWN]
    ]
    lines = table([("rejected", "last in round", "such as", "reason"), *rows]) if rows else []
    if others := groups[_REASONS_SHOWN:]:
        count = sum(each.count for each in others)
        lines.append(f"and {count:,} more, for {counted(len(others), 'other reason')}")
    return [shortened(line, _WIDEST_LINE) for line in lines]


def _cells(metrics: dict[str, Any], names: dict[str, str]) -> list[str]:
    return [shortened(metric_value(metrics.get(name, "-")), _WIDEST_CELL) for name in names]
