"""Trains the digits while a fifth of the clients lie, under each rule, and draws the outcome.

Run it from the root of a checkout: python -m examples.liars docs/liars.svg
"""

import sys
import tempfile

import matplotlib.figure

import fedbeam
from examples import digits_numpy as digits

ROUNDS, RULES = 40, ("mean", "median", "trimmed-mean", "krum")
CLEAN = "mean, with no liars"


def train_or_lie(weights: dict, config: dict) -> tuple[dict, int, dict]:
    """Every fifth client reverses its delta, and makes it ten times as long."""
    sent = {name: tensor.copy() for name, tensor in weights.items()}
    weights, examples, metrics = digits.train(weights, config)
    if int(config["client"]) % 5 == 0:
        weights = {name: sent[name] - 10 * (weights[name] - sent[name]) for name in sent}
    return weights, examples, metrics


def accuracies(train, rule: str) -> list[float]:
    """Returns the held-out accuracy before each round, and after the last."""
    with tempfile.TemporaryDirectory() as run:
        model = digits.initial_weights()
        fedbeam.init_run(run, model=model, min_clients=digits.CLIENTS, aggregate=rule, momentum=0.8)
        fedbeam.simulate(run, train=train, population=digits.CLIENTS, rounds=ROUNDS)
        models = (fedbeam.load_weights(run, round) for round in range(ROUNDS + 1))
        return [digits.evaluate(weights)["accuracy"] for weights in models]


def main(picture: str) -> dict[str, list[float]]:
    curves = {CLEAN: accuracies(digits.train, "mean")}
    curves |= {rule: accuracies(train_or_lie, rule) for rule in RULES}
    axes = matplotlib.figure.Figure(figsize=(7, 3.2), layout="constrained").subplots()
    for name, curve in curves.items():
        style = {"color": "black", "linestyle": ":", "zorder": 3} if name == CLEAN else {}
        axes.plot([100 * each for each in curve], label=f"{name}: {curve[-1]:.1%}", **style)
        print(f"{name}: {curve[-1]:.1%}")
    axes.set(xlabel="Round", ylabel="Held-out accuracy (%)", ylim=(0, 100))
    axes.legend(frameon=False)
    axes.figure.savefig(picture)
    return curves


if __name__ == "__main__":
    main(sys.argv[1])
