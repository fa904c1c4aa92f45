"""How far each update of a round lies from the others. Medians keep a minority from setting the
standard."""

import numpy as np

THRESHOLD = 3.5
"""In standard deviations, as the median absolute deviation estimates them."""

# Without the lower bounds, trifles would stand out among very like clients. Without the upper
# ones, nothing would among a few unlike ones.
_LOG_SIZE_SPREAD = (0.25, 0.45)
_COSINE_SPREAD = (0.18, 0.3)
_MOST_FITTED = 500


def score_sizes(sizes: np.ndarray, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each size as a multiple of the usual one for that many examples; and its score."""
    if not (moving := sizes > 0).any():
        return np.zeros_like(sizes), np.zeros_like(sizes)
    log_sizes, log_examples = np.log(np.where(moving, sizes, 1)), np.log(examples)
    allowance = _growth(log_examples[moving], log_sizes[moving]) * log_examples
    residuals = (log_sizes - allowance)[moving]
    usual = np.median(residuals)
    # Little data makes a noisy update, so it is not held to be shorter than the typical client's.
    excess = log_sizes - usual - np.maximum(allowance, np.median(allowance[moving]))
    scores = np.maximum(excess, 0) / _spread(residuals - usual, _LOG_SIZE_SPREAD)
    return np.exp(np.minimum(excess, 700)) * moving, scores * moving


def score_directions(cosines: np.ndarray) -> np.ndarray:
    """An update with no direction has the cosine NaN."""
    if not (known := ~np.isnan(cosines)).any():
        return np.zeros_like(cosines)
    usual = np.median(cosines[known])
    scores = (usual - cosines) / _spread(cosines[known] - usual, _COSINE_SPREAD)
    return np.where(cosines < min(usual / 2, usual), scores, 0)


def _growth(log_examples: np.ndarray, log_sizes: np.ndarray) -> float:
    """More examples mean more local steps, so a longer update: at most in proportion.

    This is the Theil-Sen slope, the median over pairs of clients. Between like amounts of data it
    would be noise, so one of a pair must have twice the other's.
    """
    step = -(-len(log_sizes) // _MOST_FITTED)
    across, up = (np.subtract.outer(v[::step], v[::step]) for v in (log_examples, log_sizes))
    if not (apart := across >= np.log(2)).any():
        return 1.0
    return float(np.clip(np.median(up[apart] / across[apart]), 0, 1))


def _spread(deviations: np.ndarray, bounds: tuple[float, float]) -> float:
    return float(np.clip(1.4826 * np.median(np.abs(deviations)), *bounds))
