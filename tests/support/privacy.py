"""Small runs with noise, and the exact privacy curve to hold them to."""

import math

import numpy as np
from scipy import optimize, special

from fedbeam.runs.run import Run
from fedbeam.steps.spending import read_total
from tests.support.model_runs import ModelRun


def exact_epsilon(multiplier, rounds, delta=1e-6):
    """Returns the epsilon of Gaussian rounds, from Balle and Wang's (2018) formula."""
    mu = math.sqrt(rounds) / multiplier

    def excess(epsilon):
        second = math.exp(epsilon + special.log_ndtr(-mu / 2 - epsilon / mu))
        return special.ndtr(mu / 2 - epsilon / mu) - second - delta

    return optimize.brentq(excess, 0, mu * mu + 10 * mu + 1, xtol=1e-13) if excess(0) > 0 else 0


def total(run):
    return read_total(Run.open(getattr(run, "folder", run)))


class NoisyRun(ModelRun):
    def __init__(self, location, model=None, **settings):
        settings = {"clip": 1.0, "noise_multiplier": 2.0, **settings}
        super().__init__(location, model or {"w": np.zeros(4, np.float32)}, **settings)

    def idle_round(self, clients="ab"):
        """Runs a round whose clients change nothing."""
        for client in clients:
            self.upload(client, self.weights)
        return self.round()
