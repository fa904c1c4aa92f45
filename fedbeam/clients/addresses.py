"""Host names and URLs."""

import contextlib
import ipaddress
import os
import re
import urllib.parse

from fedbeam.errors import UsageError

File = str | os.PathLike[str] | None
"""A local certificate or key file, if there is one."""

AUTHORITY = re.compile(r"([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?")
_BASE_URL = re.compile(rf"(?i:https?)://{AUTHORITY.pattern}(/[A-Za-z0-9_.~%/-]*)?")


def base_url(text: str, what: str) -> str:
    """Returns the URL to which a protocol's paths are appended. `what` names it in an error."""
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(text.strip())
        if _BASE_URL.fullmatch(text.strip()) and parts.port != 0:
            return parts.geturl().rstrip("/")
    raise UsageError(
        f"{what} {text!r} is no base URL. Give a scheme, a host and maybe a port and a path, "
        "such as https://fl.example.com or http://localhost:8080."
    )


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
