"""A number that the server draws once is the same wherever the round uses it, as in TFF."""

import numpy as np
import pytest
import tensorflow as tf

import fedbeam
from fedbeam import checkpoints
from fedbeam.compiler.federated import tff
from fedbeam.errors import PlanError
from tests.compiler import counting, reference
from tests.compiler.counting import Fields, local, plus, process

ROUNDS = reference.three_rounds(counting.counted_examples)


@local
def from_a_stream():
    return tf.random.uniform((), 1, 1 << 30, tf.int32)


@local
def from_the_clock():
    return tf.cast(tf.timestamp() % 1000 * 1e6, tf.int32)


def echo(draw, aggregate):
    """The clients send back what was drawn, and the server subtracts what it drew."""

    def body(state, data):
        drawn = draw(state)
        echoed = aggregate(plus(tff.federated_broadcast(drawn), nothing(data)))
        difference = tff.federated_map(local(lambda a, b: a - b), (echoed, drawn))
        return plus(state, difference), Fields(difference=difference, drawn=drawn)

    return process(body)


def nothing(data):
    return tff.federated_map(local(lambda total: total * 0), counting.totals(data))


def largest(values):
    larger = local(lambda a, b: tf.maximum(a, b), np.int32, np.int32)
    return tff.federated_aggregate(values, 0, larger, larger, local(lambda a: a, np.int32))


DRAWS = {
    "stream": lambda state: tff.federated_eval(from_a_stream, tff.SERVER),
    "clock": lambda state: plus(state, tff.federated_eval(from_the_clock, tff.SERVER)),
    "unplaced": lambda state: tff.federated_value(from_a_stream(), tff.SERVER),
}


@pytest.mark.parametrize(
    ("draw", "aggregate"),
    [
        ("stream", largest),
        ("clock", largest),
        pytest.param("unplaced", largest, marks=pytest.mark.slow),
        *(pytest.param(name, tff.federated_max, marks=pytest.mark.slow) for name in DRAWS),
    ],
)
def test_both_halves_of_a_round_see_the_same_draw(tmp_path, draw, aggregate):
    initialize, next_round = echo(DRAWS[draw], aggregate)
    compiled = fedbeam.compile_plan(initialize, next_round, tflite=False)

    results = reference.in_fedbeam(tmp_path, compiled, ROUNDS)

    assert compiled.plan.phase[0].HasField("server_phase") == (aggregate is largest)
    assert [each.metrics["server/difference"] for each in results] == [0, 0, 0]
    assert len({each.metrics["server/drawn"] for each in results}) == 3
    [wanted] = reference.in_tff(next_round, compiled.checkpoint, ROUNDS[:1])
    assert (wanted["metrics/difference"], wanted.keys()) == (
        0,
        reference.savepoint(results[0]).keys(),
    )
    assert fedbeam.replay(tmp_path / "run").ok == (draw != "clock")


@pytest.mark.parametrize("phase", ["v1", pytest.param("v2", marks=pytest.mark.slow)])
def test_each_call_of_a_function_draws_its_own_noise_and_replays(tmp_path, phase):
    noise = tf.function(lambda total: total + tf.random.uniform((), 1, 1 << 30, tf.int32))
    twice = local(tf.function(lambda total: tf.stack([noise(total), noise(total)])), np.int32)

    def body(state, data):
        return state, tff.federated_map(twice, tff.federated_sum(nothing(data)))

    compiled = fedbeam.compile_plan(process(body), phase=phase, tflite=False)

    results = reference.in_fedbeam(tmp_path, compiled, ROUNDS[:2])

    assert len({drawn for each in results for drawn in each.metrics["server"]}) == 4
    assert fedbeam.replay(tmp_path / "run").ok


def test_a_server_with_one_session_sees_the_same_draw_too():
    compiled = fedbeam.compile_plan(echo(DRAWS["stream"], largest), tflite=False)

    with fedbeam.Session(*compiled) as session:
        [sent] = checkpoints.decode(session.client_checkpoint).values()
        partial = checkpoints.encode({"intermediate_update/0/0": sent})
        savepoint = checkpoints.decode(session.finalize(partial))

    assert (savepoint["metrics/drawn"], savepoint["metrics/difference"]) == (sent, 0)


@pytest.mark.parametrize("placement", [tff.CLIENTS, tff.SERVER])
def test_a_draw_that_would_be_made_again_elsewhere_is_refused(placement):
    def body(state, data):
        drawn = from_a_stream()
        sent = tff.federated_value(drawn, placement)
        sent = tff.federated_broadcast(sent) if placement is tff.SERVER else sent
        total = tff.federated_sum(plus(sent, counting.totals(data)))
        return plus(total, tff.federated_value(drawn, tff.SERVER)), ()

    with pytest.raises(PlanError, match=r"outside any placement.*tff\.federated_eval"):
        fedbeam.compile_plan(process(body))
