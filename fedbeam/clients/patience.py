"""How a client waits: it repeats what may succeed later, and can be stopped meanwhile."""

import dataclasses
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_jitter = random.SystemRandom()  # The module's own generator may be one that the user has seeded.


@dataclasses.dataclass(frozen=True)
class Patience:
    """For how many seconds a client repeats a failing call, unless `stop` is set first."""

    seconds: float
    stop: threading.Event
    on_warning: Callable[[str], None]

    def pause(self, shortest: float, longest: float) -> bool:
        """Waits for a random time between those. Returns whether the client should stop."""
        return self.stop.wait(min(_jitter.uniform(shortest, longest), threading.TIMEOUT_MAX))

    def retry(self, call: Callable[[], Result], failure: type[Exception]) -> Result:
        """Returns the call's result, or raises its last `failure` once the time is up."""
        end, pause = None, _FIRST_PAUSE
        while True:
            try:
                return call()
            except failure as error:
                if end is None:
                    end = time.monotonic() + self.seconds
                    self.on_warning(f"{error} Trying again for {self.seconds:g} s.")
                left = end - time.monotonic()
                if left <= 0 or self.pause(min(pause, left), min(2 * pause, left)):
                    raise
                pause = min(2 * pause, _LONGEST_PAUSE / 2)
