"""Stand-ins for custom ops that call back into Python. Imports TensorFlow.

The ops in this file write appended checkpoints, in which a device saves one tensor at a time.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fedbeam import checkpoints
from fedbeam.checkpoints.table import CHUNK_OFFSET
from fedbeam.engine.graphs.graph import bodies, string_constant
from fedbeam.protos.graphs_pb2 import GraphDef, NodeDef
from fedbeam.protos.tensors_pb2 import DT_STRING

APPENDING_OPS = frozenset({"AppendSlices", "MergeAppendedSlices", "DeleteFile"})


def callback(
    name: str,
    function: Callable,
    inputs: Sequence[str],
    input_types: Sequence[int],
    output_types: Sequence[int] = (),
) -> NodeDef:
    """Returns a node that calls the function with NumPy arrays, or bytes for a scalar string."""
    node = NodeDef(name=name, op="PyFunc", input=inputs)
    node.attr["token"].s = _registered(function).get_attr("token")
    node.attr["Tin"].list.type.extend(input_types)
    node.attr["Tout"].list.SetInParent()
    node.attr["Tout"].list.type.extend(output_types)
    return node


@functools.cache
def _registered(function: Callable) -> Any:
    """Returns an op that calls the function. TensorFlow knows it only while that op lives."""
    with tf.Graph().as_default():
        return tf.numpy_function(function, [], tf.string).op


def replace_appending_ops(definition: GraphDef) -> None:
    """Rewrites the graph so that stock TensorFlow runs its `APPENDING_OPS`."""
    for function, nodes in bodies(definition):
        output = "" if function is None else ":output:0"
        for node in [node for node in nodes if node.op in APPENDING_OPS]:
            if node.op != "AppendSlices":
                action = _delete if node.op == "DeleteFile" else _merge
                node.CopyFrom(callback(node.name, action, node.input, [DT_STRING]))
                continue
            path, *rest = node.input
            suffix = string_constant(f"{node.name}/suffix", [f".chunk-{len(nodes)}"], [])
            chunk = NodeDef(name=f"{node.name}/chunk", op="Add", input=[path, suffix.name + output])
            chunk.attr["T"].type = DT_STRING
            chunk_path = chunk.name + (output and ":z:0")
            save = NodeDef(name=f"{node.name}/save", op="SaveSlices", input=[chunk_path, *rest])
            save.attr["T"].CopyFrom(node.attr["T"])
            nodes.extend([suffix, chunk, save])
            inputs = [path, chunk_path, f"^{save.name}"]
            node.CopyFrom(callback(node.name, _append, inputs, [DT_STRING, DT_STRING]))


def _append(path: bytes, chunk: bytes) -> None:
    start = tf.io.gfile.stat(path).length if tf.io.gfile.exists(path) else 0
    _add(path, _take(chunk) + CHUNK_OFFSET.pack(start))


def _merge(path: bytes) -> None:
    _add(path, checkpoints.encode(checkpoints.decode(_take(path))))


def _delete(path: bytes) -> None:
    with contextlib.suppress(tf.errors.NotFoundError):
        tf.io.gfile.remove(path)


def _take(path: bytes) -> bytes:
    with tf.io.gfile.GFile(path, "rb") as file:
        content = file.read()
    _delete(path)
    return content


def _add(path: bytes, content: bytes) -> None:
    with tf.io.gfile.GFile(path, "ab") as file:
        file.write(content)
