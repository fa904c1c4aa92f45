"""How far each device has come in one round. Only the event loop's thread uses it."""

import dataclasses
import hashlib

from fedbeam.serving.bodies import Spool
from fedbeam.serving.limits import Limits
from fedbeam.serving.tokens import Tokens, new_token


@dataclasses.dataclass
class Slot:
    """The place for one device's upload."""

    resource: str
    upload: Spool | None = None
    """Set once all of it has arrived."""


class Sessions:
    def __init__(self, limits: Limits) -> None:
        self._most = limits.sessions
        self._assigned: Tokens[str] = Tokens(limits.token_seconds)
        self._token_of_session: Tokens[str] = Tokens(limits.token_seconds)
        self._uploading: Tokens[Slot] = Tokens(limits.token_seconds)
        self._unused_slots: Tokens[Slot] = Tokens(limits.token_seconds)

    def assign(self, session: str) -> str | None:
        """Returns an authorization token, if there is room."""
        if len(self._assigned) + len(self._uploading) >= self._most:
            return None
        token = self._assigned.issue(key := _key(session))
        self._token_of_session.issue(token, key)
        return token

    def give_up(self, session: str) -> None:
        self._assigned.redeem(self._token_of_session.redeem(_key(session)) or "")

    def start_upload(self, authorization: str) -> tuple[str, Slot] | None:
        """Returns the client token and its slot."""
        if (key := self._assigned.redeem(authorization)) is None:
            return None
        self._token_of_session.redeem(key)
        slot = Slot(new_token())
        self._unused_slots.issue(slot, slot.resource)
        return self._uploading.issue(slot), slot

    def use_slot(self, resource: str) -> Slot | None:
        return self._unused_slots.redeem(resource)

    def finish(self, client_token: str) -> Slot | None:
        if slot := self._uploading.redeem(client_token):
            self._unused_slots.redeem(slot.resource)
        return slot

    def drop_expired(self) -> None:
        """Frees the uploads that were never submitted."""
        self._uploading.drop_expired()


def _key(session: str) -> str:
    """A device chooses this text, and so its length."""
    return hashlib.sha256(session.encode(errors="backslashreplace")).hexdigest()
