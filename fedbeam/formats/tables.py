"""Reads uploads that are tables, and CSV as programs and spreadsheets save it.

A reason for a rejection names a line and a column of the plan. It never quotes a cell, and not
even the header, which in a file without one would be a client's data.
"""

import codecs
import csv
import io
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from fedbeam.checkpoints import TensorSpec
from fedbeam.checkpoints.table import crc32c
from fedbeam.compression import Buffer
from fedbeam.errors import DataError, TooLargeError
from fedbeam.formats import columns
from fedbeam.formats.fcv1 import STRING, Report

MAX_ROWS = 1 << 20
"""The most rows that one upload may give a table."""

_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADER, _HEAD_CHARACTERS, _MAX_CELLS = 20, 1 << 18, 1 << 25
_INTEGER = re.compile(r"([+-]?[0-9]{1,20})(?:[.,]0{1,2})?")
_REAL = re.compile(r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf|infinity)", re.I)
_AMBIGUOUS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# What spreadsheets and pandas call a row of totals. In lower case these are ordinary words.
_TOTAL = re.compile(
    r"(?=[A-Z])(?i:(grand |sub)?total[se]?|totaal|sum|all|(gesamt)?(summe|ergebnis)|gesamt):?"
)
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def open_table(content: Buffer, wanted: Mapping[str, TensorSpec] | None, limit: int) -> Report:
    """Returns the wanted columns of a Parquet or CSV file, in their dtypes.

    If `wanted` is None, it returns all of the file's columns.
    """
    if content[:4] == b"PAR1":
        from fedbeam.formats.parquet import read_parquet

        found = read_parquet(content, wanted, limit)
    else:
        found = _read_csv(bytes(content), wanted)
    specs = {}
    for name, column in found.items():
        spec = wanted and wanted[name]
        shape = spec.shape if spec and spec.size == len(column) else (len(column),)
        specs[name] = TensorSpec(name, columns.dtype_of(column), shape)
    contents = {name: columns.to_content(column) for name, column in found.items()}
    return Report.from_contents(specs, contents, crc32c(content))


def too_many_rows() -> TooLargeError:
    return TooLargeError(f"too large: it has more than {MAX_ROWS:,} rows")


def find_columns(header: Sequence[str], names: Collection[str]) -> dict[str, int]:
    """Returns each name's index. Without an exact match, case and spacing are ignored."""
    plain, places = list(map(_normalize, header)), {}
    for name in names:
        found = [n for n, each in enumerate(header) if each == name] or [
            n for n, each in enumerate(plain) if each == _normalize(name) and header[n] not in names
        ]
        if len(found) != 1:
            raise DataError(f"the column {name} {'appears twice' if found else 'is missing'}")
        places[name] = found[0]
    return places


def _normalize(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _read_csv(data: bytes, wanted: Mapping[str, TensorSpec] | None) -> dict[str, columns.Column]:
    text = _decode(data)
    separator, skipped, header = _find_header(text[:_HEAD_CHARACTERS], wanted)
    if text.count(separator) > _MAX_CELLS:
        raise TooLargeError(f"too large: it has more than {_MAX_CELLS:,} cells")
    if max(text.count("\n"), text.count("\r")) > 3 * MAX_ROWS:
        raise too_many_rows()
    places = find_columns(header, wanted or list(filter(None, header)))
    is_padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=is_padded, strict=True
    )
    cells: dict[str, list[str]] = {name: [] for name in places}
    lines: list[int] = []
    width = max(n + 1 for n, name in enumerate(header) if name.strip() or n in places.values())
    try:
        for row in itertools.islice(reader, skipped + 1, None):
            if not "".join(row).strip() and (len(header) > 1 or not row):
                continue
            if len(row) < width or (len(row) > len(header) and "".join(row[len(header) :]).strip()):
                raise DataError(
                    f"line {reader.line_num} has {len(row)} cells, and the header has {width}"
                )
            if row == header and len(header) > 1:
                raise DataError(f"line {reader.line_num} repeats the header")
            lines.append(reader.line_num)
            if len(lines) > MAX_ROWS:
                raise too_many_rows()
            for name, place in places.items():
                cells[name].append(row[place])
    except csv.Error as error:
        cause = "a cell that is too long" if "limit" in str(error) else "a misplaced quote"
        raise DataError(f"line {reader.line_num} has {cause}") from None
    dtypes = {name: wanted[name].dtype if wanted else _guess_dtype(cells[name]) for name in cells}
    found = {
        name: _parse_column(cells.pop(name), name, dtypes[name], separator, lines)
        for name in dtypes
    }
    if len(lines) > 1 and _ends_in_total(found.values()):
        raise DataError(f"line {lines[-1]} is the total of those above it. Delete that row")
    return {name: columns.from_array(array) for name, array in found.items()}


