"""Every error that fedbeam raises. A message names the object, the cause and the remedy.

Each can be made from its message alone, which is how a worker's error reaches the driver.
"""


class FedbeamError(Exception):
    """The base of all of fedbeam's errors."""

    exit_status = 1


class UsageError(FedbeamError, ValueError):
    """An argument or option is wrong."""

    exit_status = 2


class PlanError(FedbeamError, ValueError):
    """A plan cannot be run."""


class DataError(FedbeamError, ValueError):
    """A file's content cannot be used. For an upload, the message is the reason to reject it."""


class CheckpointError(DataError):
    """A file is not a checkpoint, or does not hold the tensors that are needed."""


class TooLargeError(DataError):
    """A file is over its limit, before or after it is decompressed."""


class UnreadableError(DataError):
    """One file can never be read, although its storage works and we may read its folder."""


class StorageError(FedbeamError):
    """Storage failed, even after retries."""


class MissingFileError(StorageError):
    """A file is not there."""


class RunError(FedbeamError):
    """The run's state does not allow what was asked."""


class CorruptRunError(RunError):
    """A file of the run is not what was committed."""


class NewerRunError(RunError):
    """The run needs a format, feature or setting that this release does not have."""


class RoundError(FedbeamError):
    """The round stopped, with nothing committed."""


class SumOverflowError(RoundError):
    """Some totals do not fit their dtypes."""

    def __init__(self, message: str, totals: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.totals = totals


class NotReadyError(FedbeamError):
    """The round needs more good uploads."""

    exit_status = 75


class BudgetError(FedbeamError):
    """The round would pass the run's privacy budget, and so does not run."""

    exit_status = 4


class GraphError(FedbeamError):
    """One of the plan's graphs raised. `quoted` is TensorFlow's text, which may be private."""

    def __init__(self, message: str, quoted: str = "") -> None:
        super().__init__(message)
        self.quoted = quoted


class JobError(FedbeamError):
    """A Beam job failed for a reason outside fedbeam."""


class ListenError(FedbeamError):
    """The server cannot take its address."""


class RoundClosedError(FedbeamError):
    """An upload came after its round had stopped taking them."""


class ServerError(FedbeamError):
    """The server's reply was wrong in a way that a retry would not change."""


class RefusedError(ServerError):
    """The server refused a call, with this HTTP status."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class UnavailableError(FedbeamError):
    """The server did not answer or had no room, and may do so later."""

    def __init__(self, message: str, may_have_acted: bool = True) -> None:
        super().__init__(message)
        self.may_have_acted = may_have_acted


class MissingTffError(FedbeamError, ImportError):
    """TensorFlow Federated cannot be imported."""


class CallError(FedbeamError, TypeError):
    """A program called a computation with the wrong arguments, or in the wrong context."""


class ComputationError(PlanError, TypeError):
    """A program's computation does not have the form of a round."""


class ClosedError(RoundError):
    """A program's context was closed before a round was done."""
