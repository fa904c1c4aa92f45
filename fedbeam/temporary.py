"""Temporary folders for private data, which do not outlast a killed process."""

import contextlib
import fcntl
import glob
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator

from fedbeam.errors import StorageError

_PREFIX = "fedbeam-private-"
# The shell waits for its input to close, which happens when this process ends.
_DELETE_AFTER_US = ("/bin/sh", "-c", 'read _; rm -rf -- "$0"')


@contextlib.contextmanager
def private_folder() -> Iterator[str]:
    """Yields a new folder in TMPDIR that only its owner can read, and then deletes it.

    If this process is killed, a child deletes it. If the child is killed too, as when a container
    stops, the next call in any process finds the folder unlocked and deletes it.

    Raises:
        StorageError: The folder cannot be made.
    """
    _delete_abandoned()
    with contextlib.ExitStack() as stack:
        try:
            folder = tempfile.mkdtemp(prefix=_PREFIX)
        except OSError as error:
            raise StorageError(
                f"Cannot make a temporary folder: {error}. Set TMPDIR to a folder with free space."
            ) from None
        handle = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, handle)
        with contextlib.suppress(OSError):  # Without locks, no process deletes it as abandoned.
            fcntl.flock(handle, fcntl.LOCK_EX)
        with contextlib.suppress(OSError):  # There may be no shell, or no room for a process.
            child = subprocess.Popen(
                [*_DELETE_AFTER_US, folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.enter_context(child)
            stack.callback(child.kill)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def _delete_abandoned() -> None:
    for folder in glob.glob(f"{glob.escape(tempfile.gettempdir())}/{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # An empty one may be new, and about to be locked.
            if os.fstat(handle).st_uid == os.geteuid() and os.listdir(handle):
                shutil.rmtree(folder)
