"""The server's part of a round, for either phase: from partials to the new state, and on to the
files that the next round's clients start from."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator

import numpy as np

from fedbeam import checkpoints
from fedbeam.checkpoints import Checkpoint, CheckpointReader, Tensors
from fedbeam.checkpoints.tensors import distance, newly_non_finite, state_names
from fedbeam.engine import intrinsics, v1, v2
from fedbeam.engine.aggregation import Aggregation
from fedbeam.engine.graphs.select import Slices
from fedbeam.engine.plan import Plan
from fedbeam.engine.sums import Sums
from fedbeam.errors import DataError, GraphError, RoundError, SumOverflowError
from fedbeam.privacy.seeds import Seed


@dataclasses.dataclass(frozen=True)
class State:
    """A savepoint, and what is made from it for the round that starts there."""

    savepoint: bytes
    client_init: bytes | None = None
    slices: Slices = dataclasses.field(default_factory=dict)
    intermediate: bytes | None = None


def prepare(plan: Plan, savepoint: bytes, seed: Seed) -> State:
    with _graph_failures():
        if plan.phase == "v2":
            client_init, intermediate = v2.prepare(plan, savepoint, seed)
            return State(savepoint, client_init, intermediate=intermediate)
        with plan.runner("prepare").session(seed, len(savepoint)) as session:
            server = v1.Server(plan, session)
            return State(savepoint, server.start(savepoint), server.slices())


def step(
    plan: Plan,
    aggregation: Aggregation,
    state: State,
    partials: Iterable[bytes],
    count: int,
    seed: Seed,
) -> tuple[bytes, Tensors]:
    """Merges the partials of `count` updates in order. Returns the savepoint and the metrics."""
    size = max(aggregation.update_bytes, len(state.savepoint))
    with _graph_failures():
        if plan.phase == "v2":
            aggregate = functools.partial(_aggregate_v2, plan, aggregation, partials, count)
            return v2.result(plan, state.intermediate, aggregate, seed, size)
        with plan.runner("server").session(seed, size) as session:
            server = v1.Server(plan, session)
            server.start(state.savepoint)
            _merge_v1(server, aggregation, partials)
            return server.apply()


def check_step(old: bytes, new: bytes, metrics: Tensors) -> float | None:
    """Refuses a step that went wrong without raising. Returns how far the model moved."""
    for name, value in metrics.items():
        if name.rpartition("/")[2] == "update_non_finite" and value.any():
            raise RoundError(
                f"The plan's server step discarded the round's update as not finite ({name}), "
                "as it does when the total weight is zero. Wait for more uploads, or exclude some."
            )
    before, after = _read_state(old), _read_state(new)
    if diverged := newly_non_finite(before, after):
        raise RoundError(
            f"The server step made {diverged[0]} NaN or infinite. Find the uploads that stand "
            "out and run the round again with --exclude, or use a plan that clips updates."
        )
    return distance(before, after)


def _aggregate_v2(
    plan: Plan, aggregation: Aggregation, partials: Iterable[bytes], count: int
) -> bytes:
    merge = _Merge(aggregation)
    for partial in partials:
        merge.add(partial)
    merge.check()
    return checkpoints.encode(intrinsics.finish(plan.v2.aggregations, merge.sums.totals(), count))


def _merge_v1(server: v1.Server, aggregation: Aggregation, partials: Iterable[bytes]) -> None:
    """The graph does the merge. Our own sums beside it only show whether it overflows."""
    merge, start = _Merge(aggregation), server.read(aggregation.merge_accumulators)
    for partial in partials:
        server.merge(_keep_modular_sums_in_range(aggregation, partial, merge.add(partial)))
    merge.check(newly_non_finite(start, server.read(aggregation.merge_accumulators)))


class _Merge:
    def __init__(self, aggregation: Aggregation) -> None:
        terms = [term.for_merging() for term in aggregation.terms]
        self.sums = Sums(terms, aggregation.wrap_integers)
        self._reader = CheckpointReader(term.source for term in terms) if terms else None

    def add(self, partial: bytes) -> Checkpoint | None:
        if self._reader is None:
            return None
        with np.errstate(all="ignore"):
            self.sums.add(opened := self._reader.open(partial))
        return opened

    def check(self, diverged: Iterable[str] = ()) -> None:
        if overflowed := [*self.sums.overflowed(), *diverged]:
            raise SumOverflowError("", tuple(overflowed))


def _keep_modular_sums_in_range(
    aggregation: Aggregation, partial: bytes, opened: Checkpoint | None
) -> bytes:
    """A V1 merge adds before it reduces, which overflows if the modulus is over half the range.

    Less one modulus, a total means the same and cannot overflow.
    """
    shifted = {
        term.total.name: (opened.tensor(term.total.name) - (modulus - 1) - 1).astype(
            term.total.dtype
        )
        for term in aggregation.terms
        if opened and term.secure and (modulus := term.secure.modulus)
        if term.total.dtype.kind == "i"
        and 2 * (modulus - 1) > np.iinfo(term.total.dtype).max >= modulus
    }
    return checkpoints.encode(checkpoints.decode(partial) | shifted) if shifted else partial


def _read_state(savepoint: bytes) -> Tensors:
    try:
        tensors = checkpoints.decode(savepoint)
    except DataError:  # A plan may keep no state, or keep it in a format of its own.
        return {}
    return {name: tensors[name] for name in state_names(tensors)}


@contextlib.contextmanager
def _graph_failures() -> Iterator[None]:
    try:
        yield
    except GraphError as error:
        raise RoundError(
            f"The server step failed: {error}. Check that the savepoint belongs to this plan, "
            "and look for uploads that stand out."
        ) from None
