"""Rereads a round's uploads, and finds those that stand out in size or direction."""

import array
import dataclasses

import numpy as np

from fedbeam.errors import RunError
from fedbeam.reporting import scores
from fedbeam.reporting.reading import committed_rounds
from fedbeam.reporting.rereading import Rereader
from fedbeam.runs.expiry import Expiry
from fedbeam.runs.history import select_rounds
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import client_name
from fedbeam.storage import Location, StorageOptions

_FEWEST_UPLOADS = 3


@dataclasses.dataclass(frozen=True)
class Outlier:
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
    round: int
    compared: int
    weight: str | None
    """The tensor that each update was divided by."""
    outliers: list[Outlier]
    """The strangest first."""
    changed: list[str]
    """The clients whose upload is gone, or is no longer what the round counted."""
    dominant: Dominant | None


def find_outliers(run: Location, round: int, *, storage_options: StorageOptions = None) -> Outliers:
    """Reads each accepted upload twice, and holds one at a time."""
    opened = Run.open(run, storage_options)
    select_rounds(opened, round, committed_rounds(opened))
    if round <= Expiry.read(opened).uploads:
        raise RunError(f"The uploads of round {round} of {opened} have expired. Try a later round.")
    uploads = Rereader(opened, opened.commit(round))
    paths, sizes, scalars, total = _measure(uploads)
    if len(paths) < _FEWEST_UPLOADS:
        raise RunError(
            f"Round {round} of {opened} has {len(paths)} accepted uploads that are still as it "
            f"counted them, and it takes {_FEWEST_UPLOADS} for one to stand out. "
            "Compare them with `fedbeam inspect`."
        )
    by_path = {path: _cosine(unit, total) for path, _, unit, _ in uploads.read()}
    cosines = np.array([by_path.get(path, np.nan) for path in paths])
    weight, examples = uploads.deltas.weigh(scalars)
    amounts = np.maximum(scalars[examples], 1) if examples else np.ones_like(sizes)
    ratios, by_size = scores.score_sizes(sizes / amounts if weight else sizes, amounts)
    by_kind = {"size": by_size, "direction": scores.score_directions(cosines)}
    overall = np.hypot(*by_kind.values())
    count = np.count_nonzero(overall > scores.THRESHOLD)
    outliers = [
        Outlier(
            client=client_name(paths[at]),
            stands_out=[
                kind for kind, score in by_kind.items() if score[at] > scores.THRESHOLD / 2
            ],
            size=float(ratios[at]),
            cosine=None if np.isnan(cosines[at]) else float(cosines[at]),
            examples=float(scalars[examples][at]) if examples else None,
            score=float(overall[at]),
        )
        for at in np.argsort(-overall, kind="stable")[:count]
    ]
    share = float(amounts.max() / amounts.sum())
    dominant = Dominant(client_name(paths[amounts.argmax()]), share) if share > 0.5 else None
    changed = sorted(map(client_name, uploads.changed))
    return Outliers(round, len(paths), weight, outliers, changed, dominant)


def _measure(uploads: Rereader) -> tuple[list[str], np.ndarray, dict[str, np.ndarray], np.ndarray]:
    """The uploads' paths, lengths and scalars, and the sum of their directions."""
    paths, sizes, total = [], array.array("d"), np.zeros(0)
    scalars = {name: array.array("d") for name in uploads.deltas.scalars}
    for path, update, unit, size in uploads.read():
        paths.append(path)
        sizes.append(size)
        for name, values in scalars.items():
            values.append(update.tensor(name).item())
        if not total.size:
            total = unit
        elif total.shape == unit.shape:
            total += unit
    return paths, np.array(sizes), {name: np.array(v) for name, v in scalars.items()}, total


def _cosine(unit: np.ndarray, total: np.ndarray) -> float:
    if unit.shape != total.shape or not unit.any():
        return np.nan
    length = np.linalg.norm(others := total - unit)
    return float(unit @ others / length) if length > 1e-9 else np.nan
