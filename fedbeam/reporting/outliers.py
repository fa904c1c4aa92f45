"""Finds the uploads of a round that stand out in size or direction.

Each is compared with medians, so that a minority cannot set the standard.
"""

import dataclasses
import sys
from collections.abc import Iterator

import numpy as np

from fedbeam.errors import RunError
from fedbeam.runs.expiry import Expiry
from fedbeam.runs.history import committed_rounds, read_shards, select_rounds
from fedbeam.runs.records import Fingerprints
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import client_name
from fedbeam.steps.rereading import reread
from fedbeam.steps.tasks import Task, load_task
from fedbeam.storage import Folder, Location, StorageOptions

_FEWEST_UPLOADS = 3
_THRESHOLD = 3.5
"""In standard deviations, as the median absolute deviation estimates them."""

# Bounds on the standard deviation. Without the lower one, tiny differences would stand out among
# similar clients. Without the upper one, nothing would among a few dissimilar ones.
_LOG_SIZE_SPREAD = (0.25, 0.45)
_COSINE_SPREAD = (0.18, 0.3)
_MOST_FITTED = 500


@dataclasses.dataclass(frozen=True)
class Outlier:
    """A client whose update stands out."""

    client: str
    stands_out: list[str]
    """In "size", "direction" or both."""
    size: float
    """As a multiple of what is usual for a client with as many examples."""
    cosine: float | None
    """With the mean direction of the other updates."""
    examples: float | None
    score: float


@dataclasses.dataclass(frozen=True)
class Dominant:
    """A client that claims most of a round's examples. No update can show whether that is true."""

    client: str
    share: float


@dataclasses.dataclass(frozen=True)
class Outliers:
    """What comparing a round's uploads found."""

    round: int
    compared: int
    weight: str | None
    """The tensor that each update was divided by."""
    outliers: list[Outlier]
    """The strangest first."""
    changed: list[str]
    """The clients whose upload is gone, or is no longer what the round counted."""
    dominant: Dominant | None
    noise: bool
    """Whether the round added noise, so that it cannot be redone from the same uploads."""


def find_outliers(run: Location, round: int, *, storage_options: StorageOptions = None) -> Outliers:
    """Returns a round's outliers. It reads each accepted upload twice, and holds one at a time."""
    opened = Run.open(run, storage_options)
    select_rounds(opened, round, committed_rounds(opened))
    expiry = Expiry.read(opened)
    if round <= expiry.uploads:
        raise RunError(f"The uploads of round {round} of {opened} have expired. Try a later round.")
    commit = opened.commit(round)
    if commit.config.is_masked:
        raise RunError(
            f"Round {round} of {opened} used secure aggregation, which hides each device's update, "
            "so none can stand out. Leave out --outliers to see its cohorts."
        )
    inputs = None if expiry.prevents_replay(round) else commit.inputs
    task, folder = load_task(opened, commit.config, round, inputs), opened.resolve(commit.uploads)
    shards = (verdicts.accepted(listing) for listing, verdicts in read_shards(opened, commit))
    accepted = {path: fingerprint for shard in shards for path, fingerprint in shard.items()}
    paths, rows, total = [], [], np.zeros(0)
    for path, unit, *numbers in _read_directions(task, folder, accepted):
        paths.append(path)
        rows.append(numbers)
        if not total.size:
            total = unit
        elif total.shape == unit.shape:
            total += unit
    if len(paths) < _FEWEST_UPLOADS:
        raise RunError(
            f"Round {round} of {opened} has {len(paths)} accepted uploads that are still as it "
            f"counted them, and it takes {_FEWEST_UPLOADS} for one to stand out. "
            "Compare them with `fedbeam inspect`."
        )
    second_pass = _read_directions(task, folder, accepted)
    by_path = {path: _cosine(unit, total) for path, unit, *_ in second_pass}
    cosines = np.array([by_path.get(path, np.nan) for path in paths])
    lengths, weights, examples = np.array(rows, float).T
    amounts = np.fmax(examples, 1)
    ratios, by_size = _score_sizes(lengths / np.where(weights > 0, weights, 1), amounts)
    by_kind = {"size": by_size, "direction": _score_directions(cosines)}
    overall = np.hypot(*by_kind.values())
    count = np.count_nonzero(overall > _THRESHOLD)
    outliers = [
        Outlier(
            client=client_name(paths[at]),
            stands_out=[kind for kind, score in by_kind.items() if score[at] > _THRESHOLD / 2],
            size=float(ratios[at]),
            cosine=None if np.isnan(cosines[at]) else float(cosines[at]),
            examples=None if np.isnan(examples[at]) else float(examples[at]),
            score=float(overall[at]),
        )
        for at in np.argsort(-overall, kind="stable")[:count]
    ]
    share = float(amounts.max() / amounts.sum())
    dominant = Dominant(client_name(paths[amounts.argmax()]), share) if share > 0.5 else None
    changed = sorted(map(client_name, accepted.keys() - (by_path.keys() & set(paths))))
    weight = task.delta_reader().weight if (weights != 1).any() else None
    return Outliers(
        round, len(paths), weight, outliers, changed, dominant, commit.config.task.noise
    )


