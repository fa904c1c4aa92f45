"""A client's new weights, as a delta from the model that it was sent, and what it says of them."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from fedbeam.checkpoints.tensors import sum_of_squares
from fedbeam.engine.models.model import CHUNK_VALUES, SentModel, subtract
from fedbeam.formats.safetensors import SafetensorsFile, spans_within

EXAMPLES, ROUND = "num_examples", "round"

_FEWEST_EXAMPLES, _MOST_EXAMPLES = 1e-9, 2.0**53

Chunk = tuple[int, int, np.ndarray]
"""The number of a vector, a start in that vector, and the values from there on."""


@dataclasses.dataclass(frozen=True)
class Report:
    """What an upload's metadata says."""

    examples: float | None
    """`None` unless it states a number that can be a count."""
    metrics: dict[str, float]

    @classmethod
    def of(cls, metadata: Mapping[str, str], inherited: Mapping[str, str]) -> "Report":
        """A client may have kept the model's own metadata, `inherited`, which measures nothing."""
        metrics = {}
        for name, text in metadata.items():
            is_metric = name not in (EXAMPLES, ROUND) and inherited.get(name) != text
            if is_metric and not math.isnan(number := parse_number(text)):
                metrics[name] = number
        examples = parse_number(metadata.get(EXAMPLES))
        is_count = examples == 0 or _FEWEST_EXAMPLES <= examples <= _MOST_EXAMPLES
        return cls(examples if is_count else None, metrics)


class ModelUpdate:
    """The `Update` in a file that has the model's tensors."""

    def __init__(self, file: SafetensorsFile, sent: SentModel) -> None:
        self.file, self._sent = file, sent
        self.specs, self.tensor, self.flat = file.specs, file.tensor, file.flat
        self.checksum = file.checksum
        self.report = Report.of(file.metadata, sent.model.metadata)
        self._chunks: list[Chunk] | None = None

    def __len__(self) -> int:
        return len(self.file)

    def delta(self) -> Iterable[Chunk]:
        """Returns the upload less the sent model. Each chunk is valid until the next."""
        if self._sent.model.values > CHUNK_VALUES:
            return self._subtract()
        # Most of a small model's time goes to Python, and not to arithmetic.
        self._chunks = self._chunks or list(self._subtract())
        return self._chunks

    def squares(self) -> float:
        """Returns the delta's sum of squares, to about five digits."""
        return sum([sum_of_squares(values) for _, _, values in self.delta()])

    def clip_scale(self, clip: float | None) -> float:
        """Returns what scales the delta down to the norm `clip`, if it is longer.

        The result depends on it, so the norm is taken without BLAS, which varies by processor.
        """
        if clip is None:
            return 1.0
        squares = 0.0
        for _, _, values in self.delta():
            part = float(np.square(values).sum())
            squares += part if part < math.inf else float(np.square(values, dtype=float).sum())
        return min(1.0, clip / math.sqrt(squares)) if squares else 1.0

    def _subtract(self) -> Iterator[Chunk]:
        for number, sent in enumerate(self._sent.vectors()):
            spans = self.file.spans(self._sent.model.vectors[number].names)
            buffer = np.empty(min(CHUNK_VALUES, len(sent)), sent.dtype)
            for start in range(0, len(sent), CHUNK_VALUES):
                is_whole = len(buffer) == len(sent)
                for span in spans if is_whole else spans_within(spans, start, start + CHUNK_VALUES):
                    stop = span.start + span.count
                    out = buffer[span.start - start : stop - start]
                    subtract(self.file.read(span), sent[span.start : stop], out)
                yield number, start, buffer[: len(sent) - start]


def parse_number(text: str | None) -> float:
    """Returns NaN for text that is not a number."""
    try:
        return float(text or "")
    except ValueError:
        return math.nan
