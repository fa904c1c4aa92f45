"""Tells a caller how far a job has got."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from fedbeam.errors import FedbeamError

Progress = Callable[[int, int], None]
"""Called now and then with how many parts are done, and how many there are."""


@contextlib.contextmanager
def reporting(progress: Progress | None, done: Callable[[], int], total: int) -> Iterator[None]:
    """Workers may be anywhere, so progress is read from what they have stored."""
    if progress is None:
        yield
        return
    stop = threading.Event()

    def poll() -> None:
        pause = 0.1
        while not stop.wait(pause):
            with contextlib.suppress(FedbeamError):
                progress(done(), total)
            pause = min(pause * 1.05, 10)

    progress(0, total)
    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    progress(total, total)
