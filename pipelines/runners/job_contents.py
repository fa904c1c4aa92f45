"""Finds what a job refers to, so that no kind of job has to declare it."""

import dataclasses
import io

import apache_beam as beam
from apache_beam.internal.cloudpickle import cloudpickle

from fedbeam.runs.attempts import Attempt
from fedbeam.runs.run import Run
from fedbeam.storage import Folder


@dataclasses.dataclass(frozen=True)
class JobContents:
    runs: list[Run]
    folders: list[Folder]

    @classmethod
    def of(cls, job: beam.PTransform) -> "JobContents":
        """What the workers get is what pickling the job comes across."""
        found = cls([], [])

        class Finder(cloudpickle.Pickler):
            def persistent_id(self, value: object) -> None:
                if isinstance(value, Run):
                    found.runs.append(value)
                elif isinstance(value, Folder):
                    found.folders.append(value)
                elif isinstance(value, Attempt):
                    found.folders.append(value.uploads)

        Finder(io.BytesIO()).dump(job)
        return found
