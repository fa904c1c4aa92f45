"""The result of an analytics round: as arrays, as a file, and its largest groups."""

import contextlib
import csv
import dataclasses
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fedbeam.compression import Buffer
from fedbeam.engine.plans import open_plan
from fedbeam.engine.plans.query import QueryPlan
from fedbeam.engine.queries.query import Table
from fedbeam.errors import FedbeamError, RunError, UsageError
from fedbeam.formats import columns
from fedbeam.formats.columns import Column
from fedbeam.formats.fcv1 import Report
from fedbeam.formats.update import open_upload
from fedbeam.privacy.seeds import Seed
from fedbeam.runs import paths
from fedbeam.runs.history import read_savepoint, select_savepoints
from fedbeam.runs.run import Run
from fedbeam.storage import Location, StorageOptions
from fedbeam.text import counted, spreadsheet_text

_ROWS_AT_ONCE = 1 << 16


@dataclasses.dataclass(frozen=True)
class Result:
    """What one round published."""

    round: int
    outputs: dict[str, Column]
    """In the plan's order. A dense output keeps its shape."""
    plan: QueryPlan


@dataclasses.dataclass(frozen=True)
class ColumnNoise:
    """The noise on each value of one column."""

    mechanism: str
    stddev: float
    threshold: float | None

    def describe(self, column: str) -> str:
        hidden = f" Groups below {self.threshold:,.6g} are left out." if self.threshold else ""
        return (
            f"{column} has {self.mechanism.capitalize()} noise with a standard deviation of "
            f"{self.stddev:,.5g}.{hidden}"
        )


@dataclasses.dataclass(frozen=True)
class LargestGroups:
    """The first rows of one of a round's tables, by its first sum."""

    round: int
    groups: int
    """How many the whole table has."""
    keys: list[str]
    sums: list[str]
    rows: list[list[Any]]
    """Keys and then sums. Strings are text, as are the numbers that JSON lacks."""
    noise: dict[str, ColumnNoise]
    min_contributors: int | None
    by_graph: bool = False
    """Whether the rows are what a result graph saved. The noise is then that of its input."""

    @property
    def title(self) -> str:
        whole = f"{counted(self.groups, 'group')} in round {self.round}"
        if len(self.rows) == self.groups:
            return whole
        return f"The {len(self.rows)} {'largest' if self.sums else 'first'} of {whole}"

    def cells(self) -> list[list[str]]:
        """Returns the rows as text. It is not yet safe to show."""
        count = len(self.keys)
        return [
            [*map(str, row[:count]), *(_figure(value) for value in row[count:])]
            for row in self.rows
        ]

    def bars(self) -> list[tuple[float, float]]:
        """Returns each row's first sum and its standard deviation, as shares of the largest."""
        if not self.sums:
            return [(0, 0)] * len(self.rows)
        sizes = [max(row[len(self.keys)], 0) for row in self.rows]
        noise, largest = self.noise.get(self.sums[0]), max(sizes, default=0) or 1
        return [(size / largest, min(noise.stddev / largest, 1) if noise else 0) for size in sizes]

    def notes(self) -> Iterator[str]:
        """Yields sentences on what the figures leave out, and on how far they may be off."""
        if self.by_graph:
            yield "The plan's result graph made these figures from the released sums."
        yield from (noise.describe(name) for name, noise in self.noise.items())
        if not self.noise and self.sums:
            yield "The sums have no noise."
        if (self.min_contributors or 0) > 1:
            yield f"Groups of fewer than {self.min_contributors:,} clients are left out."


def load_result(
    run: Location, round: int | None = None, *, storage_options: StorageOptions = None
) -> dict[str, np.ndarray]:
    """Returns each output of an analytics round as a NumPy array, with strings as bytes.

    The outputs of one group-by are the columns of a table, whose rows are sorted. For a plan with a
    result graph, the outputs are the tensors that the graph saved.

    Args:
        run: The run's folder, as a path or URL.
        round: The round whose result to read, by default the last.
        storage_options: Arguments for the run's fsspec file system.

    Raises:
        UsageError: The run has no analytics plan.
        RunError: It has no such round, or the round's savepoint has expired.
    """
    outputs = read_result(Run.open(run, storage_options), round).outputs
    return {name: columns.to_array(column).copy() for name, column in outputs.items()}


