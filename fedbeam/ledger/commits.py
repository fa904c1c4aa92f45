"""Commits and publishes. One conditional write decides, and every other step may be repeated."""

import contextlib
from collections.abc import Mapping

from fedbeam.errors import MissingFileError, RunError
from fedbeam.ledger import paths, records
from fedbeam.ledger.records import Commit, Files, RunInfo, Start, StoredFile
from fedbeam.ledger.run import Run, staging_folder
from fedbeam.storage import Folder

Outputs = Mapping[str, bytes]
"""By the names in `paths`."""


def describe(round: int, outputs: Outputs) -> Files:
    return {name: StoredFile.of(paths.published(round, name), outputs[name]) for name in outputs}


def try_commit(run: Run, commit: Commit, outputs: Outputs) -> Commit:
    """Returns the round's commit, published: this one, or the one that was there first."""
    _stage(run.folder, commit, outputs)
    path, waiting_room = paths.commit(commit.round), paths.attempt(commit.round, commit.attempt)
    # If this raises, the write may still have landed, so the staged files must stay.
    if run.folder.create(path, records.seal(commit), via=waiting_room):
        _publish(run, commit, outputs)
        return commit
    run.folder.delete(staging_folder(commit))
    return finish_publishing(run, run.commit(commit.round))


def finish_publishing(run: Run, commit: Commit) -> Commit:
    """Does what a crash may have left undone. Only a run's last commit can need it."""
    staging = staging_folder(commit)
    if staged := run.folder.list(staging):
        # Staged files are deleted only once all are published.
        with contextlib.suppress(MissingFileError):
            names = [name for name in commit.outputs if name in staged]
            _publish(run, commit, {name: run.read_output(commit, name) for name in names})
    return commit


def require_free(folder: Folder, plan: bytes) -> None:
    """Raises unless a new run can start here without replacing anything."""
    if folder.exists(paths.RUN):
        raise _exists(folder)
    other_plan = folder.exists(paths.PLAN) and folder.read(paths.PLAN) != plan
    if other_plan or folder.children(paths.ROUNDS) or folder.exists(paths.CLIENT_PLAN):
        raise RunError(
            f"{folder} is no run, but holds a {paths.PLAN}, {paths.ROUNDS}/ or {paths.CLIENTS}/ "
            "that a run would replace. Choose another folder."
        )


def create_run(folder: Folder, info: RunInfo, outputs: Outputs, versions: dict[str, str]) -> Run:
    """Creating run.json decides. Whoever comes next can finish the rest."""
    require_free(folder, outputs[paths.PLAN])
    run, sealed = Run(folder, info), records.seal(info)
    first = Commit(
        round=info.first_round,
        previous_sha256=records.sha256(sealed),
        attempt=info.id,
        execution=info.id,
        outputs=describe(info.first_round, outputs),
        versions=versions,
        committed_at=info.created_at,
    )
    workspace = paths.attempt(first.round, first.attempt)
    _prove_conditional_create(folder, workspace)
    _stage(folder, first, outputs)
    folder.write(f"{workspace}/commit.json", records.seal(first))
    if not folder.create(paths.RUN, sealed, via=workspace):
        folder.delete(workspace)
        raise _exists(folder)
    _publish(run, first, outputs)
    return run


def import_start(run: Run, round: int, outputs: Outputs) -> Start:
    """Makes the open round start from these files, and sets aside the uploads that it has."""
    import_id = records.new_id()
    files = {n: StoredFile.of(paths.imported(round, import_id, n), outputs[n]) for n in outputs}
    run.folder.write_all({files[name].path: outputs[name] for name in outputs})
    stale = sorted(run.folder.list(paths.numbered(paths.UPLOADS, round)))
    start = Start(files, imported=True, stale=stale)
    run.folder.write(paths.import_record(round), records.seal(start))
    return start


def _stage(folder: Folder, commit: Commit, outputs: Outputs) -> None:
    folder.write_all({f"{staging_folder(commit)}/{name}": outputs[name] for name in outputs})


def _publish(run: Run, commit: Commit, outputs: Outputs) -> None:
    workspace = paths.attempt(commit.round, commit.attempt)
    is_first = commit.round == run.info.first_round
    # What a kill leaves half written then stays private, and expires.
    via = paths.numbered(paths.ATTEMPTS, commit.round)
    if is_first:
        run.folder.write(paths.commit(commit.round), run.commit_bytes(commit.round), via=via)
    files = {commit.outputs[name].path: data for name, data in outputs.items()}
    # Last, because a device that sees it will ask for the rest.
    client_init = files.pop(path := paths.published(commit.round, paths.CLIENT_INIT), None)
    run.folder.write_all(files, via=via)
    if client_init is not None:
        run.folder.write(path, client_init, via=via)
    if is_first:
        run.folder.delete(workspace)
    else:
        run.folder.delete(f"{workspace}/partials")
        run.folder.delete(staging_folder(commit))


def _prove_conditional_create(folder: Folder, workspace: str) -> None:
    probe = f"{workspace}/probe"
    honoured = folder.create(probe, b"first") and not folder.create(probe, b"second")
    folder.delete(workspace)
    if not honoured:
        raise RunError(
            f"The storage behind {folder} ignores create-if-absent, so two drivers could both "
            "commit one round. Use local disk, GCS, or an S3 service with conditional writes."
        )


def _exists(folder: Folder) -> RunError:
    return RunError(
        f"{folder} already holds a run. Go on with `fedbeam round`, or choose another folder."
    )
