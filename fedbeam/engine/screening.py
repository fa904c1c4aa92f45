"""Decides whether one upload may be added. Each check raises CheckpointError with the reason."""

import numpy as np

from fedbeam.checkpoints import Checkpoint, CheckpointReader
from fedbeam.checkpoints.table import crc32c
from fedbeam.compression import Buffer
from fedbeam.engine.aggregation import Aggregation
from fedbeam.errors import CheckpointError

Upload = Buffer | None
"""`None` is one too large to read."""


def checksum(upload: Upload, update: Checkpoint | None) -> int:
    """Tells whether an upload changed. One that opened needs no second pass over its bytes."""
    return update.checksum if update else crc32c(upload or b"")


class Screen:
    def __init__(self, aggregation: Aggregation) -> None:
        terms, inputs = aggregation.terms, aggregation.inputs
        self._limit = aggregation.upload_limit
        self.reader = CheckpointReader(inputs.values(), self._limit)
        floats = [name for name, spec in inputs.items() if spec.dtype.kind in "fc"]
        summed = {term.source.name for term in terms if term.kind == "sum"}
        self._summed = [name for name in floats if name in summed]
        self._unsummed = [name for name in floats if name not in summed]
        # A weight is cast to the dtype of what it multiplies.
        weighted = {(t.weight, float(np.finfo(t.source.dtype).max)) for t in terms if t.weight}
        self._weights = sorted(weighted)
        self._bounds = [(term.source.name, term.secure) for term in terms if term.secure]

    def open(self, upload: Upload) -> Checkpoint:
        """Checks the file, and its names, dtypes and shapes."""
        if upload is None:
            raise CheckpointError(f"too large: the file has more than {self._limit:,} bytes")
        return self.reader.open(upload)

    def check_values(self, update: Checkpoint) -> None:
        for name, most in self._weights:
            if not 0 <= float(update.flat((name,))[0]) <= most:
                raise CheckpointError(f"the weight {name} is negative, NaN or above {most:.6g}")
        for name, secure in self._bounds:
            values = update.flat((name,))
            if int(values.min(initial=0)) < 0 or int(values.max(initial=0)) > secure.maximum:
                raise CheckpointError(
                    f"{name} is outside 0 to {secure.maximum}, which its {secure.kind} allows"
                )
        for name in self._unsummed:
            if np.isnan(update.flat((name,))).any():
                raise CheckpointError(f"{name} holds NaN")

    def check_summands(self, update: Checkpoint) -> None:
        """NaN and infinity survive addition, so a finite sum makes this check needless."""
        _require_finite(update, self._summed)

    def check_unsummed(self, update: Checkpoint) -> None:
        """Infinity is allowed in these, so this is only for an update that has done harm."""
        _require_finite(update, self._unsummed)


def _require_finite(update: Checkpoint, names: list[str]) -> None:
    for name in names:
        if not np.isfinite(values := update.flat((name,))).all():
            raise CheckpointError(f"{name} holds {'NaN' if np.isnan(values).any() else 'infinity'}")
