"""Secure sums under masks: each upload is a cohort, whose total the fold unmasks and adds."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from fedbeam.compression import Buffer
from fedbeam.engine.aggregation import Aggregation, Meaning
from fedbeam.engine.aggregators import Aggregate, Fold, Folded, Uploads
from fedbeam.engine.aggregators.sums import SumAggregator, Sums
from fedbeam.engine.validation import Validator
from fedbeam.errors import DataError, PlanError, UsageError
from fedbeam.formats import cohort as stored
from fedbeam.formats.cohort import Cohort, CohortKeys
from fedbeam.formats.update import Update
from fedbeam.privacy.masking import LARGEST_MODULUS, Vector
from fedbeam.privacy.seeds import Seed
from fedbeam.privacy.sharing import KeyPair

LARGEST_COHORT = 100
_FRAMING_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class MaskedInput:
    """A tensor that devices send only under masks."""

    tensor: str
    vector: str
    """Its name in the protocol."""
    length: int
    maximum: int
    """The largest value that the plan allows one device."""
    modulus: int | None
    """The plan's own, if its sum is modular."""

    def in_cohort(self, size: int) -> Vector:
        """Returns its vector for a cohort of this size, or raises UsageError."""
        modulus = max(self.modulus or 1 << (size * self.maximum).bit_length(), 2)
        if modulus > LARGEST_MODULUS:
            raise UsageError(
                f"The secure sum of {self.tensor} over {size} devices needs more than the "
                "protocol's 62 bits. Lower --cohort-size, or give the plan a smaller bound."
            )
        return Vector(self.vector, self.length, modulus)


@dataclasses.dataclass(frozen=True)
class Masking:
    """What each device of a round sends: masked vectors, and a checkpoint of the other tensors."""

    inputs: list[MaskedInput]
    plain: Aggregation
    """What the plan does with the checkpoint."""
    plain_validator: Callable[[bool], Validator]

    @property
    def upload_limit(self) -> int:
        """The most bytes that a stored cohort may have: all that its devices may send."""
        vectors = sum(8 * each.length for each in self.inputs)
        return LARGEST_COHORT * (self.plain.upload_limit + vectors) + _FRAMING_BYTES

    def check_checkpoint(self, validator: Validator, checkpoint: Buffer) -> list[float]:
        """Checks a device's checkpoint and returns its measured sizes, or raises DataError."""
        update = validator.open(checkpoint)
        for each in self.inputs:
            if each.tensor in update.specs or each.vector in update.specs:
                raise DataError(f"it holds the secure input {each.tensor} in the clear")
        with np.errstate(all="ignore"):
            return validator.check(update)


def find_masked(aggregation: Aggregation) -> tuple[str, ...]:
    """Returns the names of a plan's secure inputs, or raises PlanError if one cannot be masked."""
    names = tuple(dict.fromkeys(a.source.name for a in aggregation.accumulators if a.secure))
    plain = {n for a in aggregation.accumulators if not a.secure for n in (a.source.name, a.weight)}
    for name in names:
        if name in plain or not aggregation.inputs[name].size:
            cause = "also needs it in the clear" if name in plain else "gives it no values"
            raise PlanError(
                f"The plan takes a secure sum of {name} but {cause}, which secure aggregation "
                "cannot do. Change the plan, or pass --clear-secure-sums if its clients allow that."
            )
    return names


def require_cohort_fits(min_clients: int) -> None:
    """Raises UsageError if no cohort is large enough to be unmasked."""
    if min_clients > LARGEST_COHORT:
        raise UsageError(
            f"A cohort has at most {LARGEST_COHORT} devices, and none is unmasked with fewer than "
            f"--min-clients, {min_clients}. Lower that, and keep a high --goal."
        )


def masked_inputs(aggregation: Aggregation, phase: str) -> list[MaskedInput]:
    """Returns a round's masked inputs."""
    found = []
    for name in aggregation.masked:
        bounds = [a.secure for a in aggregation.accumulators if a.source.name == name and a.secure]
        moduli = {bound.modulus for bound in bounds}
        spec, vector = aggregation.inputs[name], name + ":0" * (phase == "v2")
        maximum = min([int(np.iinfo(spec.dtype).max), *(bound.maximum for bound in bounds)])
        modulus = moduli.pop() if len(moduli) == 1 else None
        found.append(MaskedInput(name, vector, spec.size or 0, max(maximum, 0), modulus))
    return found


