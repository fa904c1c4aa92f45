"""An attempt's secret, and the independent streams that come from it."""

import dataclasses
import hashlib
import secrets


@dataclasses.dataclass(frozen=True)
class Seed:
    secret: bytes = dataclasses.field(repr=False)

    @classmethod
    def draw(cls) -> "Seed":
        return cls(secrets.token_bytes(32))

    def derive(self, label: str) -> "Seed":
        """Returns a seed that reveals nothing about this one, or about those of other labels."""
        return Seed(hashlib.blake2b(label.encode(), key=self.secret, digest_size=32).digest())
