"""The server's limits. docs/devices.md states them."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Limits:
    """What one server lets devices take of it."""

    message_bytes: int = 1 << 20
    """The size of any body but an upload's, before and after gunzipping."""
    sessions: int = 20_000
    """Devices that hold a token of the open round."""
    waiting_uploads: int = 2_000
    """Uploads that are arriving, or have arrived and await their submit."""
    token_seconds: float = 3600
    stall_seconds: float = 60
    """How long a body may make no progress."""
