"""Programs, with devices and without."""

import asyncio
import collections
import concurrent.futures
import gc
import threading
import weakref

import numpy as np
import pytest

import fedbeam
from examples import program as example
from fedbeam import checkpoints, program
from fedbeam.clients.device import run_device
from fedbeam.compiler.federated import temporary_runtime, tff
from fedbeam.errors import FedbeamError, RoundError, RunError
from fedbeam.program import computation
from fedbeam.protos import ExampleSelector
from fedbeam.runs.attempts import Attempt
from fedbeam.runs.run import Run

POPULATION = example.POPULATION
SELECTOR = ExampleSelector(collection_uri=example.COLLECTION)
RELEASED = {"metrics/1": (2,), "metrics/2": (2,), "result": 30}
STATE, DATA = example.add_counts.type_signature.parameter
COUNT = program.FederatedComputation(example.add_counts, name="count")


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return example.write_clients(tmp_path / "data")


@pytest.fixture
def both(data):
    return program.SimulatedDataSource(data).iterator().select(2)


def value(references):
    return asyncio.run(asyncio.wait_for(tff.program.materialize_value(references), 240))


def take_part(context, files):
    """Gives up in the end, so that a round that never opens fails the test and does not hang it."""
    timer = threading.Timer(240, (stop := threading.Event()).set)
    timer.start()
    try:
        url = f"http://localhost:{context.server_port}"
        assert run_device(url, POPULATION, files, rounds=1, stop=stop) == 1
    finally:
        timer.cancel()


def scaled(factor):
    @tff.federated_computation(STATE, DATA)
    def scale(state, examples):
        total = tff.federated_sum(tff.federated_map(example.sum_counts, examples))
        times = tff.tensorflow.computation(lambda a, b: a * b * factor)
        return state, collections.OrderedDict(product=tff.federated_map(times, (state, total)))

    return scale


def test_two_client_processes_count_to_thirty(cli, tmp_path, data):
    releases, source = (
        tff.program.MemoryReleaseManager(),
        program.FederatedDataSource(POPULATION, SELECTOR),
    )

    with (
        program.FederatedContext(POPULATION, run=tmp_path / "run") as context,
        example.devices(context.server_port, data) as clients,
    ):
        asyncio.run(asyncio.wait_for(example.count(source, releases), 240))

    assert releases.values() == RELEASED
    assert [client.returncode for client in clients] == [0, 0]
    assert Run.open(tmp_path / "run" / "count").last_round() == 2
    assert cli("replay", tmp_path / "run" / "count").status == 0


def test_the_same_program_runs_with_no_devices_and_compiles_once(data, monkeypatch):
    releases, plans, compile_next = tff.program.MemoryReleaseManager(), [], computation.compile_next

    def counting(*arguments, **options):
        plans.append(compile_next(*arguments, **options))
        return plans[-1]

    monkeypatch.setattr(computation, "compile_next", counting)
    with program.FederatedContext(POPULATION):
        asyncio.run(example.count(program.SimulatedDataSource(data), releases))

    assert (releases.values(), len(plans)) == (RELEASED, 1)


def test_computations_alternate_and_foreign_states_replay(cli, tmp_path, both):
    evaluate = program.FederatedComputation(scaled(1), name="evaluate")

    with program.FederatedContext(POPULATION, run=tmp_path):
        state, products = 0, []
        for _ in range(2):
            state, _ = COUNT(examples=both, state=state)
            products.append(evaluate(state, both)[1])
        restarted, _ = COUNT(100, both)

        assert value((products, restarted)) == ([{"product": 225}, {"product": 450}], 115)

    commits = map(Run.open(tmp_path / "count").commit, (1, 2, 3))
    assert [commit.imported for commit in commits] == [False, False, True]
    assert [cli("replay", tmp_path / name).status for name in ("count", "evaluate")] == [0, 0]


def test_a_run_takes_only_the_computation_that_started_it(tmp_path, both):
    def product(factor):
        with program.FederatedContext(POPULATION, run=tmp_path):
            return value(program.FederatedComputation(scaled(factor), name="scale")(1, both)[1])

    assert product(2) == product(2) == {"product": 30}
    with pytest.raises(RunError, match="another computation"):
        product(3)


