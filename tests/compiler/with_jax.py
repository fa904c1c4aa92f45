"""Regression by gradient descent with momentum, written in JAX."""

import collections
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

import fedbeam
from fedbeam import checkpoints
from fedbeam.compiler.federated import tff
from tests.compiler import learning, reference
from tests.simulation.records import write_clients

Fields = collections.OrderedDict
ROWS = 16
# No field is in alphabetical order, which is the one that JAX gives a dict.
WEIGHTS = tff.to_type(Fields(w=tff.TensorType(np.float32, [4, 1]), b=np.float32))
STATE = tff.to_type(Fields(weights=WEIGHTS, momentum=WEIGHTS, age=np.int32))
BATCH = tff.to_type(
    Fields(
        y=tff.TensorType(np.float32, [ROWS, 1]),
        x=tff.TensorType(np.float32, [ROWS, 4]),
        count=np.float32,
    )
)


def start():
    weights = Fields(w=jax.random.normal(jax.random.PRNGKey(1), (4, 1)), b=jnp.float32(0.5))
    zeros = Fields(w=jnp.zeros((4, 1)), b=jnp.float32(0))
    return Fields(weights=weights, momentum=zeros, age=jnp.int32(0))


def train(weights, batch):
    def loss(w, b):
        errors = (jnp.tanh(batch["x"] @ w + b) - batch["y"])[:, 0] ** 2
        return jnp.where(jnp.arange(ROWS) < batch["count"], errors, 0).sum() / batch["count"]

    def step(_, pair):
        return tuple(
            old - 0.1 * g for old, g in zip(pair, jax.grad(loss, (0, 1))(*pair), strict=True)
        )

    w, b = jax.lax.fori_loop(0, 3, step, (weights["w"], weights["b"]))
    return Fields(delta=Fields(w=w - weights["w"], b=b - weights["b"]), loss=loss(w, b))


def update(state, delta):
    momentum = Fields((k, 0.9 * state["momentum"][k] + delta[k]) for k in ("w", "b"))
    weights = Fields((k, state["weights"][k] + momentum[k]) for k in ("w", "b"))
    return Fields(weights=weights, momentum=momentum, age=state["age"] + 1)


def padded(x, y):
    """JAX needs fixed shapes, so a client's rows are padded to one batch."""
    rows = tf.shape(x)[0]
    x, y = (tf.pad(each, [[0, ROWS - rows], [0, 0]]) for each in (x, y))
    x, y = tf.ensure_shape(x, [ROWS, 4]), tf.ensure_shape(y, [ROWS, 1])
    return Fields(y=y, x=x, count=tf.cast(rows, tf.float32))


@tff.tensorflow.computation(tff.SequenceType(np.str_))
def read(examples):
    features = {
        "x": tf.io.FixedLenFeature([4], tf.float32),
        "y": tf.io.FixedLenFeature([1], tf.float32),
    }
    return padded(**tf.io.parse_example(examples.batch(ROWS).get_single_element(), features))


def process():
    initialize = tff.federated_computation(
        lambda: tff.federated_eval(tff.jax.computation(start), tff.SERVER)
    )

    @tff.federated_computation(
        tff.FederatedType(STATE, tff.SERVER),
        tff.FederatedType(read.type_signature.parameter, tff.CLIENTS),
    )
    def next_round(state, data):
        batches, weights = tff.federated_map(read, data), tff.federated_broadcast(state.weights)
        trained = tff.federated_map(tff.jax.computation(train, WEIGHTS, BATCH), (weights, batches))
        mean = tff.federated_mean(trained, batches["count"])
        state = tff.federated_map(tff.jax.computation(update, STATE, WEIGHTS), (state, mean.delta))
        return state, Fields(loss=mean.loss)

    return initialize, next_round


def in_jax(rounds):
    """Yields each round's state and metrics, as a savepoint's tensors."""
    state, jitted = start(), jax.jit(train)
    for clients in rounds:
        rows = ({k: np.float32([e[k] for e in own]) for k in "xy"} for own in clients.values())
        batches = [tf.nest.map_structure(np.asarray, padded(**each)) for each in rows]
        counts = [batch["count"] for batch in batches]
        mean = jax.tree_util.tree_map(
            lambda *values, counts=counts: np.average(values, 0, counts),
            *(jitted(state["weights"], batch) for batch in batches),
        )
        state = update(state, mean["delta"])
        tensors = {f"server/{p}/{k}": state[p][k] for p in ("weights", "momentum") for k in "wb"}
        tensors |= {"server/age": state["age"], "metrics/loss": mean["loss"]}
        yield {name: np.asarray(value) for name, value in tensors.items()}


if __name__ == "__main__":
    folder = pathlib.Path(__file__).parents[1] / "data" / "jax"
    first = reference.three_rounds(learning.regression_examples)[:1]
    fedbeam.compile_plan(process, out=folder)
    write_clients(folder / "clients", first[0])
    (folder / "expected.ckpt").write_bytes(checkpoints.encode(next(in_jax(first))))
