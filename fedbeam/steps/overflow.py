"""Decides which uploads to reject when finite updates make a sum overflow.

Among n uploads, one is a suspect if it has a value above 1/n of its dtype's range: without
suspects no sum can overflow. Suspects are rejected if they are few, and far above the typical
upload. Otherwise the dtype is too small for ordinary values, which only the operator can mend.
"""

import statistics
from collections.abc import Collection, Sequence

from fedbeam.errors import RoundError
from fedbeam.runs.attempts import Partial
from fedbeam.steps.rereading import reread
from fedbeam.steps.tasks import Task

_ALWAYS_FEW = 3
_FAR_ABOVE = 16


def find_overflowing(
    task: Task, partials: Sequence[Partial], totals: Collection[str]
) -> list[dict[str, str]]:
    """Returns, for each partial, the uploads to reject and why. Raises if there are none."""
    attempt = partials[0].shard.attempt
    shards = [p.read_verdicts().accepted(p.shard.read_listing()) for p in partials]
    accepted = {path: fingerprint for shard in shards for path, fingerprint in shard.items()}
    peaks = dict.fromkeys(accepted, (float("inf"), "a tensor"))  # For those that have changed.
    for path, _, update in reread(task, attempt.uploads, accepted):
        peaks[path] = max((share, n) for n, share in task.aggregator.peaks(update, totals).items())
    bar = 1 / attempt.counts.listed
    others = [share for share, _ in peaks.values() if share <= bar]
    if others and len(peaks) - len(others) <= max(_ALWAYS_FEW, len(peaks) // 2):
        bar = max(bar, _FAR_ABOVE * statistics.median_low(others))
        reason = "{} is so large that its sum overflows".format
        rejected = [
            {p: reason(peaks[p][1]) for p in shard if peaks[p][0] > bar} for shard in shards
        ]
        if any(rejected):
            return rejected
    raise RoundError(task.aggregator.explain_overflow(totals))
