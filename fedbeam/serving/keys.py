"""The server's secrets: its API key, and the tokens that it hands to devices."""

import hmac
import re
import secrets

from fedbeam.clients.protocol import check_api_key
from fedbeam.storage import Location, read_file

_TOKEN_DIGITS = 40


def read_api_key(file: Location) -> str:
    """Returns the key in a text file, less the byte-order mark and line end that editors add."""
    text = read_file(file).decode("utf-8-sig", errors="replace")
    return check_api_key(text.strip(), f"The API key in {file}")


def matches(given: str, secret: str) -> bool:
    """Whether a device's text is the secret. The time taken gives no hint of it."""
    return given.isascii() and hmac.compare_digest(given, secret)


def new_token() -> str:
    return secrets.token_hex(_TOKEN_DIGITS // 2)


def is_token(text: str) -> bool:
    return bool(re.fullmatch(f"[0-9a-f]{{{_TOKEN_DIGITS}}}", text))
