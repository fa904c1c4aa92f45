"""Commits and publishes. One conditional write decides, and every other step may be repeated."""

import contextlib
from collections.abc import Mapping
from typing import Any

from fedbeam.compression import Buffer
from fedbeam.errors import MissingFileError, RunError
from fedbeam.runs import paths, records
from fedbeam.runs.config import RoundConfig
from fedbeam.runs.records import Commit, Parent, RoundInputs, RunInfo, Spending, StoredFile
from fedbeam.runs.run import Run, staging_folder
from fedbeam.storage import Folder

Outputs = Mapping[str, Buffer]
"""A round's files, by the names in `paths`."""

_proven_stores: set[tuple[str, str]] = set()


def new_commit(
    round: int, config: RoundConfig, outputs: Outputs, versions: Mapping[str, str], **fields: Any
) -> Commit:
    """Returns a commit in the current format, dated now."""
    is_model = config.settings.model is not None
    return Commit(
        round=round,
        config=config,
        features=config.features,
        outputs={
            n: StoredFile.of(paths.published(round, n, is_model), outputs[n]) for n in outputs
        },
        versions={**versions, "format": records.FORMAT_VERSION},
        committed_at=records.now(),
        **fields,
    )


def try_commit(run: Run, commit: Commit, outputs: Outputs) -> Commit:
    """Returns the round's commit, published: this one, or the one that was there first."""
    _prove_conditional_create(run.folder, paths.scratch(commit.round, records.new_id()))
    _stage(run.folder, commit, outputs)
    path, workspace = paths.commit(commit.round), _workspace(commit)
    # If this raises, the write may still have landed, so the staged files must stay.
    if run.folder.create(path, records.dump_with_hash(commit), temp_dir=workspace):
        _publish(run, commit, outputs)
        return commit
    run.folder.delete(staging_folder(commit))
    run.folder.delete(f"{workspace}/partials")
    return finish_publishing(run, commit.round)


def open_round(run: Run) -> int:
    """Returns the number of the open round, once all the files that it needs are published."""
    return finish_publishing(run, run.last_round()).round + 1


def finish_publishing(run: Run, round: int) -> Commit:
    """Returns a round's commit, after publishing whatever a crash has left unpublished."""
    commit = run.commit(round)
    staged, is_unfinished_start = run.folder.together(
        lambda: run.folder.list(staging_folder(commit)),
        lambda: round == run.info.first_round and run.folder.children(_workspace(commit)),
    )
    if staged or is_unfinished_start:
        # Staged files are deleted only once all are published.
        with contextlib.suppress(MissingFileError):
            names = [name for name in commit.outputs if name in staged]
            _publish(run, commit, {name: run.read_output(commit, name) for name in names})
    return commit


def require_free(folder: Folder, config: RoundConfig) -> None:
    """Raises unless a new run can start here without replacing anything."""
    if folder.exists(paths.RUN):
        info = Run.open(folder).info
        if not folder.children(paths.attempt(info.first_round, info.id)):
            raise already_a_run(folder)
        return  # Its start was cut short, and may be the very one that is asked for again.
    is_model = config.settings.model is not None
    task, for_clients = (paths.published(0, n, is_model) for n in (paths.PLAN, paths.CLIENT_PLAN))
    other_task = folder.exists(task) and records.sha256(folder.read(task)) != config.task.sha256
    if other_task or folder.children(paths.ROUNDS) or folder.exists(for_clients):
        raise RunError(
            f"{folder} is no run, but holds a {task}, {paths.ROUNDS}/ or {paths.CLIENTS}/ "
            "that a run would replace. Choose another folder."
        )


