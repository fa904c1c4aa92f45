"""The server step of a model run: an optimizer that takes the aggregate as its negative gradient.

A savepoint holds the learned weights in float32 or float64 under `model_weights/`, the other
tensors under `fixed/`, and the optimizer's moments under `m/` and `v/`.
"""

import dataclasses
import fnmatch
import math
from collections.abc import Sequence

import numpy as np

from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.checkpoints.tensors import sum_of_squares
from fedbeam.compression import Buffer
from fedbeam.engine.aggregators import Aggregate
from fedbeam.engine.models.model import CHUNK_VALUES, Model
from fedbeam.engine.server_step import StartingState, State, StepResult
from fedbeam.errors import RoundError
from fedbeam.formats import safetensors
from fedbeam.privacy.seeds import Seed

_WEIGHTS, _FIXED = "model_weights/", "fixed/"


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """SGD with momentum, or Adam, Yogi or Adagrad as in Reddi et al. (2021), as a `ServerStep`."""

    model: Model
    name: str
    learning_rate: float
    momentum: float
    beta1: float
    beta2: float
    tau: float
    buffers: Sequence[str]
    """Patterns for the names of running statistics, which take the aggregate as it is."""

    replayable = True
    keeps_seed_in_state = False

    def start(self, tensors: Tensors) -> Buffer:
        """Returns the first savepoint."""
        savepoint, new = safetensors.allocate(self._state_specs())
        for name, tensor in tensors.items():
            new[self._key(new, name)][...] = tensor
        return savepoint

    def apply(self, state: StartingState, aggregate: Aggregate, seed: Seed) -> StepResult:
        old = safetensors.decode(state.savepoint).tensors()
        savepoint, new = safetensors.allocate(self._state_specs())
        for name in self.model.fixed:
            new[_FIXED + name][...] = old[_FIXED + name]
        squares = 0.0
        with np.errstate(all="ignore"):
            for name, delta in aggregate.totals.items():
                keys = [key for key in (_WEIGHTS + name, f"m/{name}", f"v/{name}") if key in new]
                for start in range(0, len(delta), CHUNK_VALUES):
                    part = slice(start, start + CHUNK_VALUES)
                    before = [old[key].reshape(-1)[part] for key in keys]
                    after = self._step(name, delta[part], *before)
                    self._require_finite(name, after)
                    for key, values in zip(keys, after, strict=True):
                        new[key].reshape(-1)[part] = values
                    squares += sum_of_squares(after[0] - before[0])
        moved = math.sqrt(squares) if math.isfinite(squares) else None
        return StepResult(savepoint, aggregate.metrics, moved)

    def prepare(self, savepoint: Buffer, seed: Seed) -> State:
        return State(savepoint, self.export(savepoint))

    def export(self, savepoint: Buffer) -> Buffer:
        """Returns the model as a file with its own names, dtypes and metadata."""
        state = safetensors.decode(savepoint).tensors()
        file, tensors = safetensors.allocate(self.model.specs, self.model.metadata)
        for name, tensor in tensors.items():
            tensor[...] = state[self._key(state, name)]
        return file

    def versions(self) -> dict[str, str]:
        return {}

    def warm_up(self) -> None:
        pass

    def _step(self, name: str, d: np.ndarray, x: np.ndarray, *moments: np.ndarray) -> list:
        """Returns the new weights and moments."""
        if self._is_buffer(name):
            x = _plus(x, d)
            return [np.where(x < 0, 0, x) if name.lower().endswith(("var", "variance")) else x]
        if self.name == "sgd":
            m = self.momentum * moments[0] + d if moments else d
            return [_plus(x, self.learning_rate * m), *([m] if moments else [])]
        m, v, squared = self.beta1 * moments[0] + (1 - self.beta1) * d, moments[1], d * d
        if self.name == "adam":
            v = self.beta2 * v + (1 - self.beta2) * squared
        elif self.name == "yogi":
            v = v - (1 - self.beta2) * squared * np.sign(v - squared)
        else:
            v = v + squared
        return [_plus(x, self.learning_rate * m / (np.sqrt(v) + self.tau)), m, v]

    def _state_specs(self) -> dict[str, TensorSpec]:
        moments = ["m/", "v/"] if self.name != "sgd" else ["m/"] if self.momentum else []
        specs = {_FIXED + name: self.model.specs[name] for name in self.model.fixed}
        for vector in self.model.vectors:
            for spec in vector.specs:
                for prefix in [_WEIGHTS, *([] if self._is_buffer(spec.name) else moments)]:
                    specs[prefix + spec.name] = dataclasses.replace(spec, dtype=vector.dtype)
        return specs

    def _is_buffer(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.buffers)

    def _require_finite(self, name: str, values: list[np.ndarray]) -> None:
        dtype = self.model.specs[name].dtype
        as_sent = values[0].astype(dtype, copy=False)
        if not all(np.isfinite(each).all() for each in (as_sent, *values[1:])):
            raise RoundError(
                f"The server step took {name} beyond the range of {dtype}. Find the uploads that "
                "stand out and run the round again with --exclude, or give `fedbeam configure` a "
                "--clip or a lower --learning-rate."
            )

    @staticmethod
    def _key(state: Tensors, name: str) -> str:
        return _FIXED + name if _FIXED + name in state else _WEIGHTS + name


def _plus(x: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Returns x + step, written so that -0.0 plus 0.0 stays -0.0 and a frozen weight is intact."""
    return x - (0 - step)