def read_result(run: Run, round: int | None) -> Result:
    if not run.config().task.analytics:
        raise UsageError(
            f"{run} has no analytics plan, and so no table of results. "
            "Export its weights to a .safetensors or .npz file, or use fedbeam.load_weights."
        )
    (number,) = select_savepoints(run, round)
    if number == 0:
        raise RunError(f"Round 0 of {run} has no result. Run a round, and read that one.")
    # Not `load_plan`, whose module imports every kind of task and would slow `status` down.
    plan = open_plan(run.read_task(config=run.commit(number).config))
    assert isinstance(plan, QueryPlan)
    saved = open_upload(read_savepoint(run, number))
    names = [name for name in plan.form.outputs if name in saved.specs]
    if plan.has_result_graph:
        names += [name for name in saved.specs if name not in (*names, *plan.form.parameters)]
    elif len(names) < len(plan.form.outputs):
        raise RunError(
            f"Round {number} of {run} is only the state that it was forked with. "
            "Read that round's result in the run that it was forked from."
        )
    outputs = {}
    for name in names:
        spec = saved.specs[name]
        if isinstance(saved, Report) and spec.dtype.hasobject:
            outputs[name] = columns.join_contents([saved.contents[name]], spec.dtype)
        else:
            outputs[name] = saved.tensor(name)
    return Result(number, outputs, plan)


def largest_groups(run: Run, round: int, count: int) -> list[LargestGroups]:
    """Returns the `count` largest groups of each table of a round that this run committed."""
    result, commit = read_result(run, round), run.commit(round)
    plan = result.plan
    try:
        parameters = run.read(commit.inputs[paths.INTERMEDIATE])
    except FedbeamError:  # That file is private and may have expired, so make it again.
        parameters = plan.prepare(read_savepoint(run, round), Seed.draw()).intermediate or b""
    tables = plan.query(parameters).tables
    if plan.has_result_graph:
        saved = _saved_tables(result, tables)
        return [dataclasses.replace(_largest(round, *each, count), by_graph=True) for each in saved]
    return [
        _largest(round, t, _table_columns(result, t), [s.output.name for s in t.sums], count)
        for t in tables
    ]


def describe_noise(plan: bytes, checkpoint: bytes) -> list[str]:
    """Returns a sentence on each noisy sum that an analytics plan would release."""
    opened = open_plan(plan)
    assert isinstance(opened, QueryPlan)
    tables = opened.query(opened.prepare(checkpoint, Seed.draw()).intermediate or b"").tables
    return [noise.describe(name) for table in tables for name, noise in _noise_of(table).items()]


def _saved_tables(
    result: Result, tables: Sequence[Table]
) -> Iterator[tuple[Table, dict[str, Column], list[str]]]:
    """Groups a result graph's tensors by length. Yields each group's table, columns and sums."""
    places = {spec.name: n for n, table in enumerate(tables) for spec in table.outputs}
    keys = {each.output.name for table in tables for each in table.keys}
    found: dict[tuple[int, int], tuple[dict[str, Column], dict[str, Column]]] = {}
    for name, column in result.outputs.items():
        values = columns.to_array(column)
        output = name if name in places else name.rpartition("/")[2]
        if values.dtype.kind in "iufO" and (values.ndim or output in places):
            is_key = output in keys or values.dtype.hasobject or not np.isfinite(values).all()
            labels, sums = found.setdefault((places.get(output, 0), values.size), ({}, {}))
            (labels if is_key else sums)[name] = values.ravel()
    for (place, _), (labels, sums) in found.items():
        yield tables[place], labels | sums, list(sums)


