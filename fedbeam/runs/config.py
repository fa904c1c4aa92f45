"""What a round runs: its task and its settings."""

import dataclasses

FEATURES = frozenset({"plan-v1", "plan-v2", "size-checks"})
"""What this release can do. It refuses a run or a commit that requires anything else."""

OUTLIER_FACTOR = 100.0
"""By default, how many times the others' median a delta must be over to be rejected."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `fedbeam init`."""

    min_clients: int
    phase: str
    clear_secure_sums: bool = False
    wrap_integers: bool = False
    shard_size: int | None = None
    max_upload_bytes: int | None = None
    outlier_factor: float | None = OUTLIER_FACTOR
    onednn: bool = False
    """No option sets this. Rounds of format 1 used oneDNN if their process had it on."""


@dataclasses.dataclass(frozen=True)
class PlanInfo:
    """A plan's hash, and enough to describe the plan without opening it."""

    sha256: str
    path: str
    """How its updates are added: "fast" or "graph"."""
    update_tensors: int
    update_bytes: int
    noise: bool


@dataclasses.dataclass(frozen=True)
class RoundConfig:
    """The task and settings of one round. Its commit holds it, and a replay runs under it."""

    plan: PlanInfo
    settings: Settings

    @property
    def features(self) -> list[str]:
        """What a release must have to run a round under this config."""
        return [f"plan-{self.settings.phase}", "size-checks"]
