"""A warm client graph gives each client what a cold one would."""

import numpy as np
import pytest
import tensorflow as tf

import fedbeam
from fedbeam.clients.graphs import runner as runner_module
from fedbeam.clients.graphs.runner import ClientRunner
from fedbeam.errors import GraphError, PlanError
from tests.simulation.records import serialized
from tests.support.corpus import Case

EXAMPLES = [serialized({"x": [0.5, 1.0, -1.0, 2.0], "y": [1.0], "count": [7]})] * 5


def client_files(plan, checkpoint):
    with fedbeam.Session(plan, checkpoint) as session:
        return session.client_plan, session.client_checkpoint


def of_case(name):
    folder = Case(name).folder
    return client_files((folder / "plan.pb").read_bytes(), (folder / "initial.ckpt").read_bytes())


def test_a_failed_client_leaves_nothing_for_the_next():
    plan, client_init = of_case("fedavg_momentum-v2")
    runner = ClientRunner(plan)
    first = runner.run(lambda uri: EXAMPLES, client_init)

    with pytest.raises(GraphError, match="Could not parse example"):
        runner.run(lambda uri: [*EXAMPLES, b"\xff garbage"], client_init)

    np.testing.assert_equal(runner.run(lambda uri: EXAMPLES, client_init).plain, first.plain)


def test_files_give_the_update_that_feeding_and_fetching_give(monkeypatch):
    plan, client_init = of_case("fedavg_momentum-v2")
    fed = ClientRunner(plan).run(lambda uri: EXAMPLES, client_init)
    for shortcut in ("_plain_restores", "_plain_save"):
        monkeypatch.setattr(runner_module, shortcut, lambda *_: None)

    through_files = ClientRunner(plan).run(lambda uri: EXAMPLES, client_init)
    np.testing.assert_equal(through_files.plain, fed.plain)


@pytest.mark.tff
def test_a_table_that_one_client_fills_is_empty_for_the_next():
    from tests.compiler import counting

    @counting.local(counting.EXAMPLES)
    def distinct(examples):
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)
        with tf.control_dependencies([table.insert(examples.batch(9).get_single_element()[0], 1)]):
            return tf.cast(table.size(), tf.int32)

    def body(state, data):
        return state, counting.tff.federated_sum(counting.tff.federated_map(distinct, data))

    runner = ClientRunner(client_files(*fedbeam.compile_plan(counting.process(body)))[0])

    sizes = [runner.run(lambda uri, w=word: [w], None).plain["update/0"] for word in (b"a", b"b")]

    assert sizes == [1, 1]


def test_the_callers_own_error_comes_back_unchanged():
    def examples(uri):
        raise LookupError(uri)

    with pytest.raises(LookupError, match="app:/corpus"):
        ClientRunner(of_case("count_sum-v2")[0]).run(examples, None)


def test_the_client_init_of_another_plan_is_refused():
    runner = ClientRunner(of_case("fedavg_momentum-v2")[0])

    with pytest.raises(PlanError, match="client init has no client/"):
        runner.run(lambda uri: EXAMPLES, of_case("count_sum-v1")[1])
