"""Compile a TensorFlow Federated process, or a query, into a plan and an initial checkpoint.

A file that ends in .toml is an analytics query, which needs no TFF.

NAME is a LearningProcess, an IterativeProcess, an (initialize, next) pair, a (form, initial state)
pair, or a function that returns one. Its client data is serialized tf.Examples, or whatever
--preprocess makes of them.
"""

import argparse
import logging

from fedbeam.cli import arguments as shared
from fedbeam.cli.printing import say, table
from fedbeam.errors import UsageError

EXAMPLE = (
    "fedbeam compile examples/digits.py:process --preprocess examples/digits.py:preprocess "
    "--out build/digits\n  fedbeam compile examples/words.toml --out build/words"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="MODULE:NAME or file.py:NAME of a process, or query.toml"
    )
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="where plan.pb and initial.ckpt go"
    )
    tff = parser.add_argument_group("for a TFF computation")
    shared.add_phase(tff)
    tff.add_argument(
        "--preprocess",
        metavar="MODULE:NAME",
        help="a function or TFF computation from serialized examples to the process's client data",
    )
    tff.add_argument(
        "--selector",
        action="append",
        metavar="URI",
        help="a collection that devices read, once for each client dataset, in the struct's order "
        "(default: app:/examples, or app:/FIELD)",
    )
    tff.add_argument(
        "--no-tflite", action="store_true", help="leave out the client graph for Android devices"
    )
    shared.add_storage_options(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.source.lower().endswith(".toml"):
        _compile_query(arguments)
    else:
        _compile_process(arguments)


def _compile_query(arguments: argparse.Namespace) -> None:
    from fedbeam.compiler.query import compile_query
    from fedbeam.reporting.results import describe_noise

    for name in ("preprocess", "selector", "no_tflite", "phase"):
        if getattr(arguments, name) not in (None, False, "v2"):
            raise UsageError(f"--{name.replace('_', '-')} does not go with a query. Leave it out.")
    options = arguments.storage_options
    plan, checkpoint = compile_query(arguments.source, arguments.out, storage_options=options)
    _say_compiled("an analytics", arguments)
    say(*describe_noise(plan.SerializeToString(), checkpoint))


def _compile_process(arguments: argparse.Namespace) -> None:
    from fedbeam.cli.loading import load
    from fedbeam.compiler.federated import temporary_runtime
    from fedbeam.compiler.plans import compile_plan
    from fedbeam.storage import open_folder

    logging.getLogger("fedbeam.compiler").addHandler(logging.StreamHandler())
    folder = open_folder(arguments.out, arguments.storage_options)
    with temporary_runtime():  # A module may call computations as it is imported.
        source = load(arguments.source)
        preprocess = load(arguments.preprocess) if arguments.preprocess else None
    plan, _ = compile_plan(
        source,
        out=folder,
        phase=arguments.phase,
        preprocess=preprocess,
        selectors=arguments.selector,
        tflite=not arguments.no_tflite,
    )
    _say_compiled("a V2" if plan.phase[0].HasField("server_phase_v2") else "a V1", arguments)


def _say_compiled(kind: str, arguments: argparse.Namespace) -> None:
    from fedbeam.compiler.compiled import CHECKPOINT_FILE, PLAN_FILE
    from fedbeam.storage import open_folder

    folder = open_folder(arguments.out, arguments.storage_options)
    rows = [("plan", folder.locate(PLAN_FILE)), ("checkpoint", folder.locate(CHECKPOINT_FILE))]
    say(f"Compiled {kind} plan. Start a run with `fedbeam init`.", *table(rows, "  "))
