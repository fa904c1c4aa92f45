"""A real Flower client runs unchanged, and the optimizers agree with Flower's strategies."""

import numpy as np
import pytest
from flwr.client import NumPyClient
from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy

import fedbeam

CLIENTS, ROUNDS = 5, 3
INITIAL = [np.random.default_rng(0).standard_normal((6, 2), "f4"), np.zeros(2, "f4")]


class Regression(NumPyClient):
    def __init__(self, partition):
        random = np.random.default_rng(partition)
        self.inputs = random.standard_normal((10 + 20 * partition, 6), "f4")
        self.targets = self.inputs[:, :2] * 3 + partition

    def fit(self, parameters, config):
        kernel, bias = parameters
        for _ in range(config["epochs"]):
            errors = self.inputs @ kernel + bias - self.targets
            kernel -= 0.1 * self.inputs.T @ errors / len(errors)
            bias -= 0.1 * errors.mean(axis=0)
        return [kernel, bias], len(errors), {"loss": float(np.mean(errors**2)), "note": "text"}


def fit_own_partition(weights, config):
    return Regression(int(config["client"])).fit(weights, config)


def in_flower(kind, settings):
    """Yields the weights after each round."""
    parameters = ndarrays_to_parameters(INITIAL)
    server = kind(initial_parameters=parameters, **settings)
    for round in range(1, ROUNDS + 1):
        request = FitIns(parameters, {"epochs": 3})
        results = [(None, Regression(n).to_client().fit(request)) for n in range(CLIENTS)]
        parameters, _ = server.aggregate_fit(round, results, [])
        yield parameters_to_ndarrays(parameters)


@pytest.mark.parametrize(
    ("kind", "theirs", "ours"),
    [
        (strategy.FedAvg, {}, {}),
        (
            strategy.FedAvgM,
            {"server_learning_rate": 0.7, "server_momentum": 0.9},
            {"learning_rate": 0.7, "momentum": 0.9},
        ),
        (strategy.FedYogi, {}, {"optimizer": "yogi"}),
        (
            strategy.FedYogi,
            {"eta": 0.3, "beta_1": 0.5, "beta_2": 0.8, "tau": 0.01},
            {"optimizer": "yogi", "learning_rate": 0.3, "beta1": 0.5, "beta2": 0.8, "tau": 0.01},
        ),
        (
            strategy.FedAdagrad,
            {},
            {"optimizer": "adagrad", "learning_rate": 0.1, "tau": 1e-9},
        ),
    ],
)
def test_three_rounds_match_flowers_strategy(tmp_path, kind, theirs, ours):
    fedbeam.init_run(tmp_path, model=INITIAL, min_clients=2, client_config={"epochs": 3}, **ours)

    fedbeam.simulate(tmp_path, train=fit_own_partition, population=CLIENTS, rounds=ROUNDS)

    for round, expected in enumerate(in_flower(kind, theirs), 1):
        weights = fedbeam.load_weights(tmp_path, round)
        for found, wanted, initial in zip(weights, expected, INITIAL, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5)
            assert np.abs(found - initial).max() > 1e-3


def test_a_clients_own_fit_is_a_training_function(tmp_path):
    fedbeam.init_run(tmp_path, model=INITIAL, min_clients=1, client_config={"epochs": 3})

    (result,) = fedbeam.simulate(tmp_path, train=Regression(1).fit, clients=1)

    _, examples, metrics = Regression(1).fit([array.copy() for array in INITIAL], {"epochs": 3})
    assert result.metrics == pytest.approx({"num_examples": examples, "loss": metrics["loss"]})
