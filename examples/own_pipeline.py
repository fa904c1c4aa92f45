"""Runs a round inside a pipeline of your own, which then logs the round to a file.

python examples/own_pipeline.py RUN LOG
"""

import sys

import apache_beam as beam

import fedbeam
from fedbeam.transforms import CommitRound, FoldShards


def describe(commit) -> str:
    return f"round {commit.round}: {commit.counts.accepted} accepted"


def main(run: str, log: str) -> None:
    attempt = fedbeam.begin_round(run)
    # Beam's built-in direct runner. Under the name DirectRunner it would download Prism.
    with beam.Pipeline("FnApiRunner") as pipeline:
        _ = (
            pipeline
            | beam.Create(attempt.shards)
            | FoldShards.of(attempt)
            | CommitRound(attempt)
            | beam.Map(describe)
            | beam.io.WriteToText(log, shard_name_template="")
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
