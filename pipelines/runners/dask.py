"""Runs a job on a Dask cluster."""

import contextlib
import json
import logging
import os
import pathlib
import urllib.parse

import apache_beam as beam
import distributed
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.dask.dask_runner import DaskOptions, DaskRunner
from dask import config

from fedbeam.clients.addresses import is_loopback
from fedbeam.errors import JobError, UsageError

# More would only add to the shuffle, whose tasks grow faster than the partitions do.
_PARTITIONS_PER_THREAD = 2
_FEWEST_PARTITIONS = 16
# The workers of our own cluster share the command's standard error.
_SILENCE = "import logging, warnings\nlogging.disable()\nwarnings.simplefilter('ignore')\n"
_WORKER_ENVIRONMENT = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}


def is_on_this_machine(options: PipelineOptions) -> bool:
    address = _address(options)
    if address is None:
        return True
    host = urllib.parse.urlsplit(f"//{address.rpartition('://')[2]}").hostname or ""
    return is_loopback(host) or address.startswith("inproc://")


def run(job: beam.PTransform, name: str, options: PipelineOptions) -> None:
    dask = options.view_as(DaskOptions)
    with contextlib.ExitStack() as stack:
        dask.address, dask.scheduler_file = _address(options), None
        if dask.address is None:  # Beam's own cluster would outlive the job, with a public port.
            stack.callback(_restore_environment, dict(os.environ))
            cluster = distributed.LocalCluster(
                host="127.0.0.1",
                dashboard_address=None,
                silence_logs=logging.CRITICAL,
                preload=[_SILENCE],
                env={name: os.getenv(name, value) for name, value in _WORKER_ENVIRONMENT.items()},
            )
            dask.address = stack.enter_context(cluster).scheduler_address
        threads = _count_threads(dask)
        if not (dask.npartitions or dask.partition_size):
            # By default, Beam puts the first 128 shards on one worker.
            dask.npartitions = max(_PARTITIONS_PER_THREAD * threads, _FEWEST_PARTITIONS)
        dask.name = dask.name or f"fedbeam-{name}"
        pipeline = beam.Pipeline(DaskRunner(), options)
        _ = pipeline | name >> job
        result = pipeline.run(test_runner_api=False)
        stack.enter_context(contextlib.closing(result.client))
        result.wait_until_finish()


def _restore_environment(before: dict[str, str]) -> None:
    """Undoes what Dask sets for its workers in the process that starts them."""
    for name in ["PYTHONHASHSEED", *config.get("distributed.nanny.pre-spawn-environ", {})]:
        if name in before:
            os.environ[name] = before[name]
        else:
            os.environ.pop(name, None)


def _address(options: PipelineOptions) -> str | None:
    dask = options.view_as(DaskOptions)
    if not dask.scheduler_file:
        return dask.address or config.get("scheduler-address", None)
    try:
        return json.loads(pathlib.Path(dask.scheduler_file).read_bytes())["address"]
    except (OSError, ValueError, KeyError):
        raise UsageError(
            f"{dask.scheduler_file} holds no Dask scheduler's address. Start the scheduler first."
        ) from None


def _count_threads(dask: DaskOptions) -> int:
    timeout = {"timeout": dask.timeout} if dask.timeout else {}
    try:
        with distributed.Client(dask.address, set_as_default=False, **timeout) as client:
            return sum(client.nthreads().values())
    except OSError:
        raise JobError(
            f"No Dask scheduler answers at {dask.address}. "
            "Start it, or correct --dask_client_address."
        ) from None
