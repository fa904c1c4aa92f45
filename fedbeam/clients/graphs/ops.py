"""Stand-ins, in stock TensorFlow, for the two custom ops by which a client graph gets its data."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.engine.graphs.rewrites import rename_output
from fedbeam.protos import plan_pb2, tensors_pb2
from fedbeam.protos.graphs_pb2 import FunctionDef, GraphDef, NodeDef

EXTERNAL_DATASET = "ExternalDataset"
SLICES_COLLECTION = "internal:/federated_select"

Datasets = Callable[[plan_pb2.ExampleSelector], Sequence[bytes]]

_STRING, _INT32 = tensors_pb2.DT_STRING, tensors_pb2.DT_INT32
_served: dict[bytes, Datasets] = {}


@contextlib.contextmanager
def serving(datasets: Datasets) -> Iterator[str]:
    """Yields the token for which, as on a device, the graph's dataset ops read these datasets."""
    token = secrets.token_hex(8)
    failures: list[Exception] = []

    def guarded(selector: plan_pb2.ExampleSelector) -> Sequence[bytes]:
        try:
            return datasets(selector)
        except Exception as error:
            failures.append(error)
            raise

    _served[token.encode()] = guarded
    try:
        yield token
    except Exception:
        if failures:  # TensorFlow has turned it into an error of its own.
            raise failures[0] from None
        raise
    finally:
        del _served[token.encode()]


def replace_custom_ops(definition: GraphDef) -> None:
    scopes: list[Any] = [definition, *definition.library.function]
    for scope in scopes:
        in_function = isinstance(scope, FunctionDef)
        nodes = scope.node_def if in_function else scope.node
        for node in list(nodes):
            if node.op == EXTERNAL_DATASET:
                nodes.append(_callback(f"{node.name}/read", node, _read, (_STRING, _STRING)))
                node.CopyFrom(
                    _slices_of(node, nodes[-1].name + (":output:0" if in_function else ""))
                )
            elif node.op == "MakeSlicesSelectorExampleSelector":
                node.CopyFrom(_callback(node.name, node, _select, (_STRING, _INT32)))
                if in_function:
                    rename_output(scope, node.name)


def _read(token: bytes, selector: bytes) -> np.ndarray:
    return np.array(_served[token](plan_pb2.ExampleSelector.FromString(selector)), object)


def _select(served_at_id: bytes, keys: np.ndarray) -> np.ndarray:
    criteria = plan_pb2.SlicesSelector(served_at_id=served_at_id.decode(), keys=keys.ravel())
    selector = plan_pb2.ExampleSelector(collection_uri=SLICES_COLLECTION)
    selector.criteria.Pack(criteria)
    return np.array(selector.SerializeToString(), object)


def _callback(name: str, like: NodeDef, function: Callable, types: Sequence[int]) -> NodeDef:
    node = NodeDef(name=name, op="PyFunc", input=like.input)
    node.attr["token"].s = _registered(function).get_attr("token")
    node.attr["Tin"].list.type.extend(types)
    node.attr["Tout"].list.type.append(_STRING)
    return node


@functools.cache
def _registered(function: Callable) -> Any:
    """Returns an op that calls the function. TensorFlow knows it only while that op lives."""
    with tf.Graph().as_default():
        return tf.numpy_function(function, [], tf.string).op


def _slices_of(node: NodeDef, examples: str) -> NodeDef:
    dataset = tf.compat.v1.NodeDef(name=node.name, op="TensorSliceDataset", input=[examples])
    dataset.attr["Toutput_types"].list.type.append(_STRING)
    dataset.attr["output_shapes"].list.shape.add()
    return NodeDef.FromString(dataset.SerializeToString())
