"""Every failure that a user can cause or mend. A message names object, cause and remedy."""


class FedbeamError(Exception):
    """The base of all of fedbeam's errors."""

    exit_status = 1


class UsageError(FedbeamError, ValueError):
    """An argument or option is wrong."""

    exit_status = 2


class PlanError(FedbeamError, ValueError):
    """A plan cannot be run."""


class CheckpointError(FedbeamError, ValueError):
    """Bytes are no checkpoint, or their tensors are not the ones asked for."""


class StorageError(FedbeamError):
    """Storage failed, also when asked again."""


class MissingFileError(StorageError):
    """A file is not there."""


class RunError(FedbeamError):
    """The run's state does not allow what was asked."""


class CorruptRunError(RunError):
    """A file of the run is not what was committed."""


class RoundError(FedbeamError):
    """The round stopped, with nothing committed."""


class NotReadyError(FedbeamError):
    """The round needs more good uploads."""

    exit_status = 75


class GraphError(FedbeamError):
    """One of the plan's graphs raised. Whoever ran it knows whose fault that is."""

    def __init__(self, message: str, quoted: str = "") -> None:
        super().__init__(message)
        self.quoted = quoted
        """TensorFlow's own text, which may hold private values."""


class JobError(FedbeamError):
    """A Beam job failed for a reason that is not ours."""
