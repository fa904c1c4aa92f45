"""Finds the next computation and the initial state in whatever the user hands the compiler."""

import contextlib
import dataclasses
import inspect
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from fedbeam.compiler.federated import computation_pb2, tff
from fedbeam.compiler.user_code import user_code
from fedbeam.errors import PlanError

MapReduceForm = tff.backends.mapreduce.MapReduceForm
DistributeAggregateForm = tff.backends.mapreduce.DistributeAggregateForm

_ACCEPTED = (
    "Give a LearningProcess, an IterativeProcess, an (initialize, next) pair, a (form, initial "
    "state) pair, or a function of no arguments that returns one of these."
)


@dataclasses.dataclass(frozen=True)
class Process:
    next: Any  # A computation, a MapReduceForm or a DistributeAggregateForm.
    initial: Any  # An initialize computation, or the state itself.


def as_process(source: Any) -> Process:
    if hasattr(source, "initialize") and hasattr(source, "next") and not inspect.isclass(source):
        source = source.initialize, source.next
    if isinstance(source, tuple | list) and len(source) == 2:
        return _from_pair(*map(deserialized, source))
    if _is_next(deserialized(source)):
        raise PlanError(f"A {type(source).__name__} alone has no initial state. {_ACCEPTED}")
    if callable(source) and not isinstance(source, tf.Module):  # A Keras model is callable too.
        return as_process(_call(source))
    raise PlanError(f"A {type(source).__name__} cannot be compiled. {_ACCEPTED}")


def deserialized(value: Any) -> Any:
    """The computation that a message or its bytes hold. Any other value stays as it is."""
    message = value
    if isinstance(value, bytes):
        with contextlib.suppress(DecodeError):
            message = computation_pb2.Computation.FromString(value)
    if isinstance(message, computation_pb2.Computation) and message.type.HasField("function"):
        return tff.framework.deserialize_computation(message)
    return value


def _from_pair(first: Any, second: Any) -> Process:
    if isinstance(first, MapReduceForm | DistributeAggregateForm):
        return Process(next=first, initial=second)
    if _is_next(second):
        return Process(next=second, initial=first)
    if _is_next(first) and first.type_signature.parameter is not None:
        return Process(next=first, initial=second)
    raise PlanError(
        f"The pair ({type(first).__name__}, {type(second).__name__}) holds no next computation, "
        f"whole or serialized. {_ACCEPTED}"
    )


def _is_next(value: Any) -> bool:
    return isinstance(value, tff.Computation | MapReduceForm | DistributeAggregateForm)


def _call(function: Any) -> Any:
    name = getattr(function, "__name__", type(function).__name__)
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        raise PlanError(f"The function {name} needs arguments. {_ACCEPTED}") from None
    with user_code(f"The function {name}"):
        return function()