def _largest(
    round: int, table: Table, found: dict[str, Column], sums: list[str], count: int
) -> LargestGroups:
    size = len(next(iter(found.values())))
    rows = np.arange(min(count, size))
    if sums and size:
        values = found[sums[0]]
        least = np.partition(values, size - len(rows))[size - len(rows)]
        above, level = np.flatnonzero(values > least), np.flatnonzero(values == least)
        ranked = sorted([*above, *level[:count]], key=lambda row: (-values[row].item(), row))
        rows = np.array(ranked[:count], int)
    # Not Arrow's `take`, whose module is slow to import.
    cells = [[each[row : row + 1].tolist()[0] for each in found.values()] for row in rows]
    return LargestGroups(
        round=round,
        groups=size,
        keys=[name for name in found if name not in sums],
        sums=sums,
        rows=[list(map(_plain, row)) for row in cells],
        noise=_noise_of(table),
        min_contributors=table.minimum or None,
    )


def _noise_of(table: Table) -> dict[str, ColumnNoise]:
    noises = table.calibration.sums if table.calibration else ()
    return {
        field.output.name: ColumnNoise(each.mechanism, each.stddev, each.threshold)
        for field, each in zip(table.sums, noises, strict=False)
    }


def _table_columns(result: Result, table: Table) -> dict[str, Column]:
    found = {spec.name: result.outputs[spec.name] for spec in table.outputs}
    if not table.is_dense:
        return found
    ((name, tensor),) = found.items()
    positions = {f"position in {name}": np.arange(tensor.size)} if tensor.size > 1 else {}
    return positions | {name: tensor.ravel()}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if np.isfinite(float(value)) else str(value)


def _figure(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.7g}"


def pick_table(result: Result, column: str | None) -> dict[str, Column]:
    """Returns the outputs that go into one file: all, or those of the table with this column."""
    flat = {n: c.ravel() if isinstance(c, np.ndarray) else c for n, c in result.outputs.items()}
    # What a result graph saves under an output's name may be anything.
    known = () if result.plan.has_result_graph else result.plan.form.tables
    grouped = [[spec.name for spec in t.outputs] for t in known if not t.is_dense]
    by_size: dict[int, list[str]] = {}
    for name in (name for name in flat if not any(name in names for names in grouped)):
        by_size.setdefault(len(flat[name]), []).append(name)
    tables = [*grouped, *by_size.values()]
    chosen = [names for names in tables if column is None or column in names]
    if len(chosen) != 1:
        choices = "; ".join(", ".join(names) for names in tables) or "none"
        cause = f"has no column {column}" if column else f"has {len(tables)} tables"
        raise UsageError(
            f"The result of round {result.round} {cause}. "
            f"Name a column of the table that you want with --table: {choices}."
        )
    return {name: flat[name] for name in chosen[0]}


def encode_csv(table: Mapping[str, Column]) -> Buffer:
    """Returns UTF-8 CSV in which no key is a formula to a spreadsheet."""
    file = io.TextIOWrapper(io.BytesIO(), "utf-8", newline="")
    # Quoted text stays in one cell, also for a spreadsheet that splits at semicolons.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    csv.writer(file, lineterminator="\n").writerow(map(spreadsheet_text, table))
    for start in itertools.count(0, _ROWS_AT_ONCE):
        cells = [_cells(column[start : start + _ROWS_AT_ONCE]) for column in table.values()]
        if not cells[0]:
            break
        writer.writerows(zip(*cells, strict=True))
    return file.detach().getbuffer()


def _cells(column: Column) -> list[Any]:
    values = columns.to_array(column)
    if values.dtype.hasobject:
        return [spreadsheet_text(_plain(each)) for each in values]
    # By way of text, so that a float32 gains no digits.
    return (values.astype(str).astype(float) if values.dtype == "f4" else values).tolist()


def encode_parquet(table: Mapping[str, Column]) -> Buffer:
    """Returns Parquet with the exact values. Keys are strings, or binary unless all are UTF-8."""
    import pyarrow.parquet as pq

    arrays = {name: pa.array(c) if isinstance(c, np.ndarray) else c for name, c in table.items()}
    for name, array in arrays.items():
        if array.type in (pa.binary(), pa.large_binary()):
            with contextlib.suppress(pa.ArrowInvalid):
                arrays[name] = array.cast(pa.string())
    file = pa.BufferOutputStream()
    pq.write_table(pa.table(arrays), file)
    return memoryview(file.getvalue()).cast("B")
