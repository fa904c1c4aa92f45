"""What an open round needs for secure aggregation: its cohorts' terms, checks and storage."""

import dataclasses
import math
import numbers
import threading
from collections.abc import Iterable, Sequence

import numpy as np

from fedbeam import checkpoints
from fedbeam.engine.aggregators.masked import LARGEST_COHORT, require_cohort_fits
from fedbeam.engine.sizes import find_outliers
from fedbeam.errors import DataError, UsageError
from fedbeam.formats import cohort
from fedbeam.protos import devices_pb2 as pb
from fedbeam.runs import paths
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import clients_in, list_waiting
from fedbeam.serving.protocols.secure_exchange import (
    Exchange,
    parse_masked,
    sum_masked,
    threshold_for,
)
from fedbeam.serving.spools import Spool
from fedbeam.steps.tasks import Task, read_cohort_keys

STEP_TIMEOUT = 60.0
_FRAMING_BYTES = 1024  # For each vector of a masked upload, beside its name.


@dataclasses.dataclass(frozen=True)
class CohortSettings:
    """The options of `fedbeam serve` for secure aggregation."""

    size: int | None = None
    """By default the round's goal, or the largest size if that is less."""
    step_timeout: float = STEP_TIMEOUT
    has_deadline: bool = False
    """Whether a round may close short of its goal."""

    def __post_init__(self) -> None:
        size, seconds = self.size, self.step_timeout
        if not (
            size is None or (isinstance(size, numbers.Integral) and 2 <= size <= LARGEST_COHORT)
        ):
            raise UsageError(f"--cohort-size is {size!r}. Give 2 to {LARGEST_COHORT} devices.")
        if not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
            raise UsageError(f"--step-timeout is {seconds!r}. Give a time above 0, such as 60s.")


class SecureRound:
    """A round's terms for cohorts, and the checks and writes that workers do for them.

    Raises:
        UsageError: No cohort of this size could be unmasked.
    """

    def __init__(self, run: Run, number: int, task: Task, goal: int, settings: CohortSettings):
        assert task.masking is not None
        self._run, self._number, self._masking = run, number, task.masking
        self._validator, self._rules = task.masking.plain_validator(True), task.size_rules
        self._validating = threading.Lock()
        min_clients = run.config().settings.min_clients  # It may have risen past the size.
        size = max(settings.size or min(goal, LARGEST_COHORT), min_clients)
        self.settings, self.size = settings, int(size)
        check_size(self.size, min_clients)
        self.threshold = threshold_for(self.size)
        self.fewest = max(self.threshold, min_clients)
        """The fewest devices whose total is ever unmasked."""
        self.promise = pb.SecureAggregationInfo(
            minimum_clients_in_server_visible_aggregate=self.fewest
        )
        self.vectors = [each.in_cohort(self.size) for each in task.masking.inputs]
        self.masked_limit = sum(
            each.packed_bytes + len(each.name.encode()) + _FRAMING_BYTES for each in self.vectors
        )
        self.plain_limit = task.masking.plain.upload_limit
        self.cohort_bytes = self.size * (self.masked_limit + task.masking.plain.update_bytes)
        self.counted = set(self._stored_devices())
        """The devices in the round's stored cohorts, including those of an earlier server."""

    def new_exchange(self) -> Exchange:
        return Exchange(self.vectors, self.size, self.threshold, self.fewest)

    def check(self, masked: Spool, plain: Spool | None) -> list[float]:
        """Returns the sizes of a device's checkpoint, or raises DataError if it may not count."""
        parse_masked(self.vectors, masked.read())
        checkpoint = self._checkpoint(plain)
        with self._validating:
            return self._masking.check_checkpoint(self._validator, checkpoint)

    def find_outliers(self, sizes: Sequence[list[float]]) -> dict[int, str]:
        """Returns, by place, the reason for each checkpoint that is absurd beside the others."""
        return find_outliers(np.array(sizes, float), self._rules) if any(sizes) else {}

    def store(self, keys: cohort.CohortKeys, uploads: Sequence[tuple[Spool, Spool | None]]) -> str:
        """Stores a cohort, and returns its name. Its upload, which makes it count, comes last."""
        sums = sum_masked(self.vectors, (masked.read() for masked, _ in uploads))
        plain = [self._checkpoint(each) for _, each in uploads]
        name, upload, private = cohort.encode(keys, sums, plain)
        self._run.folder.write(paths.cohort_keys(self._number, name), private)
        self._run.uploads(self._number).write(name, upload)
        return name

    def _checkpoint(self, plain: Spool | None) -> bytes:
        if not self._masking.plain.inputs:
            return checkpoints.encode({})
        if plain is None:
            raise DataError("it has no checkpoint beside its masked vectors")
        return plain.read()

    def _stored_devices(self) -> Iterable[str]:
        for name in list_waiting(self._run, self._number):
            if clients_in(name) > 1 and (keys := read_cohort_keys(self._run, self._number, name)):
                try:
                    yield from cohort.decode_keys(keys).devices
                except DataError:  # The round will reject this cohort.
                    continue


def check_size(size: int, min_clients: int) -> None:
    """Raises UsageError if no cohort of this size could be unmasked."""
    require_cohort_fits(min_clients)
    if size < max(min_clients, 2):
        why = "the run's --min-clients" if size < min_clients else "two"
        raise UsageError(
            f"A cohort of {size} could never be unmasked, as no total may cover fewer devices "
            f"than {why}. Give a --cohort-size of {max(min_clients, 2)} or more."
        )
