"""Starts a run, or gives its open round another state to start from."""

from collections.abc import Mapping
from typing import Any

from fedbeam.engine.plans import Plan
from fedbeam.engine.plans.check import check_plan, check_savepoint
from fedbeam.errors import PlanError, UsageError
from fedbeam.privacy.seeds import Seed
from fedbeam.runs import commits, paths, records
from fedbeam.runs.config import OUTLIER_FACTOR, PlanInfo, RoundConfig, Settings
from fedbeam.runs.history import RoundResult, round_result
from fedbeam.runs.records import RoundInputs
from fedbeam.runs.run import Run, run_folder
from fedbeam.steps.check import Source, read_plan, read_source
from fedbeam.steps.tasks import library_versions, load_plan, state_files
from fedbeam.storage import Folder, Location, StorageOptions


def init_run(
    run: Location,
    *,
    plan: Source,
    checkpoint: Source | None = None,
    min_clients: int,
    phase: str | None = None,
    clear_secure_sums: bool = False,
    wrap_integers: bool = False,
    shard_size: int | None = None,
    max_upload_bytes: int | None = None,
    outlier_factor: float | None = OUTLIER_FACTOR,
    storage_options: StorageOptions = None,
) -> RoundResult:
    """Starts a run and publishes round 1's client files. Returns round 0, the initial state.

    `plan` and `checkpoint` are paths, URLs or content. `fedbeam init --help` explains the settings.

    Raises:
        FedbeamError: The folder is taken, the plan cannot run, or the checkpoint does not fit it.
    """
    sizes = {
        "min_clients": min_clients,
        "shard_size": shard_size,
        "max_upload_bytes": max_upload_bytes,
    }
    for name, size in sizes.items():
        if (size is not None or name == "min_clients") and not (isinstance(size, int) and size > 0):
            raise UsageError(f"{name} is {size!r}. Give a whole number of at least 1.")
    if outlier_factor and not (
        isinstance(outlier_factor, int | float) and 1 < outlier_factor < 1e300
    ):
        raise UsageError(
            f"outlier_factor is {outlier_factor!r}. Give a number above 1, or 0 to turn it off."
        )
    folder = run_folder(run, storage_options)
    opened = read_plan(plan, phase, storage_options)
    commits.require_free(folder, opened.data)
    report = check_plan(opened)
    if not clear_secure_sums:
        refuse_secure_sums(opened, "pass --clear-secure-sums")
    if checkpoint is None and opened.state:
        raise UsageError(
            f"{opened.name} has server state, such as {next(iter(opened.state))}. "
            "Give its initial value with --checkpoint."
        )
    given = b"" if checkpoint is None else checkpoint
    files = _prepare(opened, *read_source(given, "checkpoint", storage_options))
    config = RoundConfig(
        plan=PlanInfo(
            sha256=records.sha256(opened.data),
            path=report.path,
            update_tensors=len(report.update_tensors),
            update_bytes=report.update_bytes,
            noise=bool(report.noise),
        ),
        settings=Settings(
            min_clients,
            opened.phase,
            clear_secure_sums,
            wrap_integers,
            shard_size,
            max_upload_bytes,
            float(outlier_factor) if outlier_factor else None,
        ),
    )
    created = create_run(folder, config, opened, files)
    return round_result(created, created.commit(0))


def create_run(
    folder: Folder, config: RoundConfig, plan: Plan, state: Mapping[str, bytes], *origin: Any
) -> Run:
    outputs = {**state, paths.PLAN: plan.data, paths.CLIENT_PLAN: plan.client_plan}
    return commits.create_run(folder, config, outputs, library_versions(plan), *origin)


def import_savepoint(run: Run, savepoint: bytes) -> RoundInputs:
    """Makes the open round start from this savepoint. Uploads that it already has are excluded."""
    files = _prepare(load_plan(run), savepoint, "The imported state")
    return commits.import_inputs(run, files)


def refuse_secure_sums(plan: Plan, remedy: str) -> None:
    """Raises a PlanError if the plan has a secure sum. `remedy` says how to allow it."""
    for each in plan.aggregation.accumulators:
        if each.secure:
            raise PlanError(
                f"{plan.name} promises its clients a secure sum of {each.source.name}, but "
                "fedbeam would see each input in the clear. If the clients allow that, as "
                f"simulated ones do, {remedy}."
            )


def _prepare(plan: Plan, savepoint: bytes, name: str) -> dict[str, bytes]:
    return state_files(plan.prepare(check_savepoint(plan, savepoint, name), Seed.draw()))
