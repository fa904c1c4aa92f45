"""Runs a job in this process, on Beam's built-in direct runner."""

import functools
import os

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.worker import statesampler

from fedbeam.runs.run import Run

# Below this, threads spend more time handing over the GIL than they save.
_THREADED_UPDATE_BYTES = 256 << 10
# Small uploads in a bucket keep a thread waiting, not working.
_WAITING_THREADS = 4
_WORKERS_BYTES = 4 << 30
_SAMPLING_MILLISECONDS = 4


def run(job: beam.PTransform, options: PipelineOptions, workers: int) -> None:
    """Uses that many threads, unless the options say otherwise."""
    direct = options.view_as(DirectOptions)
    flagged = any("--direct_num_workers" in flag for flag in direct._flags or ())
    if direct.direct_num_workers == 1 and not flagged:
        direct.direct_num_workers = workers
    _shorten_sampling()
    # By name, the DirectRunner would first try to download Prism.
    pipeline = beam.Pipeline(FnApiRunner(), options)
    # Beam keeps the counters of each step name for good, so no name may hold a round's number.
    _ = pipeline | job
    pipeline.run().wait_until_finish()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def fold_workers(run: Run, shards: int) -> int:
    """How many threads should fold this run's shards on one machine."""
    size = run.config().plan.update_bytes
    if size < _THREADED_UPDATE_BYTES:
        return 1 if run.folder.is_local else max(min(shards, _WAITING_THREADS), 1)
    return max(min(cores(), shards, max(2, _WORKERS_BYTES // (4 * size + 1))), 1)


@functools.cache
def _shorten_sampling() -> None:
    """Each bundle ends by waiting for a sampler that sleeps up to 200 ms, with no option for it."""
    statesampler.StateSampler.__init__.__defaults__ = (_SAMPLING_MILLISECONDS,)
