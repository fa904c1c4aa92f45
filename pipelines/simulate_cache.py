"""Keeps a long local simulation from filling memory with uploads that nothing will read again."""

import contextlib
import os

from fedbeam.runs import paths
from fedbeam.runs.run import Run

_WORTHWHILE_UPDATE_BYTES = 256 << 10


def release_past_uploads(run: Run, open_round: int) -> None:
    """Lets the new uploads reuse the old ones' page cache, which is cheaper than new memory."""
    large = run.config().plan.update_bytes >= _WORTHWHILE_UPDATE_BYTES
    if not (large and run.folder.is_local and hasattr(os, "posix_fadvise")):
        return
    # The first advice only starts a file on its way to the disk; the second frees its pages.
    for past in (open_round - 2, open_round - 1):
        uploads = run.folder / paths.uploads(past)
        for name in uploads.list():
            with contextlib.suppress(OSError), open(uploads.locate(name), "rb", 0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
