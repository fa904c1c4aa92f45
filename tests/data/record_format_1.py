"""Remakes format-1-runs.tar.xz and corpus-sha256.json with the last release of format 1.

    .venv-tff/bin/python tests/data/record_format_1.py

It unpacks that release from git and runs itself again there, so the imports in its functions name
that release's modules, not today's.
"""

import hashlib
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tarfile
import tempfile

RELEASE = "fef1762"
SCRIPT = pathlib.Path(__file__).resolve()
DATA = SCRIPT.parent


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def write_runs(folder):
    """Writes the runs, and returns the corpus case that each one has its plan from."""
    import numpy as np

    import fedbeam
    from fedbeam import checkpoints
    from fedbeam.ledger.run import Run
    from fedbeam.pipelines.init import import_savepoint
    from tests.simulation.records import write_clients
    from tests.support.corpus import Case, read_tensors, savepoint_path

    cases = {}

    def train(name, case, rounds=2, **settings):
        cases[name] = case
        return Case(case), Case(case).train(folder / name, rounds, **settings)

    def fill(path, name, value):
        tensors = read_tensors(path)
        path.write_bytes(checkpoints.encode(tensors | {name: np.full_like(tensors[name], value)}))

    train("v1", "fedavg_momentum-v1")
    train("v2", "fedavg_momentum-v2", shard_size=2)
    train("select", "federated_select-v1")

    for phase in ("v1", "v2"):
        train(f"noisy-{phase}", f"dp_noise-{phase}")
        train(f"secure-{phase}", f"secure_sums-{phase}")

        case, run = train(f"rejected-{phase}", f"fedavg_momentum-{phase}", 1, shard_size=3)
        uploads = case.upload(run, 2)
        for name in ("nan", "large-1", "large-2"):
            shutil.copy(uploads / "client-0.ckpt", uploads / f"{name}.ckpt")
            fill(uploads / f"{name}.ckpt", "update/1/0", np.nan if name == "nan" else 3e38)
        (uploads / "empty.ckpt").touch()
        rejected = fedbeam.run_round(run, exclude=["client-3"]).rejected
        assert rejected.keys() == {"empty", "nan", "large-1", "large-2"}, rejected
        assert all("overflows" in rejected[name] for name in ("large-1", "large-2")), rejected

        case, run = train(f"extreme-{phase}", f"fedavg_momentum-{phase}", 1)
        uploads = case.upload(run, 2)
        fill(uploads / "client-2.ckpt", "update/1/0", 1e10)
        fill(uploads / "client-4.ckpt", "update/2", -3)  # FedAvg's weight.
        assert fedbeam.run_round(run).accepted == 7

    fedbeam.fork(folder / "v1", folder / "forked", 2)
    Case(cases["v1"]).upload(folder / "forked", 2)
    fedbeam.run_round(folder / "forked")
    fedbeam.fork(folder / "v2", folder / "forked-excluding", 2, exclude=["client-4"])
    cases |= {"forked": cases["v1"], "forked-excluding": cases["v2"]}

    _, run = train("expired", "fedavg_momentum-v2", 3)
    fedbeam.expire(run, keep_uploads=1, keep_savepoints=2, yes=True)

    _, run = train("evaluated", "fedavg_momentum-v1")
    evaluation = Case("fed_eval-v1").folder
    clients = json.loads((evaluation / "round-1" / "examples.json").read_text())
    held_out = write_clients(folder.parent / "held-out", clients)
    fedbeam.evaluate(run, evaluation / "plan.pb", held_out, "0-2", name="held-out")

    # Round 2 started from an import, which set an upload aside. Open round 3 has an import too.
    case, run = train("imported", "fedavg_momentum-v2", 1)
    (uploads := run / "uploads" / "000002").mkdir(exist_ok=True)
    shutil.copy(case.updates(1) / "client-0.ckpt", uploads / "stale.ckpt")
    import_savepoint(Run.open(run), savepoint_path(run, 0).read_bytes())
    shutil.copytree(case.updates(2), uploads, dirs_exist_ok=True)
    assert fedbeam.run_round(run).accepted == 7
    import_savepoint(Run.open(run), savepoint_path(run, 1).read_bytes())
    return cases


def record_runs(scratch):
    import fedbeam
    from tests.support.corpus import Case

    def savepoint(result):
        return sha256(pathlib.Path(result.savepoint))

    folder, expected = scratch / "runs", {}
    for name, case in write_runs(folder).items():
        run = shutil.copytree(folder / name, scratch / "copies" / name)
        status = fedbeam.status(run)
        last, noisy = status.round, name.startswith("noisy")
        expected[name] = {
            "case": case,
            "last_round": last,
            "accepted": {each.round: each.accepted for each in status.rounds},
            "replay": {each.round: each.status for each in fedbeam.replay(run).rounds},
        }
        if not noisy:
            fork = fedbeam.fork(run, f"{run}-fork", last, exclude=["client-1"])
            expected[name]["savepoint_without_client_1"] = savepoint(fork.redone)
            Case(case).upload(run, last + 1)
            expected[name]["next_savepoint"] = savepoint(fedbeam.run_round(run))
    (folder / "expected.json").write_text(json.dumps(expected, indent=1))

    def without_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(DATA / "format-1-runs.tar.xz", "w:xz") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name, filter=without_owner)


def record_corpus(scratch):
    from tests.support.corpus import NAMES, Case

    hashes = {}
    for case in map(Case, NAMES):
        if not case.facts["reproducible"]:  # Its noise is drawn anew in each run.
            continue
        for phase in case.facts["phases"]:
            for shard_size in (None, 2):
                key = f"{case.name} {phase} {shard_size or 'default'}"
                run = case.train(scratch / key, phase=phase, shard_size=shard_size)
                commits = [json.loads(p.read_text()) for p in run.glob("rounds/*/commit.json")]
                paths = [file["path"] for each in commits for file in each["outputs"].values()]
                hashes[key] = {path: sha256(run / path) for path in sorted(paths)}
    (DATA / "corpus-sha256.json").write_text(json.dumps(hashes, indent=1) + "\n")


def main():
    with tempfile.TemporaryDirectory(prefix="fedbeam-", dir="/tmp") as name:
        scratch = pathlib.Path(name)
        if sys.argv[1:] == ["--in-release"]:
            record_runs(scratch)
            record_corpus(scratch)
            return
        git = ["git", "-C", DATA.parents[1], "archive", RELEASE]
        subprocess.run(["tar", "-xC", scratch], input=subprocess.check_output(git), check=True)
        again = [sys.executable, SCRIPT, "--in-release"]
        subprocess.run(again, cwd=scratch, env=os.environ | {"PYTHONPATH": name}, check=True)


if __name__ == "__main__":
    main()
