"""The checks on an upload for an analytics plan."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedbeam.checkpoints import TensorSpec
from fedbeam.checkpoints.tensors import require_specs
from fedbeam.engine.queries.query import (
    MAX_KEY_BYTES,
    MAX_PRIVATE_KEY_BYTES,
    PRIVATE_GROUP_BY,
    Query,
)
from fedbeam.errors import DataError, TooLargeError
from fedbeam.formats.fcv1 import Report
from fedbeam.formats.tables import MAX_ROWS, too_many_rows
from fedbeam.formats.update import Update, UploadReader

_MAX_CACHED = 4096


class QueryValidator:
    """Checks uploads against a query, and gives each as a `Report`, whatever its format.

    Args:
        query: What the plan computes.
        limit: The most bytes that an upload may have, before or after it is decompressed.
        thorough: Whether to check the values too. Otherwise the fold checks them in batches.
    """

    def __init__(self, query: Query, limit: int, thorough: bool) -> None:
        self._query, self._thorough = query, thorough
        self._reader = UploadReader(len(query.inputs), limit, query.inputs)
        self._checked: dict[int, Mapping[str, TensorSpec]] = {}

    def open(self, upload: Any) -> Report:
        update = self._reader.open(upload)
        # Files of one layout share their specs, so those are compared once.
        if id(update.specs) not in self._checked:
            self._check_specs(update.specs)
            if len(self._checked) < _MAX_CACHED and len(update.specs) <= 16:
                self._checked[id(update.specs)] = update.specs
        if not isinstance(update, Report):
            tensors = {name: update.tensor(name) for name in self._query.inputs}
            update = Report.of(tensors, update.checksum)
        if update.longest:
            self._check_lengths(update.longest)
        return update

    def check(self, update: Update) -> list[float]:
        if self._thorough:
            check_values(self._query, update.tensor)
        return []

    def _check_specs(self, specs: Mapping[str, TensorSpec]) -> None:
        for table in self._query.tables:
            require_specs(specs, table.sources)
            if table.is_dense:
                continue
            first, *others = (specs[spec.name] for spec in table.sources)
            for other in others:
                if other.shape != first.shape:
                    raise DataError(f"the columns {first.name} and {other.name} differ in length")
            if (first.size or 0) > MAX_ROWS:
                raise too_many_rows()

    def _check_lengths(self, longest: Mapping[str, int]) -> None:
        for table in self._query.tables:
            most = MAX_PRIVATE_KEY_BYTES if table.intrinsic == PRIVATE_GROUP_BY else MAX_KEY_BYTES
            for name in (key.source.name for key in table.keys):
                if longest.get(name, 0) > most:
                    raise TooLargeError(f"{name} holds a key that is longer than {most:,} bytes")


def check_values(query: Query, tensor: Callable[[str], np.ndarray]) -> None:
    """Raises DataError unless every value can be added. `tensor` may join those of many uploads."""
    for table in query.tables:
        for spec in table.sources[len(table.keys) :]:
            if spec.dtype.kind == "f" and not np.isfinite(values := tensor(spec.name)).all():
                raise DataError(
                    f"{spec.name} holds {'NaN' if np.isnan(values).any() else 'infinity'}"
                )
        if table.weight and not (tensor(table.weight.name) > 0).all():
            raise DataError(f"the weight {table.weight.name} is not above zero")
