"""Tells the secrets among storage options."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_KEY = re.compile("key|secret|token|pass|authorization", re.IGNORECASE)
# What gcsfs takes as a `token` to name a way of finding credentials.
_METHODS = ("anon", "browser", "cache", "cloud", "google_default")


def secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from secrets_in(value)
        elif value and value not in _METHODS and _SECRET_KEY.search(str(key)):
            yield str(value)