def _read_directions(
    task: Task, folder: Folder, accepted: Fingerprints
) -> Iterator[tuple[str, np.ndarray, float, float, float | None]]:
    """Yields each upload's path, its delta's direction and length, its weight and its examples."""
    deltas = task.delta_reader()
    for path, _, update in reread(task, folder, accepted):
        parts, weight, examples = deltas.read(update)
        vector = np.concatenate([np.zeros(0), *(part.real.ravel() for part in parts)], dtype=float)
        # Scaled first, so that no square overflows.
        peak = float(np.abs(np.nan_to_num(vector, copy=False)).max(initial=0))
        vector /= peak or 1
        length = float(np.linalg.norm(vector))
        vector /= length or 1
        yield path, vector, min(length * peak, sys.float_info.max), weight, examples


def _cosine(unit: np.ndarray, total: np.ndarray) -> float:
    """Returns the cosine between one direction and the sum of the others, or NaN."""
    if unit.shape != total.shape or not unit.any():
        return np.nan
    others = total - unit
    length = np.linalg.norm(others)
    return float(unit @ others / length) if length > 1e-9 else np.nan


def _score_sizes(sizes: np.ndarray, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each size as a multiple of the usual one for that many examples, and its score."""
    moving = sizes > 0
    if not moving.any():
        return np.zeros_like(sizes), np.zeros_like(sizes)
    log_sizes, log_examples = np.log(np.where(moving, sizes, 1)), np.log(examples)
    allowance = _growth(log_examples[moving], log_sizes[moving]) * log_examples
    residuals = (log_sizes - allowance)[moving]
    usual = np.median(residuals)
    # Little data makes a noisy update, so it is not held to be shorter than the typical client's.
    excess = log_sizes - usual - np.maximum(allowance, np.median(allowance[moving]))
    scores = np.maximum(excess, 0) / _spread(residuals - usual, _LOG_SIZE_SPREAD)
    return np.exp(np.minimum(excess, 700)) * moving, scores * moving


def _score_directions(cosines: np.ndarray) -> np.ndarray:
    """Returns each cosine's score. An update with no direction has NaN, and scores 0."""
    known = ~np.isnan(cosines)
    if not known.any():
        return np.zeros_like(cosines)
    usual = np.median(cosines[known])
    scores = (usual - cosines) / _spread(cosines[known] - usual, _COSINE_SPREAD)
    return np.where(cosines < min(usual / 2, usual), scores, 0)


def _growth(log_examples: np.ndarray, log_sizes: np.ndarray) -> float:
    """Returns the power, from 0 to 1, by which an update's size grows with its examples.

    This is the Theil-Sen slope, the median over pairs of clients. A pair counts only if one
    has twice the other's examples, since the slope between similar clients is noise.
    """
    step = -(-len(log_sizes) // _MOST_FITTED)
    across, up = (np.subtract.outer(v[::step], v[::step]) for v in (log_examples, log_sizes))
    apart = across >= np.log(2)
    if not apart.any():
        return 1.0
    return float(np.clip(np.median(up[apart] / across[apart]), 0, 1))


def _spread(deviations: np.ndarray, bounds: tuple[float, float]) -> float:
    return float(np.clip(1.4826 * np.median(np.abs(deviations)), *bounds))
