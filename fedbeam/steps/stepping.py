"""The server step: partials in storage to a round's outputs, in memory."""

import collections
import dataclasses
from collections.abc import Collection, Sequence

from fedbeam.engine import overflow, server
from fedbeam.engine.metrics import encode_metrics
from fedbeam.errors import NotReadyError, SumOverflowError
from fedbeam.runs import paths
from fedbeam.runs.attempts import Attempt
from fedbeam.runs.uploads import client_name
from fedbeam.steps.folding import (
    Partial,
    fold_shard,
    measure_shard,
    read_seed,
    read_verdicts,
)
from fedbeam.steps.tasks import load_aggregation, load_plan, state_files


@dataclasses.dataclass(frozen=True)
class Stepped:
    outputs: dict[str, bytes]
    partials: list[Partial]
    """Those that were merged: after an overflow, not all the ones that were given."""
    moved: float | None


def step(attempt: Attempt, partials: Sequence[Partial]) -> Stepped:
    plan, seed = load_plan(attempt.run), read_seed(attempt)
    aggregation = load_aggregation(attempt.run, attempt.inputs)
    state = server.State(
        savepoint=attempt.run.read(attempt.inputs[paths.SAVEPOINT]),
        intermediate=attempt.run.read(attempt.inputs[paths.INTERMEDIATE])
        if paths.INTERMEDIATE in attempt.inputs
        else None,
    )
    partials = list(partials)
    barred: dict[int, dict[int, str]] = collections.defaultdict(dict)
    while True:
        count = _count_accepted(attempt, partials)
        overflowed: Collection[str] = {name for partial in partials for name in partial.overflowed}
        if not overflowed:
            contents = (attempt.workspace.read(p.path) for p in partials if p.accepted)
            try:
                savepoint, metrics = server.step(
                    plan, aggregation, state, contents, count, seed.derive("server")
                )
                break
            except SumOverflowError as error:
                overflowed = error.totals
        peaks = {
            (partial.shard.position, index): peak
            for partial in partials
            for index, peak in measure_shard(attempt, partial, overflowed).items()
        }
        guilty = overflow.blame(aggregation, overflowed, peaks, attempt.counts.listed)
        for (position, index), reason in guilty.items():
            barred[position][index] = reason
        for position in {position for position, _ in guilty}:
            partials[position] = fold_shard(attempt, partials[position].shard, barred[position])
    moved = server.check_step(state.savepoint, savepoint, metrics)
    del state  # It may be gigabytes.
    outputs = state_files(server.prepare(plan, savepoint, seed.derive("prepare")))
    return Stepped({**outputs, paths.METRICS: encode_metrics(metrics)}, partials, moved)


def read_rejected(attempt: Attempt, partials: Sequence[Partial]) -> dict[str, str]:
    """Client name to reason."""
    return {
        client_name(path): reason
        for partial in partials
        if partial.rejected
        for path, reason in read_verdicts(attempt, partial).reasons.items()
    }


def _count_accepted(attempt: Attempt, partials: Sequence[Partial]) -> int:
    count, needed = sum(p.accepted for p in partials), attempt.run.config().settings.min_clients
    if count < needed:
        reasons = collections.Counter(read_rejected(attempt, partials).values())
        commonest = "; ".join(f"{n} for: {reason}" for reason, n in reasons.most_common(3))
        raise NotReadyError(
            f"Round {attempt.round} has {count} good uploads in {attempt.uploads} and needs "
            f"{needed}. Rejected {commonest}. Run it again when more have arrived."
        )
    return count
