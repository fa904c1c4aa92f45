"""Uses fedbeam in a process with settings of its own, and prints them before and after each call.

Usage: python -m tests.compat.guest FOLDER
"""

import atexit
import gc
import json
import logging
import os
import pathlib
import resource
import shutil
import signal
import sys

import apache_beam as beam
import tensorflow as tf
from apache_beam.coders import typecoders
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.value_provider import RuntimeValueProvider
from apache_beam.runners.worker.statesampler import StateSampler
from tensorflow.python.util import _pywrap_util_port

import fedbeam
from tests.support.corpus import Case

exit_handlers = []


def register(handler, *arguments, _register=atexit.register, **options):
    if sys._getframe(1).f_globals["__name__"].startswith("fedbeam"):
        exit_handlers.append(repr(handler))
    return _register(handler, *arguments, **options)


def settings():
    loggers = map(logging.getLogger, ("", "tensorflow", "absl", "apache_beam", "fedbeam"))
    return {
        "environment": dict(os.environ),
        "loggers": repr([(log.level, log.handlers, log.filters, log.disabled) for log in loggers]),
        "standard error": os.fstat(2).st_ino,
        "open files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "signals": repr([signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]),
        "exit handlers": list(exit_handlers),
        "collector": (gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()),
        "hidden modules": [name for name, module in sys.modules.items() if module is None],
        "oneDNN": _pywrap_util_port.IsMklEnabled(),
        "Beam's sampler": StateSampler.__init__.__defaults__,
        "Beam's file options": id(FileSystems._pipeline_options),
        "Beam's runtime options": RuntimeValueProvider.runtime_options,
        "Beam's coders": getattr(typecoders.registry, "update_compatibility_version", None),
    }


def threads_of_a_new_session(sessions):
    before = set(os.listdir("/proc/self/task"))
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=7, inter_op_parallelism_threads=5
    )
    sessions.append(tf.compat.v1.Session(graph=tf.Graph(), config=config))
    return len(set(os.listdir("/proc/self/task")) - before)


def main(folder):
    atexit.register = register
    tf.get_logger().setLevel(logging.INFO)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    beam.Pipeline(argv=["--update_compatibility_version=2.60.0"], runner="FnApiRunner")
    logging.getLogger().handlers.clear()
    case, run = Case("count_sum-v2"), folder / "run"

    found, sessions = {"before": settings()}, []
    case.init(run)
    found["init_run"] = settings()
    fedbeam.run_round(run, 1, case.updates(2))
    found["run_round"] = settings()
    shutil.copytree(case.updates(1), run / "uploads" / "000002", dirs_exist_ok=True)
    fedbeam.serve(run, "population", goal=2, rounds=1, port=0)
    found["serve"] = settings()
    # This raises once TensorFlow's eager runtime has started, as it does for simulated clients.
    tf.config.threading.set_intra_op_parallelism_threads(7)
    threads = [threads_of_a_new_session(sessions)]
    fedbeam.simulate(run, folder / "data", clients=2)
    found["simulate"] = settings()
    threads.append(threads_of_a_new_session(sessions))
    print(json.dumps({"settings": found, "threads": threads}))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
