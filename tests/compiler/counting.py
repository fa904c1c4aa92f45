"""Small computations over examples with an integer `count` and a `word`."""

import collections

import numpy as np
import tensorflow as tf

from fedbeam.compiler.federated import tff

Fields = collections.OrderedDict
local = tff.tensorflow.computation
EXAMPLES = tff.SequenceType(np.str_)
DATA = tff.FederatedType(EXAMPLES, tff.CLIENTS)
NUMBER = tff.FederatedType(np.int32, tff.SERVER)


def feature(example, name, dtype):
    return tf.io.parse_single_example(example, {name: tf.io.FixedLenFeature([], dtype)})[name]


@local(EXAMPLES)
def total_count(examples):
    return examples.reduce(0, lambda n, x: n + tf.cast(feature(x, "count", tf.int64), tf.int32))


@local(np.int32, np.int32)
def add(left, right):
    return left + right


def totals(data):
    return tff.federated_map(total_count, data)


def plus(left, right):
    return tff.federated_map(add, (left, right))


def starting_at(value):
    return tff.federated_computation(lambda: tff.federated_value(value, tff.SERVER))


def process(body, start=3, data=DATA):
    initialize = starting_at(start)
    next_round = tff.federated_computation(
        lambda state, data: body(state, data), initialize.type_signature.result, data
    )
    return initialize, next_round


def no_broadcast():
    def body(state, data):
        total = tff.federated_sum(totals(data))
        return plus(state, total), Fields(total=total)

    return process(body)


def no_metrics():
    return process(lambda state, data: (plus(state, tff.federated_sum(totals(data))), ()))


def empty_state():
    return process(lambda state, data: (state, tff.federated_sum(totals(data))), start=())


def nested_broadcasts():
    def body(state, data):
        doubled = plus(state["a"], state["a"])
        outer = tff.federated_broadcast(tff.federated_zip(Fields(state=state, more=(doubled,))))
        inner = tff.federated_computation(lambda x: tff.federated_broadcast(plus(x, x)), NUMBER)
        sent = plus(plus(outer.more[0], outer.state.b[1]), plus(inner(doubled), totals(data)))
        total = tff.federated_sum(sent)
        # Each field takes another's old value, which shows a read that follows an assignment.
        return tff.federated_zip(Fields(a=total, b=(state.a, state.b[0]))), state.b[1]

    return process(body, start=Fields(a=1, b=(2, 3)))


def secure_sums():
    @local(np.int32)
    def bounded(total):
        return tf.stack([total % 256, 255]), tf.cast(tf.minimum(total, 500), tf.int64), total % 97

    def body(state, data):
        bits, limited, residue = tff.federated_map(bounded, totals(data))
        modular_sum = tff.backends.mapreduce.federated_secure_modular_sum
        sums = Fields(
            bits=tff.federated_secure_sum_bitwidth(bits, 8),
            limited=tff.federated_secure_sum(limited, local(lambda: tf.constant(500, tf.int64))()),
            modular=modular_sum(residue, 97),
            pair=tff.federated_secure_sum_bitwidth(
                tff.federated_zip(Fields(a=residue, b=bits)), Fields(a=7, b=9)
            ),
        )
        return plus(state, sums["modular"]), sums

    return process(body)


def only_secure_and_stateless():
    def body(state, data):
        return state, Fields(total=tff.federated_secure_sum(totals(data), 10_000))

    return process(body, start=())


def means_and_extremes():
    def body(state, data):
        numbers = totals(data)
        pair = tff.federated_map(local(lambda n: Fields(a=[n / 3, -n / 7], b=n / 2)), numbers)
        metrics = Fields(
            mean=tff.federated_mean(pair),
            weighted=tff.federated_mean(pair, tff.federated_map(local(lambda n: n / 1), numbers)),
            low=tff.federated_min(numbers),
            Low=tff.federated_max(pair),
        )
        return plus(state, metrics["low"]), metrics

    return process(body)


WORDS = tff.TensorType(np.str_, [None])


def custom_aggregate():
    """The state is a growing vector of strings."""

    @local(EXAMPLES)
    def words(examples):
        def append(found, example):
            return tf.concat([found, [feature(example, "word", tf.string)]], 0)

        return examples.reduce(tf.constant([], tf.string), append)

    join = local(lambda left, right: tf.concat([left, right], 0), WORDS, WORDS)

    @local(WORDS)
    def in_order(found):
        found = tf.unique(found).y
        return tf.gather(found, tf.argsort(tf.strings.to_hash_bucket_fast(found, 1 << 20)))

    @tff.federated_computation(tff.FederatedType(WORDS, tff.SERVER), DATA)
    def next_round(state, data):
        zero = local(lambda: tf.constant([], tf.string))()
        seen = tff.federated_aggregate(tff.federated_map(words, data), zero, join, join, in_order)
        return tff.federated_map(join, (state, seen)), Fields(seen=seen)

    return starting_at(np.array([b"start"])), next_round


def growing_state():
    state_type = tff.to_type(Fields(history=tff.TensorType(np.int32, [None]), label=np.str_))

    @local(state_type, np.int32)
    def grow(state, total):
        return Fields(history=tf.concat([state["history"], [total]], 0), label=state["label"] + "+")

    @tff.federated_computation(tff.FederatedType(state_type, tff.SERVER), DATA)
    def next_round(state, data):
        sizes = tff.federated_map(
            local(lambda s: tf.size(s["history"]) + tf.strings.length(s["label"]), state_type),
            tff.federated_broadcast(state),
        )
        state = tff.federated_map(grow, (state, tff.federated_sum(plus(sizes, totals(data)))))
        return state, Fields(label=state.label)

    start = local(lambda: Fields(history=tf.zeros([0], tf.int32), label=tf.constant("ż")))
    return tff.federated_computation(lambda: tff.federated_eval(start, tff.SERVER)), next_round


def tables_and_variables():
    @local(EXAMPLES)
    def score(examples):
        entries = tf.lookup.KeyValueTensorInitializer(["ant", "bee"], [10, 200])
        table = tf.lookup.StaticHashTable(entries, 1)
        total = tf.Variable(5)
        found = examples.reduce(0, lambda n, x: n + table.lookup(feature(x, "word", tf.string)))
        return tf.identity(total.assign_add(found))

    def body(state, data):
        return plus(state, tff.federated_sum(tff.federated_map(score, data))), ()

    return process(body)


def two_datasets():
    def body(state, data):
        train, test = tff.federated_sum(totals(data.train)), tff.federated_sum(totals(data.test))
        return plus(state, train), Fields(train=train, test=test)

    return process(body, data=tff.FederatedType(Fields(train=EXAMPLES, test=EXAMPLES), tff.CLIENTS))


PROCESSES = {
    build.__name__: build
    for build in [
        no_broadcast,
        no_metrics,
        empty_state,
        nested_broadcasts,
        secure_sums,
        only_secure_and_stateless,
        means_and_extremes,
        custom_aggregate,
        growing_state,
        tables_and_variables,
    ]
}


def counted_examples(random, count):
    words = ["ant", "bee", "cat", "dog", "żubr"]
    return [
        {"count": [int(random.integers(100))], "word": [str(random.choice(words))]}
        for _ in range(count)
    ]
