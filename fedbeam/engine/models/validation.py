"""The checks on an upload of new weights."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedbeam.checkpoints import TensorSpec
from fedbeam.checkpoints.tensors import is_float
from fedbeam.engine.models.model import Model, SentModel
from fedbeam.engine.models.update import EXAMPLES, ROUND, ModelUpdate, parse_number
from fedbeam.errors import DataError
from fedbeam.formats.safetensors import SafetensorsFile
from fedbeam.formats.update import Update, UploadReader
from fedbeam.formats.weights import explain_missing

MAX_METADATA_ENTRIES = 500
MAX_METRIC_NAME = 200

_SPARE_BYTES = 8 << 20


class ModelValidator:
    """Checks uploads against a model. Its sizes are the number of examples, then the delta's norm.

    Args:
        sent: The model that clients were sent.
        round: The round that an upload must be for, if it names one.
        weighted: Whether an upload must say how many examples it had.
        clip: The norm that longer deltas are scaled down to.
        limit: The most bytes that an upload may have.
    """

    def __init__(
        self, sent: SentModel, round: int, weighted: bool, clip: float | None, limit: int
    ) -> None:
        self._sent, self._round, self._weighted, self._clip = sent, round, weighted, clip
        self._learned = sent.model.learned
        self._reader = UploadReader(len(sent.model.tensors), limit)
        self._fitting: Mapping[str, TensorSpec] | None = None

    def open(self, upload: Any) -> Update:
        if isinstance(upload, ModelUpdate):
            return upload
        file = self._reader.open(upload)
        if not isinstance(file, SafetensorsFile):
            raise DataError("a TensorFlow checkpoint or FCv1, where a model run takes safetensors")
        if file.specs is not self._fitting:  # Files of one layout share their specs.
            require_weights(file.specs, self._learned)
            self._fitting = file.specs
        return ModelUpdate(file, self._sent)

    def check(self, update: Any) -> list[float]:
        examples, squares = self._check_metadata(update), update.squares()
        if not math.isfinite(squares):
            # If it was streamed, its fold starts again with care, and finds the reason then.
            for name in self._learned if update.file.values else ():
                if not np.isfinite(values := update.tensor(name)).all():
                    raise DataError(
                        f"{name} holds {'NaN' if np.isnan(values).any() else 'infinity'}"
                    )
            raise DataError("its delta is too large for floating point")
        return [examples, min(math.sqrt(squares), self._clip or math.inf)]

    def _check_metadata(self, update: ModelUpdate) -> float:
        metadata, report, model = update.file.metadata, update.report, self._sent.model
        if len(metadata) > MAX_METADATA_ENTRIES + len(model.metadata):
            raise DataError(
                f"too many metrics: its metadata has over {MAX_METADATA_ENTRIES} entries"
            )
        stated = metadata.get(ROUND)
        if stated not in (None, model.metadata.get(ROUND)) and parse_number(stated) != self._round:
            raise DataError(f"its metadata names another round than {self._round}")
        if any(len(name) > MAX_METRIC_NAME for name in report.metrics):
            raise DataError(f"a metric's name is longer than {MAX_METRIC_NAME} characters")
        if self._weighted and not report.examples:
            if abs(parse_number(metadata.get(EXAMPLES))) > 0:
                raise DataError(f"its {EXAMPLES} is negative, or too large or small to be a count")
            raise DataError(
                f"its {EXAMPLES} is missing, 0 or not a number. Save it with "
                f'metadata={{"{EXAMPLES}": "123"}}, or make the run --unweighted'
            )
        return report.examples or 0.0


class ModelDeltas:
    """The `DeltaReader` of a model run."""

    weight: str | None = None

    def read(self, update: Any) -> tuple[list[np.ndarray], float, float | None]:
        parts = [chunk.copy() for _, _, chunk in update.delta()]
        return parts, 1, update.report.examples


def upload_limit(model: Model) -> int:
    """Returns the most bytes that an upload may have: the model in float64, and room for more."""
    return 10 * sum(spec.size or 0 for spec in model.specs.values()) + _SPARE_BYTES


def require_weights(found: Mapping[str, TensorSpec], learned: Mapping[str, TensorSpec]) -> None:
    """Raises DataError unless each learned tensor is there, as floats of its own shape."""
    for name, spec in learned.items():
        if name not in found:
            raise DataError(explain_missing(name, learned, found))
        if found[name].shape != spec.shape or not is_float(found[name].dtype):
            raise DataError(f"{name} is {found[name].type}; the model has {spec.type}")
