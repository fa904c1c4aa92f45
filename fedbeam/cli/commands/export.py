"""Write a round's model or table to a file, or the run's history for TensorBoard.

A model run gives the model's own names, dtypes and metadata. A plan's names start with their
position, so that they sort in the model's order: first the trainable weights, then the others.
An analytics run gives its result as CSV or Parquet.
"""

import argparse

import fedbeam
from fedbeam.cli import arguments as shared
from fedbeam.cli.long_running import add_tensorboard
from fedbeam.cli.printing import say
from fedbeam.text import counted

EXAMPLE = "fedbeam export runs/digits --round 30 --out digits.safetensors"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument(
        "--out", metavar="F", help="a .safetensors, .npz, .csv or .parquet file: a path or URL"
    )
    parser.add_argument(
        "--table", metavar="COLUMN", help="of several tables, the one that has this column"
    )
    parser.add_argument("--round", type=int, metavar="N", help="its model (default: the last)")
    add_tensorboard(parser)


def run(arguments: argparse.Namespace) -> None:
    if done := fedbeam.export(**shared.keywords(arguments)):
        kind = "column" if done.file.lower().endswith((".csv", ".parquet")) else "tensor"
        say(f"Wrote {counted(len(done.tensors), kind)} of round {done.round} to {done.file}")
    if arguments.tensorboard is not None:
        say(f"Wrote the history to {arguments.tensorboard}")
