"""The server step of a model run with noise, and the tied tensors that must stay equal under it."""

import collections
import dataclasses
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from fedbeam.checkpoints import Tensors
from fedbeam.engine.aggregators import Aggregate
from fedbeam.engine.models.model import CHUNK_VALUES, Model
from fedbeam.engine.models.optimizer import Optimizer
from fedbeam.engine.server_step import StartingState, StepResult
from fedbeam.privacy.noise import Generator
from fedbeam.privacy.seeds import Seed

Ties = tuple[tuple[str, ...], ...]
"""Groups of names that are one tensor."""

_FEWEST_DISTINCT = 4
"""Tensors with fewer distinct values, such as fresh biases, are often equal by chance."""


@dataclasses.dataclass(frozen=True)
class NoisyOptimizer(Optimizer):
    """An optimizer that sees the mean only with Gaussian noise, and publishes no metric."""

    stddev: float
    """The standard deviation of the noise on the sum."""
    tied: Ties

    def apply(self, state: StartingState, aggregate: Aggregate, seed: Seed) -> StepResult:
        means, noise = aggregate.totals, Generator(seed, "mean")
        groups = {name: group for group in self.tied for name in group}
        for group in dict.fromkeys(groups.get(name, (name,)) for name in self.model.tensors):
            copies = [means[name] for name in group if name in means]
            for start in range(0, len(copies[0]) if copies else 0, CHUNK_VALUES):
                parts = [copy[start : start + CHUNK_VALUES] for copy in copies]
                # The same noise on two sums would cancel in their difference. So tied tensors all
                # get the noisy mean of their sums, which one client moves by at most the clip.
                shared = sum(part.astype(float) for part in parts) / len(parts)
                noisy = noise.add_gaussian(np.asarray(shared), self.stddev / aggregate.count)
                with np.errstate(over="ignore"):
                    for part in parts:
                        part[...] = noisy
        return super().apply(state, Aggregate(aggregate.count, means), seed)


def find_ties(model: Model, tensors: Tensors) -> Ties:
    """Returns the learned tensors that are one tensor under several names.

    Tensors that share memory are tied. A file does not record that, so equal tensors count as
    tied too, unless they are nearly constant or their names differ only in a layer's number.
    """
    alike = collections.defaultdict(list)
    for name, tensor in tensors.items():
        if name not in model.fixed and tensor.size:
            alike[tensor.dtype, tensor.shape, zlib.crc32(tensor.flat[:1024].tobytes())].append(name)
    return tuple(tie for names in alike.values() for tie in _ties_among(names, tensors))


def _ties_among(names: Sequence[str], tensors: Tensors) -> Iterator[tuple[str, ...]]:
    by_memory = collections.defaultdict(list)
    for name in names:
        by_memory[tensors[name].ctypes.data, tensors[name].strides].append(name)
    groups, first = list(by_memory.values()), tensors[names[0]]
    roles = {re.sub(r"[0-9]+", "", group[0]) for group in groups}
    if (
        len(roles) == len(groups) > 1
        and len(np.unique(first.flat[: 1 << 16].astype(float))) >= _FEWEST_DISTINCT
        and all(np.array_equal(first, tensors[group[0]]) for group in groups)
    ):
        groups = [list(itertools.chain(*groups))]
    return (tuple(group) for group in groups if len(group) > 1)
