"""Prints text, JSON and CSV. Results go to standard output, and notes to standard error."""

import contextlib
import csv
import dataclasses
import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

from fedbeam.text import printable, spreadsheet_text


def say(*lines: str) -> None:
    _write(sys.stdout, lines)


def note(*lines: str) -> None:
    _write(sys.stderr, lines)


def say_json(value: Any) -> None:
    """Prints strict JSON, in which a dataclass is an object, and NaN or infinity is null."""
    text = json.dumps(value, default=dataclasses.asdict)
    print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=1))


def say_csv(rows: Iterable[Sequence[object]]) -> None:
    """Prints CSV in which no cell is a formula to a spreadsheet."""
    say(*map(_csv_line, rows))


def table(rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def metric_value(value: Any) -> str:
    if isinstance(value, list):
        more = ", ..." if len(value) > 6 else ""
        return f"[{', '.join(map(metric_value, value[:6]))}{more}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


@contextlib.contextmanager
def progress_bar(label: str, unit: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yields a `progress` callback on a terminal, and `None` elsewhere."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(desc=label, unit=unit, leave=False) as bar:

        def update(done: int, total: int) -> None:
            bar.n, bar.total = done, total
            bar.refresh()

        yield update


def _write(stream: TextIO, lines: Iterable[str]) -> None:
    encoding = stream.encoding or "utf-8"
    for line in lines:
        stream.write(printable(line).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


def _csv_line(row: Sequence[object]) -> str:
    # Quoted text stays in one cell, also for a spreadsheet that splits at semicolons.
    has_semicolon = any(isinstance(cell, str) and ";" in cell for cell in row)
    line = io.StringIO()
    csv.writer(
        line,
        lineterminator="",
        quoting=csv.QUOTE_NONNUMERIC if has_semicolon else csv.QUOTE_MINIMAL,
    ).writerow(map(_csv_cell, row))
    return line.getvalue()


def _csv_cell(value: object) -> object:
    if isinstance(value, list):
        return json.dumps(value)
    if not isinstance(value, str) or value == "-Infinity":
        return value
    return spreadsheet_text(printable(value))
