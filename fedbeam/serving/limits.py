"""The server's limits. docs/devices.md states them."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Limits:
    """What one server lets devices take of it."""

    message_bytes: int = 128 << 10
    """The size of any body but an upload's, before and after gunzipping."""
    connections: int = 2_000
    """The server lowers this to half of the process's limit on open files."""
    waiting_bytes: int = 4 << 30
    """The disk for uploads that are not yet stored. They may take a 64th of this in memory too."""
    sessions: int = 20_000
    """How many of the latest devices the server remembers its answers to."""
    stall_seconds: float = 60
    """How long a new connection may send no request, and a body may make no progress."""