def _ends_in_total(table: Collection[np.ndarray]) -> bool:
    """Whether the last row adds up the others, and is named as a total or not at all."""
    labels = [each[-1].strip() for each in table if each.dtype == STRING]
    with np.errstate(all="ignore"):
        adds_up = [
            math.isclose(each[-1], each[:-1].sum(dtype=float), rel_tol=1e-6)
            for each in table
            if each.dtype != STRING and each[-1]
        ]
    # Two rows are often equal by chance, and an empty key may be a real one.
    rows, is_named = len(next(iter(table))), any(map(_TOTAL.fullmatch, labels))
    if is_named and rows > 2:
        return any(adds_up)
    is_blank = bool(labels) and not any(labels)
    return (is_named or (is_blank and rows > 2)) and bool(adds_up) and all(adds_up)


def _decode(data: bytes) -> str:
    if data.startswith(_WORKBOOKS):
        raise DataError("a workbook or a zip archive. Save the table as CSV UTF-8")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        if is_utf16 or b"\0" not in data[:4]:
            return data.decode("utf-16" if is_utf16 else "utf-8-sig").removesuffix("\x1a")
    except UnicodeDecodeError:
        pass
    raise DataError(
        "not FCv1, a checkpoint, Parquet or UTF-8 text. If it is a table, save it as CSV UTF-8"
    )


def _find_header(head: str, wanted: Collection[str] | None) -> tuple[str, int, list[str]]:
    """Returns the separator, how many rows come before the header, and the header."""
    names = set(map(_normalize, wanted or ()))

    def fit(candidate: tuple[str, int, list[str]]) -> tuple[int, int, int]:
        _, skipped, row = candidate
        named = (
            len(names.intersection(map(_normalize, row))) if wanted else any(map(str.strip, row))
        )
        return named, -skipped, len(row)

    candidates = (
        (separator, skipped, row)
        for separator in _SEPARATORS
        for skipped, row in enumerate(_first_rows(head, separator))
    )
    best = max(candidates, key=fit, default=None)
    if best is None or not fit(best)[0]:
        raise DataError(
            "not FCv1, a checkpoint, Parquet, or CSV with a header"
            + (f" that names {', '.join(wanted)}" if wanted else "")
        )
    return best


def _first_rows(head: str, separator: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=separator)
    try:
        yield from itertools.islice(reader, _LINES_BEFORE_HEADER + 1)
    except csv.Error:
        return


def _guess_dtype(cells: list[str]) -> np.dtype:
    if all(
        cell.removeprefix("-").isdigit() and cell.isascii() and len(cell) < 19 for cell in cells
    ):
        return np.dtype("i8")
    return np.dtype("f8") if all(map(_REAL.fullmatch, cells)) else STRING


def _parse_column(
    cells: list[str], name: str, dtype: np.dtype, separator: str, lines: list[int]
) -> np.ndarray:
    if dtype == STRING:
        return np.array(cells, object)

    def refuse(row: int, cause: str) -> DataError:
        return DataError(f"{name} on line {lines[row]} is {cause if cells[row] else 'empty'}")

    cells = [cell.strip().replace("\u2212", "-") for cell in cells]
    if dtype.kind != "f":
        low, high, numbers = np.iinfo(dtype).min, np.iinfo(dtype).max, []
        for row, match in enumerate(map(_INTEGER.fullmatch, cells)):
            if not match:
                raise refuse(
                    row, "not a whole number. Write digits only, with no separator or unit"
                )
            numbers.append(int(match[1]))
            if not low <= numbers[-1] <= high:
                raise refuse(row, f"beyond the range of {dtype}")
        return np.array(numbers, dtype)

    # 1,234 and 1.234 do not show which is the decimal mark. Other cells or the separator may.
    clear = "".join(cell for cell in cells if not _AMBIGUOUS.fullmatch(cell))
    mark = "." if "." in clear else "," if "," in clear else "" if separator == ";" else "."
    reals = np.empty(len(cells))
    for row, cell in enumerate(cells):
        if _AMBIGUOUS.fullmatch(cell) and (not mark or mark not in cell):
            raise refuse(row, "ambiguous: its comma or point may mark thousands or decimals")
        if not _REAL.fullmatch(cell := cell.replace(",", ".") if mark == "," else cell):
            raise refuse(row, "not a number. Write it with no thousands separator or unit")
        reals[row] = float(cell)
    with np.errstate(over="ignore"):
        reals = reals.astype(dtype)
    for index in np.flatnonzero(np.isinf(reals)).tolist():
        if "inf" not in cells[index].lower():
            raise refuse(index, f"beyond the range of {dtype}")
    return reals
