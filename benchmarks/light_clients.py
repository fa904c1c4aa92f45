"""Clients whose own work is small: one step of a linear model of 10 K parameters."""

import numpy as np

INPUTS, OUTPUTS, EXAMPLES = 100, 100, 16


def initial_weights() -> list[np.ndarray]:
    return [np.zeros((INPUTS, OUTPUTS), "f4"), np.zeros(OUTPUTS, "f4")]


def train(weights: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
    kernel, bias = weights
    inputs = np.random.default_rng(int(config["client"])).standard_normal((EXAMPLES, INPUTS), "f4")
    errors = inputs @ kernel + bias - inputs
    trained = [kernel - 0.01 * inputs.T @ errors, bias - 0.01 * errors.sum(axis=0)]
    return trained, EXAMPLES, {"loss": float(np.mean(errors**2))}
