"""Metrics as strict JSON."""

import json
import math
from typing import Any

from fedbeam.checkpoints import Tensors


def encode_metrics(metrics: Tensors) -> bytes:
    plain = {name: _plain(value.tolist()) for name, value in metrics.items()}
    return json.dumps(plain, indent=1, sort_keys=True, allow_nan=False).encode() + b"\n"


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # NaN, Infinity or -Infinity, as a string.
    return value
