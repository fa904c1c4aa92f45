"""Values that a round will produce, and the structures that hold them."""

import asyncio
import collections
import concurrent.futures
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.checkpoints import Tensors
from fedbeam.compiler.federated import tff
from fedbeam.compiler.values import METRICS, STATE, from_tensors, leaves, unplaced

Savepoint = concurrent.futures.Future[Tensors]
_Struct = tff.structure.Struct


class RoundValue(tff.program.MaterializableValueReference):
    """One tensor of a round's savepoint."""

    def __init__(self, savepoint: Savepoint, name: str, tensor_type: tff.TensorType) -> None:
        self._savepoint, self._name, self._type = savepoint, name, tensor_type

    @property
    def type_signature(self) -> tff.TensorType:
        return self._type

    async def get_value(self) -> Any:
        if not self._savepoint.done():
            # Shielded, or one waiter's timeout would cancel the round for all.
            await asyncio.shield(asyncio.wrap_future(self._savepoint))
        return self.wait()

    def wait(self) -> Any:
        value = from_tensors(self._savepoint.result(), self._type, self._name)
        return value.copy() if isinstance(value, np.ndarray) else value


def lazy_result(savepoint: Savepoint, signature: tff.FunctionType) -> Any:
    """Returns references to the state and metrics, in the computation's own containers."""
    result_type = unplaced(signature.result)
    holders = {STATE: savepoint, METRICS: _metrics_of(savepoint)}
    flat = [
        RoundValue(holders[prefix], name, leaf)
        for part, prefix in zip(result_type, (STATE, METRICS), strict=True)
        for name, leaf in leaves(part, prefix)
    ]
    packed = tff.structure.pack_sequence_as(result_type, flat)
    result = tff.types.type_to_py_container(packed, result_type)
    return _without_structs(tuple(result) if isinstance(result, _Struct) else result)


def wait_for_rounds(value: Any) -> Any:
    """Returns the value with each `RoundValue` materialized, after waiting for its round."""
    return _map(lambda leaf: leaf.wait() if isinstance(leaf, RoundValue) else leaf, value)


def capture(value: Any, wait: Callable[[concurrent.futures.Future], Any]) -> Callable[[], Any]:
    """Takes a snapshot of the value, and returns a function that materializes it on any thread."""

    def getter(leaf: Any) -> Callable[[], Any]:
        if isinstance(leaf, RoundValue):
            return leaf.wait
        if not isinstance(leaf, tff.program.MaterializableValueReference):
            kept = leaf.copy() if isinstance(leaf, np.ndarray) else leaf
            return lambda: kept
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return lambda: asyncio.run(leaf.get_value())
        # Another context's reference may be a task that only the caller's loop can finish.
        future = asyncio.run_coroutine_threadsafe(leaf.get_value(), loop)
        return lambda: wait(future)

    getters = _map(getter, value)
    return lambda: _map(lambda get: get(), getters)


def _metrics_of(savepoint: Savepoint) -> Savepoint:
    """Returns a copy of the metrics, so that keeping them does not keep the model too."""
    metrics: Savepoint = concurrent.futures.Future()

    def settle(done: Savepoint) -> None:
        error = done.exception()
        if error is not None:
            metrics.set_exception(error)
        else:
            tensors = done.result().items()
            metrics.set_result({n: t.copy() for n, t in tensors if n.startswith(METRICS)})

    savepoint.add_done_callback(settle)
    return metrics


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, _Struct):
        return _Struct([(n, _map(function, v)) for n, v in tff.structure.iter_elements(value)])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_map(function, vars(value)))
    if tf.nest.is_nested(value):
        return tf.nest.map_structure(lambda leaf: _map(function, leaf), value)
    return function(value)


def _without_structs(value: Any) -> Any:
    """Returns the value without TFF's Structs, which its release managers do not look inside."""
    if isinstance(value, _Struct):
        fields = [(n, _without_structs(v)) for n, v in tff.structure.iter_elements(value)]
        named = fields and all(name for name, _ in fields)
        return collections.OrderedDict(fields) if named else tuple(v for _, v in fields)
    return tf.nest.map_structure(_without_structs, value) if tf.nest.is_nested(value) else value
