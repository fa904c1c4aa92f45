"""Gathers devices into cohorts, and takes each cohort through its steps and their deadlines.

Only the event loop's thread runs this.
"""

import asyncio
import dataclasses
import enum
import time

from google.protobuf.message import Message

from fedbeam.errors import FedbeamError, RoundClosedError
from fedbeam.protos import devices_pb2 as pb
from fedbeam.serving.app import ServerState
from fedbeam.serving.open_round import OpenRound
from fedbeam.serving.protocols.secure_exchange import CohortFailure
from fedbeam.serving.secure_round import SecureRound
from fedbeam.serving.spools import Spool

clock = time.monotonic

_TICK_SECONDS = 0.02
_CLOSED = "its round is closed"


class Step(enum.IntEnum):
    START, KEYS, SHARES, SUBMIT, UNMASK = range(5)


@dataclasses.dataclass(eq=False)
class Member:
    """One device's attempt at a round. It outlives its cohort, to answer repeated calls."""

    id: str
    """The round's id and a digest of the session, as each of the device's tokens begins."""
    device: str
    """The name that its key is tied to, or else a digest of its id."""
    upload_limits: dict[str, int]
    last_seen: float = 0
    cohort: "Cohort | None" = None
    position: int = 0
    step: Step = Step.START
    """The last step whose message was taken."""
    results: dict[Step, Message] = dataclasses.field(default_factory=dict)
    dismissal: str | None = None
    """Why it will not count."""
    is_awaited: bool = True
    spools: dict[str, Spool] = dataclasses.field(default_factory=dict)
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)
    sizes: list[float] = dataclasses.field(default_factory=list)
    answers: dict[tuple[Step, bytes], tuple[int, bytes]] = dataclasses.field(default_factory=dict)
    """The status and body that each distinct call got."""
    lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)

    def is_due(self, step: Step) -> bool:
        """Whether its cohort is waiting for its message of this step."""
        is_open = self.cohort is not None and self.cohort.step == step
        return is_open and self.is_awaited and self.step == step - 1

    def drop(self, reason: str) -> None:
        """Stops waiting for the device. One that has submitted stays included."""
        self.is_awaited = False
        if self.step < Step.SUBMIT:
            self.dismiss(reason)

    def dismiss(self, reason: str) -> None:
        self.dismissal, self.is_awaited = self.dismissal or reason, False
        self.release()

    def release(self) -> None:
        while self.spools:
            self.spools.popitem()[1].release()


class Cohort:
    """Devices that mask their inputs for one another. If it fails, it leaves nothing behind."""

    def __init__(
        self, state: ServerState, round: OpenRound, secure: SecureRound, members: list[Member]
    ) -> None:
        self._state, self._members = state, members
        self.round, self.secure, self.exchange = round, secure, secure.new_exchange()
        self.step: Step | None = Step.KEYS
        """The one that takes messages now."""
        for position, member in enumerate(members):
            member.cohort, member.position = self, position

    @property
    def live(self) -> dict[int, Member]:
        return {each.position: each for each in self._members if not each.dismissal}

    async def run(self) -> None:
        try:
            await self._run_steps()
            self._state.health.cohort_ended("stored")
        except CohortFailure as failure:
            self._fail(failure.outcome, str(failure))
        except RoundClosedError:
            self._fail("round_closed", _CLOSED)
        except (FedbeamError, OSError) as error:  # The cause names paths: not for devices.
            self._fail("storage", "the server cannot reach its storage", f" {error}")
        except Exception as error:
            self._state.log.fault(error)
            self._fail("fault", "the server failed")
        finally:
            self.step = None
            del self.exchange
            for member in self._members:
                member.release()
                member.cohort = None

    async def _run_steps(self) -> None:
        await self._collect(Step.KEYS)
        keys = pb.AdvertiseKeysResponse(key_list=self.exchange.close_keys(self.live))
        for member in self.live.values():
            member.results[Step.KEYS] = keys

        await self._collect(Step.SHARES)
        for position, shares in self.exchange.close_shares(self.live).items():
            self._members[position].results[Step.SHARES] = pb.ShareKeysResponse(shares=shares)

        await self._collect(Step.SUBMIT)
        await self._drop_outliers()
        included = self.live
        request = self.exchange.close_inputs(included)
        # From here on the round waits for the cohort, so that none is unmasked in vain.
        await self.round.in_worker(self.round.require_uncommitted)
        with self.round.inbox.hold(len(included)) as on_stored:
            for member in included.values():
                member.results[Step.SUBMIT] = pb.SubmitSecureAggregationResultResponse(
                    request=request
                )
            # Any `threshold` answers would do, but each further one is a check on the others.
            await self._collect(Step.UNMASK)
            await self.round.in_worker(on_stored, await self._store(list(included.values())))

    async def _collect(self, step: Step) -> None:
        """Takes a step's messages until all have come or its time is up, and drops the silent."""
        self.step, end = step, clock() + self.secure.settings.step_timeout
        while (silent := [m for m in self._members if m.is_due(step)]) and clock() < end:
            if self.round.is_closed:
                break
            await asyncio.sleep(_TICK_SECONDS)
        self.step = None
        if self.round.is_closed and (step != Step.UNMASK or self._lacks_responses()):
            raise RoundClosedError(_CLOSED)
        for member in silent:
            member.drop("it missed a step's deadline")

    def _lacks_responses(self) -> bool:
        return sum(each.step == Step.UNMASK for each in self._members) < self.secure.threshold

    async def _drop_outliers(self) -> None:
        members = list(self.live.values())
        sizes = [member.sizes for member in members]
        for place, reason in (await self.round.in_worker(self.secure.find_outliers, sizes)).items():
            self._state.report_invalid(self.round, reason)
            members[place].dismiss(f"its update is invalid: {reason}")

    async def _store(self, included: list[Member]) -> str:
        keys = await self.round.in_worker(self.exchange.close_responses)
        keys = dataclasses.replace(keys, devices=[member.device for member in included])
        uploads = [(member.spools["masked"], member.spools.get("plain")) for member in included]
        self.secure.counted.update(keys.devices)  # A write that fails may have landed.
        return await self.round.in_worker(self.secure.store, keys, uploads)

    def _fail(self, outcome: str, reason: str, detail: str = "") -> None:
        self._state.health.cohort_ended(outcome)
        if outcome != "round_closed":
            line = f"A cohort of round {self.round.number} failed: {reason}.{detail}"
            self._state.log.warn(f"cohort {outcome}", line)
        for member in self._members:
            if member.device not in self.secure.counted:
                member.dismiss(f"its cohort failed: {reason}")


