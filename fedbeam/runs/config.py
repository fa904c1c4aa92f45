"""What a round runs: its task and its settings."""

import dataclasses
from typing import Any

from fedbeam.privacy.accounting import DELTA

OPTIMIZERS = ("sgd", "adam", "yogi", "adagrad")
AGGREGATES = ("mean", "median", "trimmed-mean", "krum")
FEATURES = frozenset(
    {
        "plan-v1",
        "plan-v2",
        "size-checks",
        "secure-aggregation",
        "analytics",
        "changes",
        "privacy-total",
        "max-participations",
        "model",
        "model-noise",
        *(f"optimizer-{name}" for name in OPTIMIZERS),
        *(f"aggregate-{name}" for name in AGGREGATES),
    }
)
"""What this release can do. It refuses a run or a commit that requires anything else."""

OUTLIER_FACTOR = 100.0
"""By default, how many times the others' median a delta must be over to be rejected."""


BUFFERS = ("*running_mean", "*running_var", "*moving_mean", "*moving_variance")
"""By default, the names of a model's running statistics."""


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """The options of `fedbeam init` that only a model run has."""

    optimizer: str = "sgd"
    learning_rate: float = 1.0
    momentum: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.99
    tau: float = 0.001
    buffers: tuple[str, ...] = BUFFERS
    unweighted: bool = False
    clip: float | None = None
    aggregate: str = "mean"
    tolerate: float = 0.2
    noise_multiplier: float | None = None
    tied: tuple[tuple[str, ...], ...] = ()
    """Groups of names that are one tensor, and so get one noise."""
    client_config: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    @property
    def is_weighted(self) -> bool:
        """Whether a client counts by its examples, which a liar inflates and no noise hides."""
        return self.aggregate == "mean" and not (self.unweighted or self.noise_multiplier)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `fedbeam init`."""

    min_clients: int
    phase: str = ""
    clear_secure_sums: bool = False
    wrap_integers: bool = False
    shard_size: int | None = None
    max_upload_bytes: int | None = None
    outlier_factor: float | None = OUTLIER_FACTOR
    onednn: bool = False
    """No option sets this. Rounds of format 1 used oneDNN if their process had it on."""
    model: ModelSettings | None = None
    delta: float = DELTA
    max_epsilon: float | None = None
    max_participations: int | None = None


@dataclasses.dataclass(frozen=True)
class TaskInfo:
    """The hash of a plan or of model.json, and enough to describe it without opening it."""

    sha256: str
    path: str
    """How its updates are added: "fast" or "graph"."""
    update_tensors: int
    update_bytes: int
    noise: bool
    secure_sums: bool = False
    analytics: bool = False


@dataclasses.dataclass(frozen=True)
class RoundConfig:
    """The task and settings of one round. Its commit holds it, and a replay runs under it."""

    task: TaskInfo
    settings: Settings
    revision: int = 0
    """How many changes the run has had."""

    def describe(self) -> str:
        """Returns the task and how it is trained, in a few words."""
        own, name = self.settings.model, self.task.sha256[:12]
        if self.task.analytics:
            return f"Plan {name}: analytics"
        if own is None:
            masked = ", secure aggregation" if self.is_masked else ""
            return f"Plan {name}: {self.settings.phase}, {self.task.path} path{masked}"
        rules = {"mean": f"{'' if own.is_weighted else 'un'}weighted mean", "median": "median"}
        parts = [rules.get(own.aggregate, f"{own.aggregate} tolerating {100 * own.tolerate:g}%")]
        parts += [f"clipped to {own.clip:g}"] if own.clip else []
        parts += [f"noise multiplier {own.noise_multiplier:g}"] if own.noise_multiplier else []
        return (
            f"Model {name}: {', '.join(parts)}, {own.optimizer} at the rate {own.learning_rate:g}"
        )

    @property
    def is_masked(self) -> bool:
        """Whether the round takes its clients' updates only through secure aggregation."""
        return self.task.secure_sums and not self.settings.clear_secure_sums

    @property
    def features(self) -> list[str]:
        """What a release must have to run a round under this config."""
        own = self.settings.model
        kinds = [f"plan-{self.settings.phase}"]
        if own:
            kinds = ["model", f"optimizer-{own.optimizer}", f"aggregate-{own.aggregate}"]
        optional = {
            "secure-aggregation": self.is_masked,
            "analytics": self.task.analytics,
            "changes": self.revision,
            "model-noise": own and own.noise_multiplier,
            "privacy-total": self.task.noise,
            "max-participations": self.settings.max_participations,
        }
        return [*kinds, "size-checks", *filter(optional.get, optional)]
