"""A Keras model of scikit-learn's handwritten digits, and those digits split over clients.

Only the functions that build a process import TensorFlow Federated, so the rest works without it.
"""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

CLIENTS = 50
PIXELS, CLASSES = 64, 10

Digits = tuple[np.ndarray, np.ndarray]  # Images and labels.


def keras_model() -> tf.keras.Model:
    layers = tf.keras.layers
    return tf.keras.Sequential(
        [tf.keras.Input([PIXELS]), layers.Dense(64, "relu"), layers.Dense(CLASSES)]
    )


def preprocess(examples: tf.data.Dataset) -> tf.data.Dataset:
    """From a client's serialized examples to two epochs of batches."""
    features = {
        "pixels": tf.io.FixedLenFeature([PIXELS], tf.float32),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }

    def parse(batch: tf.Tensor) -> collections.OrderedDict:
        parsed = tf.io.parse_example(batch, features)
        return collections.OrderedDict(x=parsed["pixels"], y=parsed["label"])

    return examples.repeat(2).batch(10).map(parse)


def model():
    """Returns the Keras model as TFF's `VariableModel`."""
    import tensorflow_federated as tff

    return tff.learning.models.from_keras_model(
        keras_model(),
        loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        input_spec=collections.OrderedDict(
            x=tf.TensorSpec([None, PIXELS], tf.float32), y=tf.TensorSpec([None], tf.int64)
        ),
        metrics=[tf.keras.metrics.SparseCategoricalAccuracy("accuracy")],
    )


def process():
    """Returns the `LearningProcess` that trains the model with FedAvg."""
    import tensorflow_federated as tff

    return tff.learning.algorithms.build_weighted_fed_avg(
        model,
        client_optimizer_fn=tff.learning.optimizers.build_sgdm(0.1),
        server_optimizer_fn=tff.learning.optimizers.build_sgdm(1.0, momentum=0.8),
    )


def evaluation():
    """Returns the `LearningProcess` that evaluates the model."""
    import tensorflow_federated as tff

    return tff.learning.algorithms.build_fed_eval(model)


def split() -> tuple[Digits, Digits]:
    """The training digits, and the fifth that is held out."""
    images, labels = load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.2, stratify=labels, random_state=0
    )
    return (train_images, train_labels), (test_images, test_labels)


def write_clients(folder: Path, digits: Digits, clients: int = CLIENTS) -> list[int]:
    """Deals the digits out unevenly, in number and in kind. Returns each client's count."""
    images, labels = digits
    random = np.random.default_rng(0)
    appetites = random.lognormal(sigma=0.6, size=(clients, 1))
    tastes = appetites * random.dirichlet([0.5] * CLASSES, clients)
    shares = tastes / tastes.sum(axis=0)
    owners = np.array([random.choice(clients, p=shares[:, label]) for label in labels])
    folder.mkdir(parents=True, exist_ok=True)
    for client in range(clients):
        with tf.io.TFRecordWriter(str(folder / f"writer-{client:02d}.tfrecord")) as writer:
            for index in np.flatnonzero(owners == client):
                writer.write(_example(images[index], labels[index]))
    return np.bincount(owners, minlength=clients).tolist()


def accuracy(weights: Sequence[np.ndarray], digits: Digits) -> float:
    images, labels = digits
    trained = keras_model()
    trained.set_weights(weights)
    return float(np.mean(np.argmax(trained(images), axis=1) == labels))


def _example(image: np.ndarray, label: int) -> bytes:
    example = tf.train.Example()
    example.features.feature["pixels"].float_list.value.extend(image)
    example.features.feature["label"].int64_list.value.append(label)
    return example.SerializeToString()
