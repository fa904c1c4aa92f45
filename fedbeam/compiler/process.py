"""Finds the next computation and the initial state in whatever the user hands the compiler."""

import contextlib
import inspect
import secrets
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from fedbeam.compiler.checks import check_initialize, check_one_shot, is_one_shot, refusing
from fedbeam.compiler.federated import computation_pb2, temporary_runtime, tff
from fedbeam.compiler.graphs import as_local, evaluate
from fedbeam.compiler.values import STATE, tensor_specs, to_tensors, unplaced
from fedbeam.compiler.xla import without_jax
from fedbeam.engine.graphs.graph import Graph
from fedbeam.errors import PlanError
from fedbeam.user_code import running_user_code

MapReduceForm = tff.backends.mapreduce.MapReduceForm
DistributeAggregateForm = tff.backends.mapreduce.DistributeAggregateForm

_ACCEPTED = (
    "Give a LearningProcess, an IterativeProcess, an (initialize, next) pair, a (form, initial "
    "state) pair, a computation of client data alone, or a function of no arguments that returns "
    "one of these."
)


def next_and_initial(source: Any) -> tuple[Any, Any]:
    """Returns next, as a computation or a form, and initialize or else the initial state itself."""
    if hasattr(source, "initialize") and hasattr(source, "next") and not inspect.isclass(source):
        source = source.initialize, source.next
    if isinstance(source, tuple | list) and len(source) == 2:
        return _from_pair(*map(deserialized, source))
    if is_one_shot(deserialized(source)):
        return with_empty_state(deserialized(source)), ()
    if _is_next(deserialized(source)):
        raise PlanError(f"A {type(source).__name__} alone has no initial state. {_ACCEPTED}")
    if callable(source) and not isinstance(source, tf.Module):  # A Keras model is callable too.
        return next_and_initial(_call(source))
    raise PlanError(f"A {type(source).__name__} cannot be compiled. {_ACCEPTED}")


def deserialized(value: Any) -> Any:
    """Returns the computation that a message or its bytes hold, or any other value as it is."""
    message = value
    if isinstance(value, bytes):
        with contextlib.suppress(DecodeError):
            message = computation_pb2.Computation.FromString(value)
    if isinstance(message, computation_pb2.Computation) and message.type.HasField("function"):
        return tff.framework.deserialize_computation(message)
    return value


def with_empty_state(one_shot: tff.Computation) -> tff.Computation:
    """Returns a next computation whose metrics are the result of a computation of client data."""
    check_one_shot(one_shot)
    data_type = one_shot.type_signature.parameter

    @tff.federated_computation(tff.FederatedType((), tff.SERVER), data_type)
    def next_round(state: tff.Value, data: tff.Value) -> tuple[tff.Value, tff.Value]:
        return state, one_shot(data)

    return next_round


def _from_pair(first: Any, second: Any) -> tuple[Any, Any]:
    if isinstance(first, MapReduceForm | DistributeAggregateForm):
        return first, second
    if _is_next(second):
        return second, first
    if _is_next(first) and first.type_signature.parameter is not None:
        return first, second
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
    with temporary_runtime(), running_user_code(f"The function {name}", PlanError):
        return function()


def standard_next(computation: tff.Computation, preprocess: tff.Computation | None) -> Any:
    """Returns next as TFF's compiler takes it, with each argument and result one placed value.

    The preprocessing, if any, is composed in front.
    """
    signature = computation.type_signature
    state_type, data_type = signature.parameter
    if preprocess is None and _is_standard(signature):
        return computation
    raw_type = preprocess.type_signature.parameter if preprocess else unplaced(data_type)

    @tff.federated_computation(
        tff.FederatedType(unplaced(state_type), tff.SERVER),
        tff.FederatedType(raw_type, tff.CLIENTS),
    )
    def standard(state: tff.Value, data: tff.Value) -> tuple[tff.Value, tff.Value]:
        if preprocess:
            data = tff.federated_map(preprocess, data)
        result = computation(_unzipped(state, state_type), _unzipped(data, data_type))
        return _zipped(result[0]), _zipped(result[1])

    return standard


