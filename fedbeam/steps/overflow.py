"""Decides which uploads to reject when finite updates make a sum overflow."""

from collections.abc import Collection, Sequence

import numpy as np

from fedbeam.engine import sizes
from fedbeam.engine.aggregators import MayOverflow
from fedbeam.errors import RoundError
from fedbeam.runs.attempts import Partial
from fedbeam.steps.rereading import reread
from fedbeam.steps.tasks import Task

CHANGED = "it changed while the round was reading it"


def find_overflowing(
    task: Task, partials: Sequence[Partial], totals: Collection[str]
) -> dict[int, str]:
    """Returns the uploads that are a million times the others in a sum that overflows.

    Each is named by its place among the accepted ones. This reads them all again, on one worker.

    Raises:
        RoundError: There are none, so the honest total does not fit.
    """
    aggregator = task.aggregator
    assert isinstance(aggregator, MayOverflow)
    shards = (p.read_verdicts().accepted(p.shard.read_listing()) for p in partials)
    accepted = {path: fingerprint for shard in shards for path, fingerprint in shard.items()}
    uploads = reread(task, partials[0].shard.attempt.uploads, accepted)
    peaks = {path: aggregator.peaks(update, totals) for path, _, update in uploads}
    rejected = {row: CHANGED for row, path in enumerate(accepted) if path not in peaks}
    if not rejected and task.compares_uploads:
        reason = "{} is over a million times the others' median, and its sum overflows".format
        names = enumerate(next(iter(peaks.values())))
        rules = [sizes.SizeRule(n, sizes.ABSURD_FACTOR, reason(name)) for n, name in names]
        rejected = sizes.find_outliers(np.array([[*p.values()] for p in peaks.values()]), rules)
    if not rejected:
        raise RoundError(aggregator.explain_overflow(totals))
    return rejected
