"""How a round is reported, by every command that runs one."""

from typing import TYPE_CHECKING, Any

from fedbeam.cli.printing import metric_value, say, table

if TYPE_CHECKING:
    from fedbeam.runs.history import RoundResult

_REJECTIONS_SHOWN = 5


def say_round(result: "RoundResult") -> None:
    rejected = list((result.rejected or {}).items())
    rows = [(f"rejected {client}", reason) for client, reason in rejected[:_REJECTIONS_SHOWN]]
    if more := len(rejected[_REJECTIONS_SHOWN:]):
        rows.append((f"and {more:,} more", f"see `fedbeam status RUN --round {result.round}`"))
    rows += [(name, metric_value(value)) for name, value in result.metrics.items()]
    say(round_line(result), *table([*rows, *file_rows(result)], indent="  "))


def round_line(result: "RoundResult") -> str:
    counts = result.commit.counts
    state = "was already committed" if result.already_done else "committed"
    excluded = f", {counts.excluded:,} excluded" if counts.excluded else ""
    return (
        f"Round {result.round} {state}: {counts.accepted:,} accepted, {counts.rejected:,} rejected"
        f"{excluded}, in {result.commit.seconds or 0:.2f} s"
    )


def file_rows(result: "RoundResult") -> list[tuple[str, str]]:
    files = {"savepoint": result.savepoint, "client init": result.client_init}
    return [(label, url) for label, url in files.items() if url]


def round_json(result: "RoundResult") -> dict[str, Any]:
    return {
        "round": result.round,
        "accepted": result.accepted,
        "rejected": result.rejected,
        "metrics": result.metrics,
        "seconds": result.commit.seconds,
        "replayable": result.commit.replayable,
    }
