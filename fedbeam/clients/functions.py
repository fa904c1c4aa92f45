"""Runs a user's training function: the model's file in, an upload out."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedbeam.checkpoints.tensors import is_float
from fedbeam.compression import Buffer
from fedbeam.engine.models.validation import EXAMPLES, ROUND
from fedbeam.errors import DataError
from fedbeam.formats import safetensors
from fedbeam.formats.weights import Structure, Weights, arrange, explain_missing, flatten
from fedbeam.runs.records import ClientConfig

Train = Callable[[Weights, dict[str, Any]], tuple]
"""Takes the weights and a config. Returns the new weights, the number of examples and metrics."""

_RETURN = "Return the weights, the number of examples and a dict of metrics"


def make_upload(
    train: Train, model: Buffer, run: ClientConfig, round: int, client: str, seed: int = 0
) -> Buffer:
    """Calls `train` on the model's file, and returns the upload, with the model's own dtypes.

    Raises:
        DataError: What `train` returned cannot be an upload. Its own errors pass through.
    """
    sent = safetensors.decode(model).tensors()
    drawn = hashlib.sha256(f"{seed}/{round}/{client!a}/train".encode()).digest()
    config = {**run.config, "round": round, "client": client}
    config["seed"] = int.from_bytes(drawn[:4]) >> 1  # Every framework takes 31 bits.
    result = train(arrange(sent, run.structure), config)
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise DataError(f"train returned a {type(result).__name__}. {_RETURN}")
    weights, examples, metrics = (*result, None)[:3]
    if not isinstance(metrics, Mapping | None):
        raise DataError(f"the metrics that train returned are no mapping. {_RETURN}")
    metadata = _as_text({**(metrics or {}), EXAMPLES: examples, ROUND: round})
    return safetensors.encode(_fit(weights, sent, run.structure), metadata)


def _fit(weights: Weights, sent: dict[str, np.ndarray], structure: Structure) -> dict:
    """Returns the learned tensors from `weights`, and the others as they were sent."""
    try:
        trained, returned = flatten(weights)
    except DataError as error:
        raise DataError(f"the weights that train returned are unusable: {error}") from None
    if isinstance(returned, list) and returned != structure:
        if len(trained) != len(sent):
            raise DataError(f"train returned {len(trained)} arrays; the model has {len(sent)}")
        trained = dict(zip(sent, trained.values(), strict=True))
    learned = [name for name, tensor in sent.items() if is_float(tensor.dtype)]
    for name in learned:
        if name not in trained:
            raise DataError(f"in what train returned, {explain_missing(name, learned, trained)}")
        if trained[name].shape != sent[name].shape:
            raise DataError(
                f"train returned {name} with the shape {trained[name].shape}; the model has "
                f"{sent[name].shape}"
            )
    with np.errstate(over="ignore"):  # The server rejects an infinity, and says so.
        return sent | {name: trained[name].astype(sent[name].dtype, copy=False) for name in learned}


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    """Returns those of the values that are single numbers, of any framework."""
    texts = {}
    for name, value in values.items():
        if not isinstance(value, str | bytes):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                number = float(value.item() if hasattr(value, "item") else value)
                texts[str(name)] = repr(number).removesuffix(".0")
    return texts
