"""Sets up a process that runs one command. None of this suits a process that is the user's own."""

import argparse
import atexit
import gc
import importlib
import logging
import sys
import warnings

from fedbeam.compat import imports

# Beam imports these where they are installed, for its cloud connectors.
_UNUSED_BY_DIRECT_JOBS = ("apitools", "azure", "boto3", "google.api_core")


def quieten() -> None:
    """The libraries' warnings and logs are for their own developers."""
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    logging.getLogger().addHandler(logging.NullHandler())


def hasten(arguments: argparse.Namespace) -> None:
    """Imports take longer than most rounds do."""
    atexit.register(gc.freeze)  # Collecting TensorFlow's objects would delay the exit by a second.
    if not arguments.command.__name__.endswith(".compile"):  # That one runs the user's code.
        imports.HIDDEN_FROM_TENSORFLOW.append("jax")
    if "beam_options" in arguments:
        is_direct = all(flag.startswith("--direct_") for flag in arguments.beam_options)
        unused = _UNUSED_BY_DIRECT_JOBS if is_direct else ()
        with imports.paused_collector(), imports.hiding(unused):
            importlib.import_module("apache_beam")
