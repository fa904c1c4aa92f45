"""Runs a training function in processes of its own, one for each core.

Threads would share the GIL, the function's global model and its framework's random numbers. Beam's
own worker processes would start anew, and import that framework again, for every round.
"""

import contextlib
import dataclasses
import functools
import importlib.machinery
import importlib.util
import json
import linecache
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from fedbeam.clients.functions import Train, make_upload
from fedbeam.compression import Buffer
from fedbeam.errors import DataError, UsageError
from fedbeam.runs.records import new_id
from fedbeam.user_code import ONE_AT_A_TIME, pickle_function

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from fedbeam.clients.workers import work; work(int(sys.argv[1]))"
)
# There is a process for each core already.
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")

# Beam copies what a step refers to, so a step finds this process's workers by their pool's name.
_pools: dict[str, queue.SimpleQueue] = {}


@dataclasses.dataclass(frozen=True)
class TrainingFunction:
    """A training function that can travel in a job."""

    pool: str = ""
    pickled: bytes = b""
    """The function itself, where the job's workers are other processes."""

    def make_upload(self, model: Buffer, model_id: str, *arguments: Any) -> Buffer:
        """Returns what `functions.make_upload` does, or raises any failure as a DataError."""
        if self.pickled:
            with ONE_AT_A_TIME:
                upload, failure = _try(_unpickle(self.pickled), model, arguments)
        else:
            worker = _pools[self.pool].get()
            try:
                upload, failure = worker.call(model, model_id, arguments)
            finally:
                _pools[self.pool].put(worker)
        if failure:
            raise DataError(failure)
        return upload


@contextlib.contextmanager
def start_workers(train: Train, count: int) -> Iterator[TrainingFunction]:
    """Starts that many processes for the length of the block. With 0, a job's workers run `train`.

    Raises:
        UsageError: The function cannot be sent to another process.
    """
    if not count:
        yield TrainingFunction(pickled=pickle_function(train, with_its_module=True))
        return
    # A test's module, or a file that was loaded by its path, cannot be found again by its name.
    modules = {
        name: (vars(module).get("__file__"), "__path__" in vars(module))
        for name, module in list(sys.modules.items())
        if isinstance(module, type(sys))
    }
    # A notebook's cells are in no file, and a traceback should still quote them.
    cells = {name: e for name, e in list(linecache.cache.items()) if len(e) > 1 and e[1] is None}
    setup = pickle.dumps((sys.argv, modules, cells, pickle_function(train)))
    workers, name = [_Worker(setup) for _ in range(count)], new_id()
    try:
        _pools[name] = queue.SimpleQueue()
        for worker in workers:
            worker.start()
            _pools[name].put(worker)
        for worker in workers:
            worker.wait_until_ready()
        yield TrainingFunction(pool=name)
    finally:
        del _pools[name]
        for worker in workers:
            worker.stop()


class _Worker:
    """One process, which is started again if a client ends it."""

    def __init__(self, setup: bytes) -> None:
        self._setup, self._model_id = setup, ""
        self._process: subprocess.Popen | None = None

    def start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            arguments = [str(theirs.fileno()), json.dumps([*map(str, sys.path)])]
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=_ONE_THREAD | dict(os.environ),
            )
        self._model_id = ""

    def wait_until_ready(self) -> None:
        try:
            self._pipe.send_bytes(self._setup)
            failure = self._pipe.recv()
        except (EOFError, OSError):
            failure = f"it ended with the status {self.stop()}"
        if failure:
            raise UsageError(
                f"A worker process cannot load the training function: {failure}. Make sure that "
                "importing its module works, and starts no simulation."
            )

    def call(self, model: Buffer, model_id: str, arguments: tuple) -> tuple[Buffer, str]:
        if self._process is None:
            self.start()
            self.wait_until_ready()
        try:
            self._pipe.send((None if model_id == self._model_id else model, arguments))
            self._model_id = model_id
            return self._pipe.recv()
        except (EOFError, OSError):
            return b"", f"its process ended with the status {self.stop()}, as when memory runs out"

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        self._pipe.close()
        try:
            return process.wait(1)
        except subprocess.TimeoutExpired:
            process.kill()
            return process.wait()


def work(handle: int) -> None:
    """Runs clients in a worker process, until the pipe is closed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides when to stop.
    pipe, model = Connection(handle), b""
    with contextlib.suppress(EOFError, OSError):
        sys.argv, modules, cells, pickled = pickle.loads(pipe.recv_bytes())
        linecache.cache.update(cells)
        sys.meta_path.append(_ParentsModules(modules))
        try:
            train = cloudpickle.loads(pickled)
        except (Exception, SystemExit) as error:
            return pipe.send(f"{type(error).__name__}: {error}")
        pipe.send("")
        while True:
            newer, arguments = pipe.recv()
            model = newer or model
            pipe.send(_try(train, model, arguments))


@dataclasses.dataclass(frozen=True)
class _ParentsModules:
    """An import hook for modules that only the parent knows: each one's file, if it has one."""

    modules: dict[str, tuple[str | None, bool]]

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        file, is_package = self.modules.get(name, (None, False))
        if file:
            loader = importlib.machinery.SourceFileLoader(name, file)
            return importlib.util.spec_from_file_location(name, file, loader=loader)
        return importlib.machinery.ModuleSpec(name, None, is_package=True) if is_package else None


_unpickle = functools.lru_cache(maxsize=1)(cloudpickle.loads)


def _try(train: Train, model: Buffer, arguments: tuple) -> tuple[Buffer, str]:
    """Returns the upload, or else the failure as text."""
    try:
        return make_upload(train, model, *arguments), ""
    except DataError as error:
        return b"", str(error)
    except (Exception, SystemExit) as error:
        frames = error.__traceback__
        for _ in range(2):  # Ours, and that of `make_upload`.
            frames = frames and frames.tb_next
        return b"", "".join(traceback.format_exception(type(error), error, frames)).strip()