def test_a_call_returns_before_its_round_and_fails_when_the_context_closes():
    clients = program.FederatedDataSource(POPULATION, SELECTOR).iterator().select(1)

    with program.FederatedContext(POPULATION):
        state, _ = COUNT(0, clients)
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(state.get_value(), 0.2))

    assert state.type_signature == tff.TensorType(np.int32)
    with pytest.raises(RoundError, match="closed"):
        value(state)


def test_a_failed_round_raises_in_all_that_depend_on_it(data, both):
    too_many = program.SimulatedDataSource(data).iterator().select(3)

    with program.FederatedContext(POPULATION):
        state, _ = COUNT(COUNT(0, too_many)[0], both)

        with pytest.raises(FedbeamError, match="Cannot sample 3"):
            value(state)
        with pytest.raises(FedbeamError, match="does not fit"):
            value(COUNT("zero", both))
        assert value(COUNT(0, both)) == (15, (2,))


class Interrupt(BaseException):
    pass


@pytest.mark.parametrize(
    ("cause", "error"), [(asyncio.CancelledError, RoundError), (Interrupt, Interrupt)]
)
def test_an_interrupted_state_fails_its_round_and_no_other(both, cause, error):
    class Abandoned(tff.program.MaterializableValueReference):
        type_signature = STATE.member

        async def get_value(self):
            raise cause

    with program.FederatedContext(POPULATION):
        with pytest.raises(error):
            value(COUNT(Abandoned(), both))
        assert value(COUNT(0, both)) == (15, (2,))


def test_a_simulated_round_leaves_out_what_devices_sent_before(cli, tmp_path, data):
    devices = program.FederatedDataSource(POPULATION, SELECTOR).iterator()
    simulated = program.SimulatedDataSource(data, SELECTOR).iterator()
    with program.FederatedContext(POPULATION, run=tmp_path) as context:
        COUNT(0, devices.select(2))
        take_part(context, data / "first.tfrecord")
    (sent,) = tmp_path.glob("count/uploads/*/*")

    with program.FederatedContext(POPULATION, run=tmp_path):
        assert value(COUNT(0, simulated.select(2))) == (15, (2,))

    assert sent.exists()
    assert cli("replay", tmp_path / "count").status == 0


@pytest.mark.parametrize("with_devices", [False, True])
def test_a_round_leaves_out_an_unfinished_simulation(tmp_path, data, monkeypatch, with_devices):
    simulated = program.SimulatedDataSource(data, SELECTOR).iterator()
    devices = program.FederatedDataSource(POPULATION, SELECTOR).iterator()
    with program.FederatedContext(POPULATION, run=tmp_path) as context:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Attempt, "begin", lambda *_, **__: 1 / 0)
            value(COUNT(0, simulated.select(2)))
        (data / "first.tfrecord").unlink()

        result = COUNT(0, (devices if with_devices else simulated).select(1))
        if with_devices:
            take_part(context, data / "second.tfrecord")

        assert value(result) == (6, (1,))


def test_a_device_still_counts_after_its_program_restarts(tmp_path, data):
    devices = program.FederatedDataSource(POPULATION, SELECTOR).iterator()
    with program.FederatedContext(POPULATION, run=tmp_path) as context:
        COUNT(0, devices.select(2))
        take_part(context, data / "first.tfrecord")

    with program.FederatedContext(POPULATION, run=tmp_path) as context:
        result = COUNT(0, devices.select(2))
        take_part(context, data / "second.tfrecord")

        assert value(result) == (15, (2,))


def test_kept_metrics_do_not_keep_their_rounds_state(both, monkeypatch):
    states, decode = [], checkpoints.decode

    def watching(*arguments):
        tensors = decode(*arguments)
        states.extend(weakref.ref(t) for name, t in tensors.items() if name == "server")
        return tensors

    monkeypatch.setattr(checkpoints, "decode", watching)
    with program.FederatedContext(POPULATION):
        metrics = COUNT(0, both)[1]
        assert value(metrics) == (2,)
    gc.collect()

    assert states
    assert all(state() is None for state in states)


