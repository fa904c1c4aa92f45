"""API keys."""

import codecs
import re

from fedbeam.compression import gunzip
from fedbeam.errors import CheckpointError, UsageError
from fedbeam.storage import Location, read_file

_LONGEST_FILE = 1 << 16
_KEY = re.compile(r"[!-~]{1,1024}")


def read_api_key(file: Location) -> str:
    """Editors and shells add byte-order marks and line ends, which are no part of the key."""
    try:
        data = bytes(gunzip(read_file(file), _LONGEST_FILE))
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        key = data.decode("utf-16" if wide else "utf-8-sig").strip()
    except (CheckpointError, UnicodeDecodeError):
        key = ""
    return check_api_key(key, f"The API key in {file}")


def check_api_key(key: str, what: str = "The API key") -> str:
    if not _KEY.fullmatch(key):
        raise UsageError(
            f"{what} is empty or cannot go in a header. Use one line of 1 to 1,024 ASCII "
            "characters with no spaces, such as the output of `openssl rand -hex 32`."
        )
    return key
