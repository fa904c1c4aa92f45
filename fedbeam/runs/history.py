"""Past rounds: which ones a user means, and what each came to."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from fedbeam.errors import CorruptRunError, MissingFileError, RunError, StorageError, UsageError
from fedbeam.runs import paths, records
from fedbeam.runs.expiry import Expiry
from fedbeam.runs.records import Commit, ShardListing, Verdicts
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import clients_in, list_uploads

Rounds = str | int | Iterable[int] | None
"""A number, several, or text such as `3`, `3-7`, `3-` or `1,4-6`."""

_SPAN = re.compile(r"([0-9]{1,9})(?:(-|\u2013|\.\.)([0-9]{0,9}))?")


@dataclasses.dataclass(frozen=True)
class RoundResult:
    """What a committed round came to."""

    round: int
    accepted: int
    rejected: dict[str, str] | None
    """Client name to reason; `None` once the round's uploads have expired."""
    metrics: dict[str, Any]
    savepoint: str
    """Its path or URL."""
    client_init: str | None
    """The path or URL of the next round's."""
    commit: Commit = dataclasses.field(repr=False)
    already_done: bool = False
    """Whether an earlier call, or a rival driver, committed the round."""


def round_result(run: Run, commit: Commit, expiry: Expiry | None = None) -> RoundResult:
    """Returns what a commit came to. Passing the run's `expiry` saves reading it."""
    client_init = commit.outputs.get(paths.CLIENT_INIT)
    return RoundResult(
        round=commit.round,
        accepted=commit.counts.accepted,
        rejected=_read_rejected(run, commit, expiry or Expiry.read(run)),
        metrics=read_metrics(run, commit),
        savepoint=run.folder.locate(commit.outputs[paths.SAVEPOINT].path),
        client_init=run.folder.locate(client_init.path) if client_init else None,
        commit=commit,
    )


def encode_metrics(metrics: Mapping[str, Any]) -> bytes:
    """Returns a round's metrics, which are NumPy values, as strict JSON."""
    plain = {name: _plain(value.tolist()) for name, value in metrics.items()}
    return json.dumps(plain, indent=1, sort_keys=True, allow_nan=False).encode() + b"\n"


def read_metrics(run: Run, commit: Commit) -> dict[str, Any]:
    has_metrics = paths.METRICS in commit.outputs
    return json.loads(run.read_output(commit, paths.METRICS)) if has_metrics else {}


def read_savepoint(run: Run, round: int) -> bytes:
    return run.read_output(run.commit(round), paths.SAVEPOINT)


def read_shards(run: Run, commit: Commit) -> Iterator[tuple[ShardListing, Verdicts]]:
    """Yields the listing and the verdicts of each of a commit's shards."""
    record = run.record(commit)
    for listing, verdicts in zip(record.listings, record.verdicts, strict=True):
        yield run.read_record(listing, ShardListing), run.read_record(verdicts, Verdicts)


def late_uploads(run: Run, commit: Commit) -> list[str]:
    """Returns the uploads that arrived after the round was listed, and were never used."""
    late = set(list_uploads(run.resolve(commit.uploads)))
    for file in run.record(commit).listings:
        listing = run.read_record(file, ShardListing)
        late.difference_update(listing.uploads, listing.excluded, listing.duplicates)
    return sorted(late)


def keep_late_counts(run: Run, commits: Iterable[Commit]) -> None:
    """Stores how many late uploads these rounds have, before the uploads expire."""
    counts = {}
    for commit in commits:
        with contextlib.suppress(StorageError, CorruptRunError):  # No count may hold up a deletion.
            counts[commit.round] = sum(map(clients_in, late_uploads(run, commit)))
    if counts:
        run.folder.write(paths.LATE, records.dump(read_late_counts(run) | counts))


def read_late_counts(run: Run) -> dict[int, int]:
    """Returns how many late uploads each round had when it expired."""
    try:
        return msgspec.json.decode(run.folder.read(paths.LATE), type=dict[int, int])
    except (MissingFileError, msgspec.DecodeError):
        return {}


def committed_rounds(run: Run) -> range:
    return range(run.info.first_round + 1, run.last_round() + 1)


def select_rounds(run: Run, wanted: Rounds, available: range) -> list[int]:
    """Returns the rounds that a user means, by default all that are available."""
    if wanted is None:
        return list(available)
    if isinstance(wanted, str):
        spans = [_parse(part, wanted, available) for part in wanted.replace(" ", "").split(",")]
    else:
        spans = [range(n, n + 1) for n in (wanted if isinstance(wanted, Iterable) else [wanted])]
    for round in (end for span in spans for end in (span[0], span[-1])):
        if round not in available:
            has = f"rounds {available[0]} to {available[-1]}" if available else "no rounds yet"
            raise RunError(f"Round {round} is not among those of {run}, which has {has}.")
    return sorted(set().union(*spans))


def select_savepoints(run: Run, wanted: Rounds) -> list[int]:
    """Returns the rounds whose savepoints a user means, by default the last."""
    last = run.last_round()
    available = range(run.info.first_round, last + 1)
    rounds = select_rounds(run, last if wanted is None else wanted, available)
    if (
        not rounds
        or rounds[0] == last
        or run.folder.exists(run.commit(rounds[0]).outputs[paths.SAVEPOINT].path)
    ):
        return rounds
    try:
        expired = Expiry.read(run).savepoints
    except StorageError:  # An analyst may not read the marks, which are private.
        expired = rounds[0]
    if rounds[0] <= expired:
        raise RunError(
            f"The savepoint of round {rounds[0]} of {run} has expired. "
            f"Choose round {expired + 1} or a later one."
        )
    return rounds


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # NaN, Infinity or -Infinity, as a string.
    return value


def _parse(part: str, whole: str, available: range) -> range:
    if match := _SPAN.fullmatch(part):
        first = int(match[1])
        last = first if not match[2] else int(match[3] or max(first, available.stop - 1))
        if first <= last:
            return range(first, last + 1)
    raise UsageError(f"Cannot read the rounds {whole!r}. Write them as 3, 3-7, 3- or 1,4-6.")


def _read_rejected(run: Run, commit: Commit, expiry: Expiry) -> dict[str, str] | None:
    if commit.round <= expiry.uploads:
        return None
    try:
        return run.record(commit).rejected if commit.counts.rejected else {}
    except CorruptRunError:
        if commit.round <= Expiry.read(run).uploads:  # It expired this very moment.
            return None
        raise
