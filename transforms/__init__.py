"""The PTransforms, which wire up the plain functions of `fedbeam.steps`."""

from fedbeam.transforms.round import CommitRound, FoldShards, RunRound

__all__ = ["CommitRound", "FoldShards", "RunRound"]
