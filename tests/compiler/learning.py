"""Learning processes over the corpus's regression data."""

import collections

import tensorflow as tf

from fedbeam.compiler.federated import tff

algorithms, optimizers = tff.learning.algorithms, tff.learning.optimizers
WIDTHS = (4, 3, 1)


def parser(widths=WIDTHS):
    features = {"x": widths[0], "y": widths[-1]}
    features = {key: tf.io.FixedLenFeature([size], tf.float32) for key, size in features.items()}

    def parse(batch):
        return collections.OrderedDict(sorted(tf.io.parse_example(batch, features).items()))

    return lambda examples: examples.batch(4).map(parse)


def model_fn(widths=WIDTHS):
    def build():
        layers = [tf.keras.layers.Dense(width, "tanh") for width in widths[1:-1]]
        model = tf.keras.Sequential(
            [tf.keras.Input([widths[0]]), *layers, tf.keras.layers.Dense(widths[-1])]
        )
        spec = collections.OrderedDict(
            x=tf.TensorSpec([None, widths[0]]), y=tf.TensorSpec([None, widths[-1]])
        )
        return tff.learning.models.from_keras_model(model, tf.keras.losses.MeanSquaredError(), spec)

    return build


def weighted(server=None, aggregator=None, widths=WIDTHS, **more):
    return algorithms.build_weighted_fed_avg(
        model_fn(widths),
        optimizers.build_sgdm(0.1),
        server or optimizers.build_sgdm(1.0),
        model_aggregator=aggregator,
        **more,
    )


def unweighted(aggregator=None):
    return algorithms.build_unweighted_fed_avg(
        model_fn(), optimizers.build_sgdm(0.1), model_aggregator=aggregator
    )


def momentum():
    return weighted(optimizers.build_sgdm(0.5, momentum=0.9))


def adam(widths=WIDTHS):
    return weighted(optimizers.build_adam(0.05, 0.9, 0.99, 1e-3), widths=widths)


def dp_ftrl(noise_seed=None):
    shapes = [[4, 3], [3], [3, 1], [1]]
    return unweighted(
        tff.aggregators.DifferentiallyPrivateFactory.tree_aggregation(
            0.5, 5, 1.0, [tf.TensorSpec(shape) for shape in shapes], noise_seed
        )
    )


def quantized():
    encoded = tff.aggregators.EncodedSumFactory.quantize_above_threshold(8, threshold=5)
    return weighted(aggregator=tff.aggregators.MeanFactory(encoded))


def secure():
    return weighted(
        aggregator=tff.learning.secure_aggregator(),
        metrics_aggregator=tff.learning.metrics.secure_sum_then_finalize,
    )


PROCESSES = {
    "weighted": weighted,
    "unweighted": unweighted,
    "momentum": momentum,
    "adam": adam,
    "client_adam": lambda: algorithms.build_unweighted_fed_avg(
        model_fn(), optimizers.build_adam(0.01, epsilon=1e-3), optimizers.build_sgdm(0.5, 0.9)
    ),
    "fed_prox": lambda: algorithms.build_weighted_fed_prox(
        model_fn(), 0.5, optimizers.build_sgdm(0.1)
    ),
    "mime_lite": lambda: algorithms.build_weighted_mime_lite(
        model_fn(), optimizers.build_sgdm(0.1, momentum=0.9)
    ),
    "evaluation": lambda: algorithms.build_fed_eval(model_fn()),
    "robust": lambda: weighted(aggregator=tff.learning.robust_aggregator()),
    "dp": lambda: unweighted(
        tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.0, 5.0, 0.1)
    ),
    "dp_adaptive": lambda: unweighted(tff.learning.dp_aggregator(0.0, 5)),
    "dp_ftrl": dp_ftrl,
    "compression": lambda: weighted(aggregator=tff.learning.compression_aggregator()),
    "quantized": quantized,
    "secure": secure,
}


def regression_examples(random, count, widths=WIDTHS):
    return [
        {"x": random.normal(size=widths[0]).tolist(), "y": random.normal(size=widths[-1]).tolist()}
        for _ in range(count)
    ]
