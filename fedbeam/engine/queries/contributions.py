"""What a batch of uploads adds to a table, after each client's rows are bounded."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedbeam.engine.intrinsics import MEAN, WEIGHTED_MEAN
from fedbeam.engine.queries.groups import Groups, add_up, is_among, number_groups, number_values
from fedbeam.engine.queries.query import Table
from fedbeam.formats.columns import Column
from fedbeam.privacy.calibration import Bounds
from fedbeam.privacy.noise import Generator

_PRIORITY_BITS = 40


def layout(table: Table) -> tuple[list[np.dtype], list[np.dtype]]:
    """Returns the dtypes of the keys and of the totals that are kept for a table.

    After the sums comes a mean's divisor, or the number of contributors if there is a minimum.
    """
    keys = [np.dtype("i8")] if table.is_dense else [each.source.dtype for each in table.keys]
    totals = [np.dtype(f"{each.source.dtype.kind}8") for each in table.sums]
    totals += [np.dtype("f8")] if table.intrinsic in (MEAN, WEIGHTED_MEAN) else []
    return keys, totals + ([np.dtype("i8")] if table.minimum else [])


def contribute(
    table: Table,
    columns: Mapping[str, Column],
    sizes: Sequence[int],
    domain: Sequence[Column],
    generator: Generator,
) -> tuple[Groups, set[str]]:
    """Returns the groups and totals of a batch of uploads, and the outputs that overflowed.

    Args:
        table: The table.
        columns: The uploads' tensors, end to end.
        sizes: How many rows each upload has.
        domain: The allowed values of each key, if the table has any.
        generator: Picks which groups to keep when a client has too many.
    """
    values = [columns[each.source.name] for each in table.sums]
    if table.is_dense:
        positions = np.arange(sizes[0])
        if table.intrinsic in (MEAN, WEIGHTED_MEAN):
            weights = columns[table.weight.name] if table.weight else np.ones(len(sizes))
            weights = np.repeat(weights.astype(float), sizes[0])
            values = [values[0] * weights, weights]
        return total(table, [positions], np.tile(positions, len(sizes)), values, sizes[0])

    keys = [columns[each.source.name] for each in table.keys]
    groups, keys, count = number_groups(keys, sum(sizes))
    if not (table.privacy or table.minimum):
        return total(table, keys, groups, values, count)

    # From here on, a client has one entry for each of its groups, however many rows it gave it.
    row_clients = np.repeat(np.arange(len(sizes)), sizes)
    entries, distinct = number_values(row_clients * count + groups)
    clients, entry_groups = np.divmod(distinct, count or 1)
    if table.privacy:
        inside = np.ones(count, bool)
        for key, allowed in zip(keys, domain, strict=False):
            inside &= is_among(key, allowed)
        kept = np.flatnonzero(inside[entry_groups])
        kept = kept[_choose(clients[kept], table.privacy.max_groups, generator)]
        groups = entry_groups = entry_groups[kept]
        values = [
            _bound(_saturated(entries, each, len(distinct))[kept], clients[kept], bounds)
            for each, bounds in zip(values, table.privacy.bounds, strict=True)
        ]
        for each, grid in zip(values, table.grids, strict=False):
            if each.dtype.kind == "f":  # Rounding toward zero keeps every bound.
                each[:] = np.trunc(each / grid.step) * grid.step
    summed, overflowed = total(table, keys, groups, values, count)
    contributors = np.bincount(entry_groups, minlength=count)
    totals = [*summed.totals, contributors] if table.minimum else summed.totals
    return Groups(keys, totals).where(contributors > 0), overflowed


def total(
    table: Table, keys: list[Column], groups: np.ndarray, values: Sequence[np.ndarray], count: int
) -> tuple[Groups, set[str]]:
    """Returns the groups with the totals of these values, and the outputs that overflowed."""
    added = [add_up(groups, each, count) for each in values]
    names = [each.output.name for each in table.sums]
    # If a mean's divisor overflows, that is reported under the mean's name.
    overflowed = {names[min(n, len(names) - 1)] for n, (_, bad) in enumerate(added) if len(bad)}
    return Groups(keys, [totals for totals, _ in added]), overflowed


def _choose(clients: np.ndarray, most: int, generator: Generator) -> np.ndarray:
    """Returns which entries to keep: up to `most` of each client's, chosen uniformly.

    The entries come in the order of their clients.
    """
    counts = np.bincount(clients)
    kept = counts[clients] <= most
    excess = np.flatnonzero(~kept)
    owners = clients[excess]
    priorities = generator.integers(1 << _PRIORITY_BITS, len(excess))
    order = np.argsort(owners << _PRIORITY_BITS | priorities, kind="stable")
    counts[counts <= most] = 0
    places = np.arange(len(excess)) - (np.cumsum(counts) - counts)[owners]
    kept[excess[order[places < most]]] = True
    return kept


def _saturated(entries: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Returns each entry's total. One that overflows saturates."""
    totals, overflowed = add_up(entries, values, count)
    if len(overflowed):
        limits = np.finfo(float) if totals.dtype.kind == "f" else np.iinfo(totals.dtype)
        rises = np.bincount(entries, values * 2.0**-32, count)[overflowed] > 0
        totals[overflowed] = np.array([limits.min, limits.max], totals.dtype)[rises.astype(int)]
    return totals


def _bound(totals: np.ndarray, clients: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Returns each client's totals clamped, and then scaled down to its norms."""
    is_whole = totals.dtype.kind != "f"
    if bounds.linf < math.inf:
        most = min(int(bounds.linf), np.iinfo(totals.dtype).max) if is_whole else bounds.linf
        totals = np.clip(totals, totals.dtype.type(0), totals.dtype.type(most))
    if min(bounds.l1, bounds.l2) == math.inf:
        return totals
    # In units of a power of two near the client's largest, no norm overflows or vanishes.
    reals, peaks = totals.astype(float), np.zeros(clients.max(initial=0) + 1)
    np.maximum.at(peaks, clients, abs(reals))
    units = np.ldexp(0.5, np.frexp(peaks)[1])
    reals /= units[clients]
    l1 = bounds.l1 / np.bincount(clients, abs(reals), len(units))
    l2 = bounds.l2 / np.sqrt(np.bincount(clients, reals * reals, len(units)))
    factors = np.minimum(l1, l2)
    over = np.flatnonzero((factors < units)[clients])
    totals[over] = reals[over] * factors[clients[over]]  # Integers truncate toward zero.
    return totals
