"""The marks that say what has expired. They are written before anything is deleted."""

import dataclasses

from fedbeam.ledger import paths
from fedbeam.ledger.run import Run


@dataclasses.dataclass(frozen=True)
class Expiry:
    """The last rounds whose uploads, and whose savepoints, have expired."""

    uploads: int = -1
    savepoints: int = -1

    @classmethod
    def read(cls, run: Run) -> "Expiry":
        marks = [name.partition("-") for name in run.folder.children(paths.EXPIRED)]
        return cls(
            *(
                max(
                    paths.numbers(number for kind, _, number in marks if kind == wanted), default=-1
                )
                for wanted in ("uploads", "savepoints")
            )
        )

    def write(self, run: Run) -> None:
        """Each mark is a file of its own, so that rival writers cannot move it back."""
        for kind, round in dataclasses.asdict(self).items():
            if round >= 0:
                mark = f"{kind}-{round:06d}"
                run.folder.write(f"{paths.EXPIRED}/{mark}", b"")
                marks = run.folder.children(paths.EXPIRED)
                run.folder.delete(paths.EXPIRED, [m for m in marks if kind < m < mark])

    def prevents_replay(self, round: int) -> bool:
        return round <= self.uploads or round - 1 <= self.savepoints
