"""Decides which of a table's merged groups are published, and adds their noise."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedbeam.engine.queries.contributions import layout
from fedbeam.engine.queries.groups import Groups, partition_of
from fedbeam.engine.queries.query import Table
from fedbeam.formats.columns import Column
from fedbeam.privacy import discrete
from fedbeam.privacy.noise import Generator

_DOMAIN_ROWS = 1 << 18


def count_fixed_groups(table: Table) -> int:
    """Returns how many groups a table releases even with no rows: its domain, or a noisy total."""
    if table.privacy and table.privacy.mode == "closed":
        return math.prod(map(len, table.privacy.domain))
    return int(bool(table.calibration) and not (table.keys or table.minimum))


def fixed_groups(
    table: Table, domain: Sequence[Column], partition: int, partitions: int
) -> Iterator[Groups]:
    """Yields one partition's groups among those that are always released, with totals of zero."""
    size = count_fixed_groups(table)
    for start in range(0, size, _DOMAIN_ROWS):
        rows = np.arange(start, min(start + _DOMAIN_ROWS, size))
        places = np.unravel_index(rows, list(map(len, domain))) if domain else ()
        keys = [values.take(at) for values, at in zip(domain, places, strict=True)]
        groups = Groups(keys, [np.zeros(len(rows), dtype) for dtype in layout(table)[1]])
        yield groups.where(partition_of(groups, partitions) == partition)


def release(table: Table, groups: Groups, generator: Generator) -> tuple[Groups, set[str]]:
    """Returns the groups to publish in the outputs' dtypes, and the outputs that do not fit those.

    Hidden keys are left out. A dense tensor keeps its positions, to be sorted by them.
    """
    calibration = table.calibration
    if table.minimum and calibration and calibration.selection:
        contributors = groups.totals[-1]
        chances = calibration.selection.probabilities(int(contributors.max(initial=0)))
        groups = groups.where(discrete.coins(generator, chances[contributors]))
    elif table.minimum:
        groups = groups.where(groups.totals[-1] >= table.minimum)
    sums = list(groups.totals[: len(table.sums)])
    if table.is_dense and len(groups.totals) > 1:
        sums = [sums[0] / groups.totals[1]]
    kept = np.ones(len(groups), bool)
    for n, grid in enumerate(table.grids):
        sums[n], passed = grid.add(generator, sums[n])
        kept &= passed

    overflowed = set()
    for n, each in enumerate(table.sums):
        dtype = each.output.dtype
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        if calibration:  # Saturate, since an error would reveal more than the noisy sum does.
            sums[n] = np.clip(sums[n], *np.array([limits.min, limits.max], sums[n].dtype))
        elif dtype != sums[n].dtype and ((sums[n] < limits.min) | (sums[n] > limits.max)).any():
            overflowed.add(each.output.name)
        sums[n] = sums[n].astype(dtype, copy=False)
    shown = [key for key, each in zip(groups.keys, table.keys, strict=False) if each.output.name]
    return Groups(groups.keys if table.is_dense else shown, sums).where(kept), overflowed