def create_run(
    folder: Folder,
    config: RoundConfig,
    outputs: Outputs,
    versions: Mapping[str, str],
    first_round: int = 0,
    parent: Parent | None = None,
    spent: Spending | None = None,
) -> Run:
    """Starts a run whose first commit has these outputs.

    The run exists once run.json does. After a crash, the next command publishes the rest.
    """
    require_free(folder, config)
    if folder.exists(paths.RUN):
        run = Run.open(folder)
        first = finish_publishing(run, run.info.first_round)
        origin = (first.config, first.outputs[paths.SAVEPOINT].sha256, run.info.parent)
        if origin != (config, records.sha256(outputs[paths.SAVEPOINT]), parent):
            raise already_a_run(folder)
        return run
    info = RunInfo(
        format_version=records.FORMAT_VERSION,
        id=records.new_id(),
        created_at=records.now(),
        first_round=first_round,
        parent=parent,
        features=config.features,
        settings=config.settings,
        plan=None if config.settings.model else config.task,
        model=config.task if config.settings.model else None,
    )
    run, run_json = Run(folder, info), records.dump_with_hash(info)
    first = new_commit(
        first_round,
        config,
        outputs,
        versions,
        previous_sha256=records.sha256(run_json),
        attempt=info.id,
        execution=info.id,
        spent=spent,
    )
    workspace = _workspace(first)
    _prove_conditional_create(folder, workspace)
    _stage(folder, first, outputs)
    folder.write(f"{workspace}/commit.json", records.dump_with_hash(first))
    if not folder.create(paths.RUN, run_json, temp_dir=workspace):
        folder.delete(workspace)
        raise already_a_run(folder)
    _publish(run, first, outputs)
    return run


def import_inputs(run: Run, outputs: Outputs) -> RoundInputs:
    """Makes the open round start from these files, and sets aside the uploads that it has."""
    round, import_id = open_round(run), records.new_id()
    files = {n: StoredFile.of(paths.imported(round, import_id, n), outputs[n]) for n in outputs}
    run.folder.write_all({files[name].path: outputs[name] for name in outputs})
    inputs = RoundInputs(files, True, sorted(run.uploads(round).list()), run.config().revision)
    run.folder.write(paths.import_record(round), records.dump_with_hash(records.Start(inputs)))
    return inputs


def _workspace(commit: Commit) -> str:
    return paths.attempt(commit.round, commit.attempt)


def _stage(folder: Folder, commit: Commit, outputs: Outputs) -> None:
    folder.write_all({f"{staging_folder(commit)}/{name}": outputs[name] for name in outputs})


def _publish(run: Run, commit: Commit, outputs: Outputs) -> None:
    folder, workspace = run.folder, _workspace(commit)
    is_first = commit.round == run.info.first_round
    # What a kill leaves half written then stays private, and expires.
    temp_dir = paths.numbered(paths.ATTEMPTS, commit.round)
    if is_first:
        folder.write(paths.commit(commit.round), run.commit_bytes(commit.round), temp_dir=temp_dir)
    # The client init goes last, because a device that sees it will ask for the rest.
    for is_last in (False, True):
        names = [name for name in outputs if (name == paths.CLIENT_INIT) == is_last]
        folder.write_all({commit.outputs[n].path: outputs[n] for n in names}, temp_dir=temp_dir)
    if is_first:
        folder.delete(workspace)
    else:
        folder.delete(f"{workspace}/partials")
        folder.delete(staging_folder(commit))


def _prove_conditional_create(folder: Folder, workspace: str) -> None:
    """Raises if the storage would let two writers create one file. A process asks only once."""
    store = (folder.url, repr(folder.options))  # Two services may have a bucket of one name.
    if folder.is_local or store in _proven_stores:  # A local file is created by a hard link.
        return
    probe = f"{workspace}/probe"
    honoured = folder.create(probe, b"first") and not folder.create(probe, b"second")
    folder.delete(workspace, ["probe"])
    if not honoured:
        raise RunError(
            f"The storage behind {folder} ignores create-if-absent, so two drivers could both "
            "commit one round. Use local disk, GCS, or an S3 service with conditional writes."
        )
    _proven_stores.add(store)


def already_a_run(folder: Folder) -> RunError:
    return RunError(
        f"{folder} already holds a run. To go on with it, skip `init`. Or choose another folder."
    )