def _is_standard(signature: tff.FunctionType) -> bool:
    return isinstance(signature.result, tff.StructType) and all(
        isinstance(part, tff.FederatedType) for part in [*signature.parameter, *signature.result]
    )


def _unzipped(value: tff.Value, wanted: tff.Type) -> Any:
    if not isinstance(wanted, tff.StructType):
        return value
    fields = enumerate(tff.structure.iter_elements(wanted))
    return tff.structure.Struct(
        [(name, _unzipped(value[index], field)) for index, (name, field) in fields]
    )


def _zipped(value: tff.Value) -> tff.Value:
    found = value.type_signature
    if isinstance(found, tff.FederatedType):
        return value
    if not len(found):
        return tff.federated_value((), tff.SERVER)
    fields = enumerate(tff.structure.iter_elements(found))
    return tff.federated_zip(
        tff.structure.Struct([(name, _zipped(value[index])) for index, (name, _) in fields])
    )


def initial_tensors(initial: Any, state_type: tff.Type) -> dict[str, np.ndarray]:
    """Returns the first savepoint's tensors, from an initialize computation or the state itself."""
    if not isinstance(initial, tff.Computation):
        return to_tensors(initial, state_type)
    check_initialize(initial, state_type)
    with refusing("initialize failed", "Check that it runs, and does so at the server alone."):
        values = evaluate(_with_secret_seeds(as_local(without_jax(initial))))
    return dict(zip(tensor_specs(state_type, STATE), values, strict=True))


def _with_secret_seeds(initialize: tff.Computation) -> tff.Computation:
    """Returns the computation with a secret added to each seed that it reads off the clock.

    That is DP-FTRL's default, and whoever guesses it can subtract the noise. The graph is changed,
    not its result, because the initial state already holds noise.
    """
    message = tff.framework.serialize_computation(initialize)
    graph = tf.compat.v1.GraphDef.FromString(message.tensorflow.graph_def.value)
    bodies = [(each.node_def, each.signature.input_arg) for each in graph.library.function]
    bodies.insert(0, (graph.node, []))
    for position, (body, arguments) in enumerate(bodies):
        inputs = [tf.compat.v1.NodeDef(name=argument.name) for argument in arguments]
        unchanged = Graph(tf.compat.v1.GraphDef(node=[*inputs, *body]))
        for seed in [node for node in body if _is_clock_seed(node, unchanged)]:
            _add_secret(body, seed, in_function=position > 0)
    message.tensorflow.graph_def.Pack(graph)
    return tff.framework.deserialize_computation(message)


def _is_clock_seed(node: tf.compat.v1.NodeDef, graph: Graph) -> bool:
    """Whether this casts a pair of numbers, both read off the clock, to int64."""
    if node.op != "Cast" or node.attr["DstT"].type != tf.int64.as_datatype_enum:
        return False
    pair = graph.node(node.input[0])
    if pair.op != "Pack" or pair.attr["N"].i != 2:
        return False
    halves = [{each.op for each in graph.dependencies([half])} for half in pair.input[:2]]
    return all({"Floor", "Timestamp"} <= ops for ops in halves)


def _add_secret(body: Any, seed: tf.compat.v1.NodeDef, in_function: bool) -> None:
    def edge(node: tf.compat.v1.NodeDef, output: str) -> str:
        return f"{node.name}:{output}:0" if in_function else node.name

    # The clock stays in the sum, so two calls of one function still get different seeds.
    int64 = tf.compat.v1.AttrValue(type=tf.int64.as_datatype_enum)
    clock = body.add()
    clock.CopyFrom(seed)
    clock.name = f"{seed.name}/clock"
    value = tf.make_tensor_proto([secrets.randbits(62), secrets.randbits(62)], tf.int64)
    secret = body.add(
        name=f"{seed.name}/secret",
        op="Const",
        attr={"dtype": int64, "value": tf.compat.v1.AttrValue(tensor=value)},
    )
    terms = [edge(clock, "y"), edge(secret, "output")]
    total = body.add(name=f"{seed.name}/sum", op="AddV2", input=terms, attr={"T": int64})
    seed.input[0] = edge(total, "z")
    seed.attr["SrcT"].CopyFrom(int64)
