"""Every way to hand over a process gives a plan that computes the same."""

import numpy as np
import pytest
import tensorflow as tf

import fedbeam
from fedbeam import checkpoints
from fedbeam.clients.graphs.runner import ClientRunner
from fedbeam.compiler import compile_next
from fedbeam.compiler.federated import tff
from fedbeam.compiler.values import from_tensors, to_tensors
from fedbeam.engine.plans import open_plan
from fedbeam.protos.plan_pb2 import ExampleSelector
from tests.compiler import counting, learning, reference
from tests.simulation.records import write_clients

mapreduce, serialize = tff.backends.mapreduce, tff.framework.serialize_computation
CLIENTS = {"a": [{"count": [4]}, {"count": [5]}], "b": [{"count": [100]}]}


def with_unzipped_state(initialize, next_round):
    state_type = tff.StructType([("number", counting.NUMBER)])

    @tff.federated_computation(state_type, counting.DATA)
    def unzipped(state, data):
        number, metrics = next_round(state.number, data)
        return counting.Fields(number=number), metrics

    return tff.federated_computation(lambda: counting.Fields(number=initialize())), unzipped


def with_zipped_result(initialize, next_round):
    return counting.process(lambda state, data: tff.federated_zip(next_round(state, data)))


SOURCES = {
    "zipped result": with_zipped_result,
    "process": lambda i, n: tff.templates.IterativeProcess(i, n),
    "pair": lambda i, n: (i, n),
    "function": lambda i, n: lambda: [i, n],
    "messages": lambda i, n: (serialize(i), serialize(n)),
    "bytes": lambda i, n: (serialize(i).SerializeToString(), serialize(n).SerializeToString()),
    "next and state": lambda i, n: (n, 3),
    "unzipped state": with_unzipped_state,
    "map-reduce form": lambda i, n: (mapreduce.get_map_reduce_form_for_computation(n), 3),
    "initialize and form": lambda i, n: (i, mapreduce.get_map_reduce_form_for_computation(n)),
    "distribute-aggregate form": lambda i, n: (
        mapreduce.get_distribute_aggregate_form_for_computation(n),
        np.int32(3),
    ),
}


@pytest.mark.parametrize("phase", [None, "v1"])
@pytest.mark.parametrize("kind", SOURCES)
def test_each_source_compiles(tmp_path, kind, phase):
    compiled = fedbeam.compile_plan(SOURCES[kind](*counting.no_broadcast()), phase=phase)

    [result] = reference.in_fedbeam(tmp_path, compiled, [CLIENTS])

    assert result.metrics == {"server/total": 109}
    assert sorted(map(int, reference.savepoint(result).values())) == [109, 112]


@pytest.mark.slow
def test_a_form_that_grappler_has_optimized_trains(tmp_path, caplog):
    process, parse = learning.weighted(), learning.parser()
    composed = tff.simulation.compose_dataset_computation_with_computation(
        counting.local(parse, counting.EXAMPLES), process.next
    )
    form = mapreduce.get_map_reduce_form_for_computation(composed)
    compiled = fedbeam.compile_plan(form, process.initialize)
    rounds = reference.three_rounds(learning.regression_examples)[:1]

    [result] = reference.in_fedbeam(tmp_path, compiled, rounds)

    [wanted] = reference.in_tff(process.next, compiled.checkpoint, rounds, parse)
    reference.assert_close(reference.savepoint(result), wanted)
    assert "function_optimization off" in caplog.text


def test_a_bare_next_takes_a_struct_of_selectors():
    selectors = {"test": "app:/b", "train": ExampleSelector(collection_uri="app:/a")}
    plan = open_plan(
        compile_next(counting.two_datasets()[1], selectors=selectors).SerializeToString()
    )
    example = tf.train.Example()
    example.features.feature["count"].int64_list.value.append(1)
    counts = {"app:/a": 2, "app:/b": 7}

    update = ClientRunner(plan.client_plan).run(
        lambda uri: [example.SerializeToString()] * counts[uri], None
    )

    [train, test] = [each.source.name for each in plan.aggregation.accumulators]
    assert (update.plain[train], update.plain[test]) == (2, 7)


def test_each_collection_may_have_its_own_folder(tmp_path):
    run = reference.start(tmp_path / "run", fedbeam.compile_plan(counting.two_datasets))
    write_clients(tmp_path / "data" / "train", CLIENTS)
    write_clients(tmp_path / "data" / "Test", {"a": [{"count": [1]}]})

    [result] = fedbeam.simulate(run, tmp_path / "data", clients=2)

    assert result.metrics == {"server/train": 109, "server/test": 1}


def test_state_survives_the_trip_through_tensors():
    process = learning.adam()
    initial = fedbeam.compile_plan(process, preprocess=learning.parser(), tflite=False).checkpoint
    tensors = checkpoints.decode(initial)

    state = from_tensors(tensors, process.state_type)

    assert isinstance(state.global_model_weights, tff.learning.models.ModelWeights)
    reference.assert_close(to_tensors(state, process.state_type), tensors, 0)