def test_each_selector_of_a_struct_reads_its_own_collection(data):
    pair = collections.OrderedDict(a=DATA.member, b=DATA.member)

    @tff.federated_computation(STATE, tff.FederatedType(pair, tff.CLIENTS))
    def totals(state, examples):
        parts = (tff.federated_map(example.sum_counts, part) for part in (examples.a, examples.b))
        return state, tuple(map(tff.federated_sum, parts))

    selectors = {name: ExampleSelector(collection_uri=f"app:/{name}") for name in "ba"}
    iterator = program.FederatedDataSource(POPULATION, selectors).iterator()
    restored = type(iterator).from_bytes(iterator.to_bytes())
    files = {"app:/a": data / "first.tfrecord", "app:/b": data / "second.tfrecord"}

    with program.FederatedContext(POPULATION) as context:
        _, metrics = program.FederatedComputation(totals, name="totals")(0, restored.select(1))
        take_part(context, files)

        assert value(metrics) == (9, 6)
    assert restored == iterator
    assert str(restored.federated_type) == "{<b=str*,a=str*>}@CLIENTS"


def test_no_run_adds_a_secure_sum_in_the_clear_unless_allowed(tmp_path, data, both):
    @tff.federated_computation(STATE, DATA)
    def secret(state, examples):
        counts = tff.federated_map(example.sum_counts, examples)
        return state, tff.federated_secure_sum_bitwidth(counts, 8)

    call = program.FederatedComputation(secret, name="secret")
    devices = program.FederatedDataSource(POPULATION, SELECTOR).iterator()
    with program.FederatedContext(POPULATION, run=tmp_path / "masked") as context:
        with pytest.raises(FedbeamError, match="clear_secure_sums"):
            value(call(0, both))
        with pytest.raises(FedbeamError, match="--cohort-size of 2"):
            value(call(0, devices.select(1)))
        result = call(0, devices.select(2))
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(take_part, [context] * 2, sorted(data.iterdir())))
        assert value(result) == (0, 15)

    assert len(list(tmp_path.glob("masked/secret/uploads/*/cohort-*-of-2"))) == 1
    with program.FederatedContext(POPULATION, run=tmp_path / "clear", clear_secure_sums=True):
        assert value(call(0, both)) == (0, 15)
    with (
        program.FederatedContext(POPULATION, run=tmp_path / "clear"),
        pytest.raises(FedbeamError, match="clear_secure_sums=True"),
    ):
        value(call(0, both))


@pytest.mark.parametrize("lazy", [False, True])
def test_other_computations_go_to_the_base_context(both, lazy):
    double = tff.tensorflow.computation(lambda number: number * 2, np.int32)

    async def main():
        state, _ = COUNT(double(np.int32(1)), both)
        return await tff.program.materialize_value(double(state))

    with temporary_runtime():
        base = tff.framework.get_context_stack().current
        if lazy:
            runtime = tff.backends.native.create_async_local_cpp_execution_context()
            base = tff.program.NativeFederatedContext(runtime)
        with program.FederatedContext(POPULATION, base_context=base):
            assert asyncio.run(main()) == 34


def test_mistakes_raise_at_once(both):
    elsewhere = program.FederatedDataSource("other", SELECTOR).iterator()

    with pytest.raises(TypeError, match="cannot be a round"):
        program.FederatedComputation(example.sum_counts, name="sum")
    with pytest.raises(ValueError, match="no computation name"):
        program.FederatedComputation(example.add_counts, name="../count")
    with pytest.raises(ValueError, match="Cannot select"):
        elsewhere.select(0)
    with pytest.raises(fedbeam.FedbeamError, match="api_key"):
        program.FederatedContext(POPULATION, host="0.0.0.0")
    with pytest.raises(ValueError, match="retry_seconds"):
        program.FederatedContext(POPULATION, retry_seconds="1s")
    with pytest.raises(TypeError, match="outside its context"):
        COUNT(0, both)
    with program.FederatedContext(POPULATION):
        with pytest.raises(ValueError, match="population other"):
            COUNT(0, elsewhere.select(1))
        with pytest.raises(TypeError, match="base_context"):
            example.sum_counts([])
        with pytest.raises(TypeError, match="two arguments"):
            COUNT(0)
        with pytest.raises(TypeError, match="client data"):
            COUNT(0, [[b""]])


def test_program_state_holds_references_iterators_and_any_container(tmp_path, data):
    saved = tff.program.FileProgramStateManager(str(tmp_path / "state"))
    iterator = program.SimulatedDataSource(data).iterator()

    with program.FederatedContext(POPULATION):
        state, metrics = COUNT(0, iterator.select(2))
        whole = ({"state": state}, collections.OrderedDict(metrics=metrics), [iterator])
        asyncio.run(saved.save(whole, version=1))

    loaded = asyncio.run(saved.load(1, whole))
    assert loaded == ({"state": 15}, {"metrics": (2,)}, [iterator])
