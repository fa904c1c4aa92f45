"""The tokens that the server hands to devices."""

import hashlib
import hmac
import re
import secrets
from typing import NoReturn

from aiohttp import web

TOKEN_DIGITS = 40
BAD_TOKEN = "The token is unknown, used or expired."


def refuse() -> NoReturn:
    raise web.HTTPUnauthorized(text=BAD_TOKEN)


def new_token() -> str:
    return secrets.token_hex(TOKEN_DIGITS // 2)


def digest(text: str) -> str:
    """Returns a hash of the text, as long as a token."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:TOKEN_DIGITS]


def is_token(text: str) -> bool:
    return bool(re.fullmatch(f"[0-9a-f]{{{TOKEN_DIGITS}}}", text))


class Signer:
    """Makes tokens that it can check without keeping them, so there is no table to fill up."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes()

    def sign(self, purpose: str, subject: str) -> str:
        """Returns the one token that is valid for this purpose and subject."""
        signature = hmac.digest(self._secret, f"{purpose}/{subject}".encode(), "sha256")
        return subject + signature.hex()[:TOKEN_DIGITS]

    def subject(self, purpose: str, token: str) -> str | None:
        """Returns the subject of a valid token."""
        subject = token[:-TOKEN_DIGITS]
        is_valid = token.isascii() and hmac.compare_digest(token, self.sign(purpose, subject))
        return subject if is_valid else None
