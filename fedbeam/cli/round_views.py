"""One round's uploads, and its outliers, as text, JSON and CSV."""

import dataclasses
import os
import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fedbeam.cli.printing import byte_size, counted, metric_value, table
from fedbeam.cli.summaries import round_json, round_line

if TYPE_CHECKING:
    from fedbeam.reporting.outliers import Outliers
    from fedbeam.reporting.status import RoundUploads

_UPLOAD_COLUMNS = ("client", "verdict", "bytes", "reason")


def upload_lines(found: "RoundUploads") -> Iterator[str]:
    if found.result is None:
        yield f"Round {found.round} is open, with {counted(len(found.uploads or ()), 'upload')}."
    else:
        yield round_line(found.result)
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
    heading, *rows = upload_rows(found)
    uploads = [dict(zip(heading, row, strict=True)) for row in rows]
    facts = round_json(found.result) if found.result else {"round": found.round}
    return facts | {"uploads": None if found.uploads is None else uploads}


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
        whom = "it" if count == 1 else "the first"
        command = " ".join(map(_shell_word, fork + exclude))
        yield from ("", f"To redo the round without {whom}:", f"  {command}")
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
    """What cannot be printed is spelt out, and only within $'...' does a shell read that back."""
    if text.isprintable():
        return shlex.quote(text)
    spelt = os.fsencode(text).decode("latin-1").encode("unicode_escape").decode()
    return "$'" + spelt.replace("'", r"\'") + "'"