class Lobby:
    """Where a round's devices wait for a cohort. It starts one as soon as it has enough."""

    def __init__(self, state: ServerState, round: OpenRound, most: int) -> None:
        assert round.secure is not None
        self._state, self.round, self._secure = state, round, round.secure
        by_disk = state.limits.waiting_bytes // round.secure.cohort_bytes
        self._most_cohorts = max(min(by_disk, most // round.secure.size), 1)
        self._waiting: list[Member] = []
        self._cohorts: list[Cohort] = []
        self._last_arrival = 0.0
        state.spawn(self._watch())

    def admit(self, member: Member) -> None:
        self._prune()
        busy = [*self._waiting, *(each for c in self._cohorts for each in c.live.values())]
        if member.device in self._secure.counted or any(m.device == member.device for m in busy):
            member.dismiss("its key has already taken part in this round")
        elif len(self._waiting) == self._secure.size:
            member.dismiss("the round has enough devices for now")
        else:
            self._waiting.append(member)
            member.last_seen = self._last_arrival = clock()
            self._review()

    async def _watch(self) -> None:
        while not self.round.is_closed:
            self._review()
            await asyncio.sleep(_TICK_SECONDS)
        self._dismiss_all(_CLOSED)

    def _review(self) -> None:
        """Starts a full cohort. Once devices stop coming, starts a short one or dismisses them."""
        self._prune()
        secure, count = self._secure, len(self._waiting)
        can_start = self.round.inbox.has_room and len(self._cohorts) < self._most_cohorts
        is_idle = count and clock() - self._last_arrival >= secure.settings.step_timeout
        if can_start and (count == secure.size or (is_idle and self._is_worth_starting(count))):
            cohort = Cohort(self._state, self.round, secure, self._waiting)
            self._waiting = []
            self._cohorts.append(cohort)
            self._state.spawn(self._run(cohort))
        elif is_idle:
            if can_start:
                self._state.health.cohort_ended("not_formed")
                self._state.log.warn(
                    "cohort not_formed",
                    f"Round {self.round.number} had {count} devices for a cohort of {secure.size}, "
                    "and told them to come back. Start more, or lower --cohort-size.",
                )
            self._dismiss_all("no cohort could be formed")

    def _is_worth_starting(self, count: int) -> bool:
        """Whether a short cohort can finish, and what the goal then lacks could fill another."""
        under_way = sum(len(each.live) for each in self._cohorts if each.step != Step.UNMASK)
        rest, fewest = self.round.inbox.room - under_way - count, self._secure.fewest
        return count >= fewest and (self._secure.settings.has_deadline or not 0 < rest < fewest)

    async def _run(self, cohort: Cohort) -> None:
        await cohort.run()
        self._cohorts.remove(cohort)

    def _prune(self) -> None:
        """Removes the waiting devices that were dismissed, or have stopped polling."""
        oldest = self._last_arrival - self._secure.settings.step_timeout
        for member in self._waiting:
            if member.last_seen < oldest:
                member.dismiss("it stopped asking for its cohort")
        self._waiting = [member for member in self._waiting if not member.dismissal]

    def _dismiss_all(self, reason: str) -> None:
        while self._waiting:
            self._waiting.pop().dismiss(reason)
