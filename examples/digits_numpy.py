"""A small network for scikit-learn's handwritten digits, trained by a plain NumPy function."""

import numpy as np
from sklearn.datasets import load_digits

CLIENTS, HELD_OUT = 50, 360

_digits = load_digits()
_order = np.random.default_rng(0).permutation(len(_digits.target))
IMAGES, LABELS = (_digits.data[_order] / 16).astype(np.float32), _digits.target[_order]


def initial_weights() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {
        "hidden": random.standard_normal((64, 64), np.float32) / 6,
        "output": random.standard_normal((64, 10), np.float32) / 6,
        "bias": np.zeros(10, np.float32),
    }


def predict(weights: dict, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the hidden layer, and each digit's probability."""
    hidden = np.maximum(images @ weights["hidden"], 0)
    scores = hidden @ weights["output"] + weights["bias"]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def train(weights: dict, config: dict) -> tuple[dict, int, dict]:
    """Runs two epochs of SGD on one client's digits."""
    own = np.arange(HELD_OUT + int(config["client"]), len(LABELS), CLIENTS)
    random, losses = np.random.default_rng(config["seed"]), []
    for _ in range(2):
        for batch in np.array_split(random.permutation(own), 3):
            hidden, chances = predict(weights, IMAGES[batch])
            truth = np.eye(10)[LABELS[batch]]
            losses.append(-np.log((chances * truth).sum(axis=1)).mean())
            step = 0.1 * (truth - chances) / len(batch)
            weights["hidden"] += IMAGES[batch].T @ (step @ weights["output"].T * (hidden > 0))
            weights["output"] += hidden.T @ step
            weights["bias"] += step.sum(axis=0)
    return weights, len(own), {"loss": np.mean(losses)}


def evaluate(weights: dict) -> dict:
    """Returns the accuracy on the digits that no client has."""
    _, chances = predict(weights, IMAGES[:HELD_OUT])
    return {"accuracy": np.mean(chances.argmax(axis=1) == LABELS[:HELD_OUT])}
