"""Stand-ins, in stock TensorFlow, for the custom ops of a client graph."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from fedbeam.engine.graphs.callbacks import callback, replace_appending_ops
from fedbeam.engine.graphs.graph import bodies
from fedbeam.engine.graphs.rewrites import rename_output
from fedbeam.protos import plan_pb2, tensors_pb2
from fedbeam.protos.graphs_pb2 import GraphDef, NodeDef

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
    replace_appending_ops(definition)
    for function, nodes in bodies(definition):
        for node in list(nodes):
            if node.op == EXTERNAL_DATASET:
                name = f"{node.name}/read"
                nodes.append(callback(name, _read, node.input, [_STRING, _STRING], [_STRING]))
                node.CopyFrom(_slices_of(node, name if function is None else f"{name}:output:0"))
            elif node.op == "MakeSlicesSelectorExampleSelector":
                node.CopyFrom(
                    callback(node.name, _select, node.input, [_STRING, _INT32], [_STRING])
                )
                if function is not None:
                    rename_output(function, node.name)


def _read(token: bytes, selector: bytes) -> np.ndarray:
    return np.array(_served[token](plan_pb2.ExampleSelector.FromString(selector)), object)


def _select(served_at_id: bytes, keys: np.ndarray) -> np.ndarray:
    criteria = plan_pb2.SlicesSelector(served_at_id=served_at_id.decode(), keys=keys.ravel())
    selector = plan_pb2.ExampleSelector(collection_uri=SLICES_COLLECTION)
    selector.criteria.Pack(criteria)
    return np.array(selector.SerializeToString(), object)


def _slices_of(node: NodeDef, examples: str) -> NodeDef:
    dataset = tf.compat.v1.NodeDef(name=node.name, op="TensorSliceDataset", input=[examples])
    dataset.attr["Toutput_types"].list.type.append(_STRING)
    dataset.attr["output_shapes"].list.shape.add()
    return NodeDef.FromString(dataset.SerializeToString())
