"""Reads again the uploads that a round accepted."""

from collections.abc import Iterator

from fedbeam.compression import Buffer
from fedbeam.errors import DataError
from fedbeam.formats.update import Update
from fedbeam.runs.records import Fingerprints
from fedbeam.runs.uploads import FileList
from fedbeam.steps.tasks import Task
from fedbeam.storage import Folder


def reread(
    task: Task, folder: Folder, accepted: Fingerprints
) -> Iterator[tuple[str, Buffer, Update]]:
    """Yields the path, content and update of each upload that is still as the round counted it.

    The content and the update last only until the next is read.
    """
    present, validator = folder.list(), task.validator(False)
    files = {
        path: size for path, (size, _) in accepted.items() if path in present or folder.exists(path)
    }
    for path, upload in zip(files, FileList(folder, files, task.upload_limit), strict=True):
        try:
            update = validator.open(upload)
        except DataError:
            continue
        if not isinstance(upload, DataError) and (len(upload), update.checksum) == accepted[path]:
            yield path, upload, update
