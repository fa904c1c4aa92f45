"""A small run with a secure sum, and cohorts that are stored in it with no server."""

import functools

import numpy as np
import tensorflow as tf

import fedbeam
from fedbeam import checkpoints
from fedbeam.clients.secure import Participant
from fedbeam.protos import plan_pb2
from fedbeam.runs.run import Run
from fedbeam.serving.secure_round import CohortSettings, SecureRound
from fedbeam.serving.spools import SpoolFile
from fedbeam.steps.tasks import load_task
from tests.secure.devices import Device
from tests.support.plans import add_by_graph, v1_plan

SECURE = "update/secure"


@functools.cache
def _plan(bits, dtype, path):
    zeros = {"secure": np.zeros(2, dtype), "model_weights": np.zeros((), "f4")}
    channel = plan_pb2.SideChannel.SecureAggregand(
        dtype=f"DT_{dtype.upper()}", dimension=[{"size": 2}], quantized_input_bitwidth=bits
    )
    accumulate = add_by_graph if path == "graph" else tf.add
    state = checkpoints.encode({f"server/{name}": zero for name, zero in zeros.items()})
    return v1_plan(zeros, accumulate, channel=channel), state


class Counting:
    """A run in which each device adds a value twice over in secret, and 1 in the clear."""

    def __init__(self, folder, bits=10, dtype="int64", path="fast", min_clients=2, **settings):
        self.folder, (plan, state) = folder, _plan(bits, dtype, path)
        self.plain = {"update/model_weights": np.float32(1)}
        fedbeam.init_run(folder, plan=plan, checkpoint=state, min_clients=min_clients, **settings)

    def devices(self, server, values, keys=None):
        pairs = zip(values, keys or [None] * len(values), strict=True)
        return [Device(server.url, {SECURE: [value] * 2}, self.plain, key) for value, key in pairs]

    def totals(self, result):
        """Returns the state's secret total and its count."""
        secure = result.metrics["server/secure"]
        assert secure[0] == secure[1]
        return secure[0], result.metrics["server/model_weights"]

    def store(self, values):
        """Stores a cohort in the open round, and returns its name."""
        run, size = Run.open(self.folder), len(values)
        number = run.last_round() + 1
        task = load_task(run, run.config(), number, run.inputs(number).files)
        secure = SecureRound(run, number, task, size, CohortSettings())
        exchange, everyone, spools = secure.new_exchange(), range(size), SpoolFile(1 << 24, 0)
        devices = [Participant(size, secure.threshold) for _ in values]
        for position, device in enumerate(devices):
            exchange.take_keys(position, device.keys)
        listed = exchange.close_keys(everyone)
        for position, device in enumerate(devices):
            exchange.take_shares(position, device.share(listed))
        uploads = [(spools.new(), spools.new()) for _ in values]
        for position, shares in exchange.close_shares(everyone).items():
            inputs = {secure.vectors[0]: np.array([values[position]] * 2)}
            uploads[position][0].write(devices[position].mask(shares, inputs))
            uploads[position][1].write(checkpoints.encode(self.plain))
        request = exchange.close_inputs(everyone)
        for position, device in enumerate(devices):
            exchange.take_response(position, device.unmask(request))
        name = secure.store(exchange.close_responses(), uploads)
        spools.close()
        return name


def cohorts(folder):
    return sorted(folder.glob("uploads/*/cohort-*"))
