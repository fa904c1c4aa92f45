from .round import CommitRound, FoldShards, RunRound

__all__ = ["CommitRound", "FoldShards", "RunRound"]