def plain_part(aggregation: Aggregation) -> Aggregation:
    """Returns what a plan does with the tensors that are not masked."""
    masked, meaning = aggregation.masked, aggregation.meaning
    # Without its weight, a delta's length says nothing.
    deltas = tuple(delta for delta in meaning.deltas if delta.weight not in masked)
    counts = tuple(name for name in meaning.counts if name not in masked)
    return dataclasses.replace(
        aggregation,
        inputs={name: spec for name, spec in aggregation.inputs.items() if name not in masked},
        accumulators=tuple(a for a in aggregation.accumulators if a.source.name not in masked),
        meaning=Meaning(counts, deltas, meaning.clipped),
        masked=(),
    )


class CohortValidator:
    """Opens stored cohorts. A cohort's sizes are the largest of its devices'."""

    def __init__(
        self, masking: Masking, read_keys: Callable[[str], bytes | None], min_clients: int
    ) -> None:
        self._masking, self._read_keys, self._min_clients = masking, read_keys, min_clients
        self._plain = masking.plain_validator(True)

    def open(self, upload: Any) -> Cohort:
        if isinstance(upload, DataError):
            raise upload
        cohort = stored.decode(upload, self._read_keys)
        vectors = {each.vector: each.length for each in self._masking.inputs}
        if vectors != {name: len(cohort.masked_sum(name)) for name in cohort.keys.moduli}:
            raise DataError("its cohort summed the vectors of another plan")
        cohort.members = [self._plain.open(each) for each in cohort.checkpoints()]
        return cohort

    def check(self, update: Update) -> list[float]:
        assert isinstance(update, Cohort)
        if len(update.members) < self._min_clients:
            raise DataError("its cohort has fewer devices than the run's --min-clients")
        return [max(column) for column in zip(*map(self._plain.check, update.members), strict=True)]


class MaskedAggregator:
    """Gives a plan's own aggregator each device's plain tensors, and each cohort's totals."""

    def __init__(self, sums: SumAggregator, masking: Masking) -> None:
        self._sums, self._masking = sums, masking

    @contextlib.contextmanager
    def fold(self, seed: Seed, careful: bool) -> Iterator[Fold]:
        with self._sums.fold(seed, careful) as sums:
            assert isinstance(sums, Sums)
            yield _CohortFold(sums, self._masking.inputs)

    def merge(self, partials: Folded, count: int) -> Aggregate:
        return self._sums.merge(partials, count)

    def peaks(self, update: Update, totals: Collection[str]) -> dict[str, float]:
        assert isinstance(update, Cohort)
        found = [self._sums.peaks(member, totals) for member in update.members]
        return {name: max(each[name] for each in found) for name in found[0]}

    def explain_overflow(self, totals: Collection[str]) -> str:
        return self._sums.explain_overflow(totals)


class _CohortFold:
    def __init__(self, sums: Sums, inputs: list[MaskedInput]) -> None:
        self._sums, self._inputs = sums, inputs

    def read(self, uploads: Uploads) -> Iterable[Any]:
        return uploads

    def add(self, update: Update) -> None:
        assert isinstance(update, Cohort)
        totals = unmask(update.keys, {name: update.masked_sum(name) for name in update.keys.moduli})
        for each in self._inputs:
            if int(totals[each.vector].max()) > len(update.members) * each.maximum:
                raise DataError(
                    f"its total of {each.tensor} is more than its devices may send, so one of "
                    "them broke the bound or sent a wrong share"
                )
        for member in update.members:
            self._sums.add(member)
        self._sums.add_masked({each.tensor: totals[each.vector] for each in self._inputs})

    def finish(self) -> tuple[Buffer, list[str]]:
        return self._sums.finish()


def unmask(keys: CohortKeys, masked_sums: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the totals of a cohort's inputs, from the sums of its masked vectors."""
    add: list[bytes] = []
    subtract = [device.self_key for device in keys.included]
    for gone in keys.dropped:
        pair = KeyPair(gone.noise_key)
        for device in keys.included:
            undo = add if gone.position > device.position else subtract
            undo.append(pair.agree(device.public_noise_key))
    return {
        name: Vector(name, len(own), keys.moduli[name]).add_masks(own, keys.session, add, subtract)
        for name, own in masked_sums.items()
    }
