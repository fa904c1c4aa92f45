"""Beam's options, read strictly."""

import copy
import importlib
from collections.abc import Sequence
from typing import NoReturn, TypeAlias

from apache_beam.options.pipeline_options import PipelineOptions

from fedbeam.compat.beam import flag_parser
from fedbeam.errors import UsageError

BeamOptions: TypeAlias = PipelineOptions | Sequence[str] | None
"""Beam's options, or its flags such as `["--runner=DaskRunner"]`."""


class _KeepsViews(PipelineOptions):
    """Options that keep their views, which saves 10 to 20 ms of a small round's 70.

    A job asks for dozens of views, and Beam builds an argument parser for each.
    """

    def view_as(self, cls: type[PipelineOptions]) -> PipelineOptions:
        views = self.__dict__.setdefault("_views", {})
        if cls not in views:
            views[cls] = super().view_as(cls)
        return views[cls]


def parse_options(options: BeamOptions) -> PipelineOptions:
    """Returns a copy. Beam itself drops a flag that it does not know, so a typo would go unseen."""
    if isinstance(options, PipelineOptions):
        return copy.deepcopy(options)
    if isinstance(options, str):
        raise UsageError(f"Beam's options are one string. Give a list, such as {options.split()}.")
    flags = list(options or ())
    if any(flag.startswith("--dask_") for flag in flags):
        require_runner("apache_beam.runners.dask.dask_runner", "dask")  # It defines those flags.
    if flags:
        parser = flag_parser()
        parser.error = _refuse  # type: ignore[method-assign]
        parser.parse_args(flags)
    return _KeepsViews(flags)


def require_runner(module: str, extra: str) -> None:
    """Raises a `UsageError` that names the extra to install, unless the module can be imported."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"Cannot use that runner: {error}. Install fedbeam with its [{extra}] extra."
        ) from None


def _refuse(message: str) -> NoReturn:
    raise UsageError(f"Wrong option: {message}. See --help, and Beam's pipeline options.")
