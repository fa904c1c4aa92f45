"""Prints a digest of each result of graphs whose bits oneDNN or a thread pool would change.

Usage: python -m tests.compat.graphs [onednn]
"""

import hashlib
import json
import sys

import numpy as np
import tensorflow as tf

from fedbeam.clients.graphs.reuse import for_many_clients
from fedbeam.engine.graphs.runtime import GraphSession
from fedbeam.protos.graphs_pb2 import GraphDef

SHAPE = (96, 800)


def image(x):
    return tf.reshape(x, [2, 40, 40, 24])


def convolve(x):
    kernel = tf.reshape(x[:6, :720], [3, 3, 24, 20])
    padded = tf.pad(image(x), [[0, 0], [1, 1], [1, 1], [0, 0]])
    return tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(padded, kernel, 1, "VALID"), x[0, :20]))


def dense(x):
    return tf.nn.relu(tf.nn.bias_add(x @ tf.transpose(x * 0.3), x[0, :96]))


def gradient(function):
    return lambda x: tf.gradients(tf.reduce_sum(function(x) ** 2), x)[0]


OPS = {
    "matmul": lambda x: tf.matmul(x, x, transpose_b=True),
    "vector": lambda x: x[:1] @ tf.transpose(x),
    "batch_matmul": lambda x: tf.matmul(image(x), image(x), adjoint_a=True),
    "einsum": lambda x: tf.einsum("ij,kj->ik", x, x),
    "softmax": tf.nn.softmax,
    "dense": dense,
    "dense_gradient": gradient(dense),
    "convolution": convolve,
    "convolution_gradient": gradient(convolve),
    "pool": lambda x: tf.nn.avg_pool2d(image(x), 5, 1, "SAME"),
    "batch_norm": lambda x: tf.compat.v1.nn.fused_batch_norm(image(x), x[0, :24], x[1, :24])[0],
    "swish": lambda x: x * tf.sigmoid(x),
    "sum": lambda x: tf.reduce_sum(tf.tile(x, [20, 1])),
    "subnormals": lambda x: tf.tile(x, [20, 1]) * 1e-30 * x[0, 0] * 1e-10,
}


def in_dataset(function, x):
    datasets = tf.data.Dataset.from_tensors(x)
    return datasets.reduce(0.0, lambda _, each: tf.reshape(function(each), [-1]))


PLACES = {
    "graph": lambda function, x: function(x),
    "function": lambda function, x: tf.function(function, autograph=False)(x),
    "conditional": lambda function, x: tf.cond(x[0, 0] < 9, lambda: function(x), lambda: x),
    "loop": lambda function, x: tf.map_fn(function, x[None]),
    "client": in_dataset,
}


def digests(onednn):
    value = np.random.default_rng(0).normal(size=SHAPE).astype("f4")
    found = {}
    for place, put in PLACES.items():
        with tf.Graph().as_default() as graph:
            x = tf.compat.v1.placeholder(tf.float32, SHAPE)
            outputs = {f"{op} in {place}": put(function, x).name for op, function in OPS.items()}
        definition = GraphDef.FromString(graph.as_graph_def().SerializeToString())
        if place == "client":
            definition = for_many_clients(definition)
        session = GraphSession(definition, onednn=onednn)
        results = session.run([], {x.name: value}, list(outputs.values()))
        for name, result in zip(outputs, results, strict=True):
            found[name] = hashlib.sha256(result.tobytes()).hexdigest()
    return found


if __name__ == "__main__":
    tf.constant(1.0) + 1  # The process's own work comes first, and makes its thread pools.
    print(json.dumps(digests(onednn="onednn" in sys.argv)))
