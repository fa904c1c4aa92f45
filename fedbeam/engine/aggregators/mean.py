"""The mean of a model run's deltas: FedAvg."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from fedbeam.checkpoints.tensors import sum_of_squares
from fedbeam.compression import Buffer
from fedbeam.engine.aggregators import Aggregate, Files, Fold, RetryShard
from fedbeam.engine.models.metrics import MetricSums
from fedbeam.engine.models.model import CHUNK_VALUES, SentModel
from fedbeam.engine.models.tiles import SMALLEST_BYTES, StreamedUpdate, TileAdder
from fedbeam.engine.models.update import ModelUpdate
from fedbeam.errors import SumOverflowError
from fedbeam.formats import safetensors
from fedbeam.privacy.seeds import Seed

_DELTAS = "its weighted delta"
_LEAST_FLOAT32 = float(np.finfo(np.float32).tiny)


@dataclasses.dataclass(frozen=True)
class MeanAggregator:
    """Adds the deltas, each clipped and then weighted by its examples, and divides."""

    sent: SentModel
    weighted: bool
    clip: float | None
    min_clients: int

    @contextlib.contextmanager
    def fold(self, seed: Seed, careful: bool) -> Iterator[Fold]:
        # A clip needs the whole norm before any value is added.
        yield _WeightedSum(self) if careful or self.clip else _TiledSum(self)

    def merge(self, partials: Files, count: int) -> Aggregate:
        self.sent.release()
        total = _WeightedSum(self)
        with np.errstate(all="ignore"):
            for partial in partials:
                assert not isinstance(partial, Exception)
                total.merge(safetensors.decode(partial))
        if total.overflowed():
            raise SumOverflowError("A sum overflows.", (_DELTAS,))
        deltas: dict[str, np.ndarray] = {}
        for vector, values in zip(self.sent.model.vectors, total.vectors, strict=True):
            values /= total.weight
            deltas |= vector.split(values)
        return Aggregate(count, deltas, metrics=total.metrics.publish(self.min_clients))

    def peaks(self, update: Any, totals: Collection[str]) -> dict[str, float]:
        largest = max(float(abs(chunk).max()) for _, _, chunk in update.delta())
        return {_DELTAS: largest * self.weigh(update)}

    def explain_overflow(self, totals: Collection[str]) -> str:
        return (
            "The sum of the weighted deltas overflows, and no upload is to blame. Most clients' "
            "training has diverged: delete their uploads, and lower their learning rate."
        )

    def weigh(self, update: ModelUpdate) -> float:
        return (update.report.examples or 0) if self.weighted else 1.0


class _WeightedSum:
    def __init__(self, mean: MeanAggregator) -> None:
        self._mean = mean
        self.vectors = [np.zeros(vector.size, vector.dtype) for vector in mean.sent.model.vectors]
        self._scaled = [np.empty(min(len(each), CHUNK_VALUES), each.dtype) for each in self.vectors]
        self.weight, self.metrics = 0.0, MetricSums()

    def read(self, uploads: Files) -> Iterable[Any]:
        return uploads

    def add(self, update: Any) -> None:
        weight, scale = self._mean.weigh(update), update.clip_scale(self._mean.clip)
        for number, start, chunk in update.delta():
            if scale < _LEAST_FLOAT32:  # Rounded to float32, it could leave the delta too long.
                chunk = (chunk.astype(float) * (scale * weight)).astype(chunk.dtype)
            elif scale * weight != 1:
                chunk = np.multiply(chunk, scale * weight, self._scaled[number][: len(chunk)])
            total = self.vectors[number][start : start + len(chunk)]
            total += chunk
        self._count(update, weight)

    def _count(self, update: ModelUpdate, weight: float) -> None:
        self.weight += weight
        self.metrics.add(update.report, weight or 1)

    def finish(self) -> tuple[Buffer, list[str]]:
        tensors = {str(number): vector for number, vector in enumerate(self.vectors)}
        partial = safetensors.encode(
            tensors, {"sums": json.dumps([self.weight, self.metrics.sums])}
        )
        return partial, [_DELTAS] if self.overflowed() else []

    def merge(self, partial: safetensors.SafetensorsFile) -> None:
        for number, vector in enumerate(self.vectors):
            vector += partial.tensor(str(number))
        weight, sums = json.loads(partial.metadata["sums"])
        self.weight += weight
        self.metrics.merge(sums)

    def overflowed(self) -> bool:
        return not all(math.isfinite(sum_of_squares(vector)) for vector in self.vectors)


class _TiledSum(_WeightedSum):
    """Gives the same bits as `_WeightedSum`, sooner, by streaming large local files."""

    _last_counted: Any = None

    def read(self, uploads: Files) -> Iterator[Any]:
        adder = TileAdder(self._mean.sent, self.vectors, self._mean.weigh)
        for upload in adder.read(uploads.open(lambda size: size >= SMALLEST_BYTES)):
            yield upload
            if isinstance(upload, StreamedUpdate) and upload is not self._last_counted:
                raise RetryShard  # It was rejected after its tiles were added.

    def add(self, update: Any) -> None:
        if isinstance(update, StreamedUpdate):
            self._count(update, self._mean.weigh(update))
            self._last_counted = update
        else:
            super().add(update)
