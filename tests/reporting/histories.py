"""Runs to look at."""

import dataclasses
import json
import math

from fedbeam.runs import paths, records
from fedbeam.runs.records import RoundRecord, ShardListing, StoredFile, Verdicts
from fedbeam.runs.run import Run

LOSS = "server/client_work/train/loss"
HOSTILE = ["<script>alert(1)<.script>", "=cmd()", "bell\a\x1b[2J\u202e"]


def committed_metrics(run, round):
    return json.loads((run / "rounds" / f"{round:06d}" / "metrics.json").read_text())


def falling_loss(round):
    return {LOSS: 2 / math.sqrt(round) + math.sin(round) / 50}


def extend(run, last, metrics=falling_loss, clients=()):
    """Adds rounds up to `last` as records alone, which is far faster than running them.

    Each is like the run's last real round, with these metrics and empty uploads of these clients.
    """
    opened = Run.open(run)
    model = opened.head()
    seed, previous = opened.record(model).seed, opened.commit_bytes(model.round)

    def store(path, data):
        opened.folder.write(path, data, durable=False)
        return StoredFile.of(path, data)

    for round in range(model.round + 1, last + 1):
        workspace, uploads = paths.attempt(round, model.attempt), f"uploads/{round:06d}"
        (run / uploads).mkdir(parents=True, exist_ok=True)
        for client in clients:
            (run / uploads / client).touch()
        reasons = dict.fromkeys(clients[: round % 2], "empty file")
        listing = ShardListing(dict.fromkeys(clients), [], [])
        verdicts = Verdicts([0] * len(clients), [0] * len(clients), reasons)
        record = RoundRecord(
            seed,
            [store(f"{workspace}/listing.json", records.dump(listing))],
            [store(f"{workspace}/verdicts.json", records.dump(verdicts))],
            reasons,
        )
        published = store(paths.published(round, paths.METRICS), records.dump(metrics(round)))
        commit = dataclasses.replace(
            model,
            round=round,
            previous_sha256=records.sha256(previous),
            outputs=model.outputs | {paths.METRICS: published},
            uploads=uploads,
            record=store(f"{workspace}/record.json", records.dump(record)),
            counts=records.Counts(len(clients), len(clients) - len(reasons), len(reasons), 0, 1),
        )
        store(paths.commit(round), previous := records.dump_with_hash(commit))
    return run
