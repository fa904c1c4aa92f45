"""The parts of Apache Beam that have no public name."""

import argparse
import contextlib
import functools
import inspect
import logging
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions

# A bundle ends by waiting for its sampler to wake. Beam's 200 ms add 90 ms to a bundle of 1 s.
_SAMPLING_MILLISECONDS = 4

_lock = threading.Lock()
_restore = contextlib.ExitStack()
_users = 0
_signatures: dict[Callable, tuple[list, list]] = {}


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Gives Beam our settings, and puts the caller's back once the last such block has ended.

    Beam has some for the whole process, and merely making options or a pipeline changes them.
    """
    global _users
    try:
        with _lock:
            _users += 1
            if _users == 1:
                _change_settings()
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()


def _change_settings() -> None:
    from apache_beam.coders import typecoders
    from apache_beam.internal import pickler
    from apache_beam.io.filesystems import FileSystems
    from apache_beam.options.value_provider import RuntimeValueProvider
    from apache_beam.runners.worker.statesampler import StateSampler
    from apache_beam.transforms import core

    root, sampler = logging.getLogger(), StateSampler.__init__
    if not root.handlers:  # Beam would add one for good, and log each error that it also raises.
        handler = logging.StreamHandler()
        handler.addFilter(lambda record: not record.name.startswith("apache_beam"))
        root.addHandler(handler)
        _restore.callback(root.removeHandler, handler)
    # Its default mode does run bundles on several threads, although it warns that it would not.
    runner = logging.getLogger("apache_beam.runners.portability.fn_api_runner.fn_runner")
    runner.addFilter(_is_no_warning_about_threads)
    _restore.callback(runner.removeFilter, _is_no_warning_about_threads)
    for owner, name in (
        (FileSystems, "_pipeline_options"),
        (RuntimeValueProvider, "runtime_options"),
        (typecoders.registry, "update_compatibility_version"),
        (sampler, "__defaults__"),
        (core, "get_function_args_defaults"),
    ):
        if hasattr(owner, name):
            _restore.callback(setattr, owner, name, getattr(owner, name))
    if pickler.is_currently_dill():
        _restore.callback(pickler.set_library, pickler.USE_DILL_UNSAFE)
    if sampler.__defaults__ == (200,):
        sampler.__defaults__ = (_SAMPLING_MILLISECONDS,)
    if inspect_arguments := getattr(core, "get_function_args_defaults", None):
        core.get_function_args_defaults = functools.partial(_arguments, inspect_arguments)


def _arguments(inspect_arguments: Callable, method: Callable) -> tuple[list, list]:
    """Returns what Beam finds out about a function, which for its own methods never changes.

    It asks about each method of each step eight times, which is a quarter of a small job's time.
    """
    function = method.__func__ if isinstance(method, types.MethodType) else None
    if not isinstance(function, types.FunctionType) or "<locals>" in function.__qualname__:
        return inspect_arguments(method)
    if not str(function.__module__).startswith("apache_beam."):
        return inspect_arguments(method)
    if function not in _signatures:
        _signatures[function] = inspect_arguments(method)
    names, defaults = _signatures[function]
    return list(names), list(defaults)


def _is_no_warning_about_threads(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("If direct_num_workers is not equal to 1")


def flag_parser() -> argparse.ArgumentParser:
    """Returns a parser of the flags of all the kinds of options that have been imported."""
    from apache_beam.options.pipeline_options import _BeamArgumentParser

    parser = _BeamArgumentParser(allow_abbrev=False, add_help=False)
    for group in {str(group): group for group in PipelineOptions.__subclasses__()}.values():
        group._add_argparse_args(parser)
    return parser


def given_flags(options: PipelineOptions) -> list[str]:
    """Returns the flags that the options were made from."""
    return list(getattr(options, "_flags", None) or ())


def dataflow_errors(result: Any) -> list[str]:
    """Returns the error messages of a Dataflow job, oldest first. It asks only once."""
    client = result._runner.dataflow_client
    ask = inspect.unwrap(type(client).list_messages)
    messages, _ = ask(client, result.job_id(), minimum_importance="JOB_MESSAGE_ERROR")
    # Newer Beam has another Dataflow client, with other field names.
    return [getattr(each, "message_text", None) or each.messageText for each in messages]
