"""Unguessable names that work once, and not for ever."""

import collections
import re
import secrets
import time
from typing import Generic, TypeVar

Value = TypeVar("Value")

_DIGITS = 40


def new_token() -> str:
    return secrets.token_hex(_DIGITS // 2)


def is_token(text: str) -> bool:
    return bool(re.fullmatch(f"[0-9a-f]{{{_DIGITS}}}", text))


class Tokens(Generic[Value]):
    """Use it from one thread."""

    def __init__(self, lifetime: float) -> None:
        self._lifetime = lifetime
        self._entries: collections.OrderedDict[str, tuple[float, Value]] = collections.OrderedDict()

    def __len__(self) -> int:
        self.drop_expired()
        return len(self._entries)

    def issue(self, value: Value, token: str | None = None) -> str:
        self.redeem(token := token or new_token())
        self._entries[token] = (time.monotonic() + self._lifetime, value)
        return token

    def redeem(self, token: str) -> Value | None:
        self.drop_expired()
        return self._entries.pop(token, (0, None))[1]

    def drop_expired(self) -> None:
        now = time.monotonic()
        while self._entries and next(iter(self._entries.values()))[0] <= now:
            self._entries.popitem(last=False)
