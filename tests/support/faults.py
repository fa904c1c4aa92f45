"""Storage in memory, at `faulty://`, that fails when told to."""

import threading

import fsspec
from fsspec.implementations.memory import MemoryFileSystem


class Fault:
    """Call number `at` fails "before" or "after" it acts. If `lasting`, all later ones fail too."""

    def __init__(self, at=None, when="before", lasting=False):
        self.at, self.when, self.lasting = at, when, lasting
        self.calls, self._lock = 0, threading.Lock()

    @property
    def struck(self):
        return self.calls > self.at

    def around(self, act):
        with self._lock:
            number, self.calls = self.calls, self.calls + 1
            if self.at is None or number < self.at or (number > self.at and not self.lasting):
                return act()
            if number == self.at and self.when == "after":
                try:
                    act()
                finally:
                    raise ConnectionError("the reply was lost")
            raise ConnectionError("storage is down")


class FaultyFileSystem(fsspec.AbstractFileSystem):
    protocol = "faulty"
    fault = Fault()
    memory = MemoryFileSystem()

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("faulty://").strip("/")


def _delegate(name):
    def call(self, *arguments, **options):
        return self.fault.around(lambda: getattr(self.memory, name)(*arguments, **options))

    return call


for _name in ("cat_file", "pipe_file", "info", "ls", "find", "rm_file"):
    setattr(FaultyFileSystem, _name, _delegate(_name))
fsspec.register_implementation("faulty", FaultyFileSystem, clobber=True)
