"""CSV that a spreadsheet can open safely."""

import csv
import io
import json
from collections.abc import Iterable, Sequence

from fedbeam.cli.printing import say
from fedbeam.reporting.display import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


def say_csv(rows: Iterable[Sequence[object]]) -> None:
    say(*map(_line, rows))


def _line(row: Sequence[object]) -> str:
    # Quoted text stays in one cell, also for a spreadsheet that splits at semicolons.
    has_semicolon = any(isinstance(cell, str) and ";" in cell for cell in row)
    line = io.StringIO()
    csv.writer(
        line,
        lineterminator="",
        quoting=csv.QUOTE_NONNUMERIC if has_semicolon else csv.QUOTE_MINIMAL,
    ).writerow(map(_cell, row))
    return line.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, list):
        return json.dumps(value)
    if not isinstance(value, str) or value == "-Infinity":
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
