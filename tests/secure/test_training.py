"""Federated averaging with TFF's secure aggregator, under masks and in the clear."""

import concurrent.futures
import threading

import pytest

import fedbeam
from fedbeam.clients.device import run_device
from tests.serving.servers import PATIENCE, serving
from tests.serving.wire import POPULATION
from tests.simulation.records import write_clients

pytestmark = [pytest.mark.tff, pytest.mark.slow]


@pytest.mark.parametrize("phase", ["v1", "v2"])
def test_masks_change_nothing_in_the_trained_model(tmp_path, phase):
    from tests.compiler import learning, reference

    process, stop = learning.secure(), threading.Event()
    compiled = fedbeam.compile_plan(
        process.initialize, process.next, phase=phase, preprocess=learning.parser()
    )
    clients = reference.three_rounds(learning.regression_examples)[2]
    wanted = reference.in_fedbeam(tmp_path / "clear", compiled, [clients] * 2)
    run, files = tmp_path / "run", list(write_clients(tmp_path / "data", clients).iterdir())
    fedbeam.init_run(run, plan=compiled.plan, checkpoint=compiled.checkpoint, min_clients=2)

    with concurrent.futures.ThreadPoolExecutor(4) as pool, serving(run, 4, cohort_size=2) as server:
        try:
            done = [pool.submit(run_device, server.url, POPULATION, f, 2, stop=stop) for f in files]
            assert [each.result(PATIENCE) for each in done] == [2] * 4
        finally:
            stop.set()
        for clear in wanted:
            masked = reference.savepoint(server.next_round())
            reference.assert_close(masked, reference.savepoint(clear), 1e-6)
    assert fedbeam.replay(run).ok
