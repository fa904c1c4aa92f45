"""Takes a run's model out: as arrays, into Keras, or into a file."""

import dataclasses
import io
import zipfile
from typing import Any

import numpy as np

from fedbeam.checkpoints.tensors import model_weights
from fedbeam.compression import Buffer
from fedbeam.errors import CheckpointError, RunError, UsageError
from fedbeam.formats import safetensors
from fedbeam.formats.update import read_tensors
from fedbeam.formats.weights import Weights
from fedbeam.reporting.inspection import decode_file
from fedbeam.reporting.tensorboard import EventFiles
from fedbeam.runs import paths
from fedbeam.runs.history import read_savepoint, select_savepoints
from fedbeam.runs.run import Run
from fedbeam.steps.weights import RoundWeights, read_weights
from fedbeam.storage import Folder, Location, StorageOptions, read_file


@dataclasses.dataclass(frozen=True)
class Exported:
    """What `export` wrote."""

    file: str
    round: int
    tensors: dict[str, str]
    """In the model's order: each name in the file, and the tensor's name in the savepoint."""


def load_savepoint(
    run: Location, round: int | None = None, *, storage_options: StorageOptions = None
) -> dict[str, np.ndarray]:
    """Returns every tensor of a round's savepoint, by name.

    Args:
        run: The run's folder, or a savepoint file, as a path or URL.
        round: The round whose savepoint to read, by default the last.
        storage_options: Arguments for the run's fsspec file system.

    Raises:
        RunError: The run has no such round, or its savepoint has expired.
        CheckpointError: The file is no checkpoint.
    """
    if round is None and str(run).endswith((".ckpt", ".ckpt.gz", ".safetensors")):
        tensors = decode_file(read_file(run, storage_options), str(run))
    else:
        opened = Run.open(run, storage_options)
        savepoint = read_savepoint(opened, *select_savepoints(opened, round))
        tensors = read_tensors(savepoint) if savepoint else {}
    return {name: tensor.copy() for name, tensor in tensors.items()}


def load_weights(
    run: Location, round: int | None = None, *, storage_options: StorageOptions = None
) -> Weights:
    """Returns a round's model as NumPy arrays.

    A model run gives them in the form and dtypes that it was started with. A plan gives a list: its
    trainable weights in their own order, then its other weights. PyTorch takes them with
    `net.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})`.

    Args:
        run: The run's folder, as a path or URL.
        round: The round whose savepoint to read, by default the last.
        storage_options: Arguments for the run's fsspec file system.

    Raises:
        RunError: The run has no such round, its savepoint has expired, or it has no model.
    """
    return _read(Run.open(run, storage_options), round)[1].arranged()


def load_into_keras(
    model: Any, run: Location, round: int | None = None, *, storage_options: StorageOptions = None
) -> Any:
    """Sets the weights of a built Keras model, and returns the model.

    Unlike `model.set_weights`, this works where trainable and other weights alternate. The other
    arguments, and their errors, are those of `load_weights`.

    Raises:
        UsageError: `model` is no built Keras model.
        CheckpointError: The weights do not fit the model, which is then left as it was.
    """
    opened = Run.open(run, storage_options)
    weights = _read(opened, round)[1].tensors
    remedy = "Build the model as it was for training."
    try:
        variables = [*model.trainable_weights, *model.non_trainable_weights]
        if opened.config().settings.model:  # It was started from `get_weights()`.
            variables = list(model.weights)
    except (AttributeError, ValueError):
        raise UsageError(f"The {type(model).__name__} is no built Keras model. {remedy}") from None
    for (name, weight), variable in zip(weights.items(), variables, strict=False):
        shape = tuple(variable.shape)
        if weight.shape != shape:
            raise CheckpointError(
                f"{name} of {run} has the shape {weight.shape}, but the Keras model's "
                f"{variable.name} has {shape}. {remedy}"
            )
    stored = (len(weights), sum("/non_trainable" in name for name in weights))
    wanted = (len(variables), len(model.non_trainable_weights))
    if stored[0] != wanted[0] or (model_weights(weights) and stored != wanted):
        raise CheckpointError(
            f"The model of {run} has {stored[0]} weights, {stored[1]} of them not trainable, but "
            f"the Keras model has {wanted[0]} and {wanted[1]}. {remedy}"
        )
    for weight, variable in zip(weights.values(), variables, strict=True):
        variable.assign(weight)
    return model


def export(
    run: Location,
    out: Location | None = None,
    round: int | None = None,
    *,
    table: str | None = None,
    tensorboard: Location | None = None,
    storage_options: StorageOptions = None,
) -> Exported | None:
    """Writes a round's weights or result to `out`, and returns the file, round and tensors' names.

    A model run keeps its own names, dtypes and metadata. A plan's names sort in the model's order.
    An analytics run gives a .csv or .parquet table. Of several, `table` picks the one that has a
    column of that name. The other arguments, and their errors, are those of `load_weights`.
    With `tensorboard`, it also writes the run's history to that folder, and `out` may be left out.

    Raises:
        UsageError: `out` has the wrong ending, cannot hold these weights, or is a file of the run.
        RunError: The file would give away a noise seed.
    """
    if out is None and tensorboard is None:
        raise UsageError("There is nowhere to export to. Give --out F or --tensorboard DIR.")
    if out is None and round is not None:
        raise UsageError("--round picks a model, and --tensorboard takes every round. Add --out F.")
    opened = Run.open(run, storage_options)
    exported = None if out is None else _export_file(opened, out, round, table)
    if tensorboard is not None:
        EventFiles(opened.folder, tensorboard).update()
    return exported


def _export_file(opened: Run, out: Location, round: int | None, table: str | None) -> Exported:
    ending = str(out).lower().rpartition(".")[2]
    if opened.config().task.analytics:
        return _export_table(opened, out, ending, round, table)
    if table is not None:
        raise UsageError(f"--table picks a result of analytics, and {opened} trains. Leave it out.")
    encode = {"safetensors": _safetensors, "npz": _npz}.get(ending)
    if encode is None:
        raise UsageError(f"Cannot tell the format of {out}. End it with .safetensors or .npz.")
    number, weights = _read(opened, round)
    if weights.may_hold_seed:
        raise RunError(
            f"The plan of {opened} marks no model_weights, and its state holds a noise seed that "
            "would undo the noise. Pick the model's tensors from fedbeam.load_savepoint."
        )
    target, tensors = _target(opened, out), weights.tensors
    target.write(
        "", encode(dict(zip(weights.file_names, tensors.values(), strict=True)), weights.metadata)
    )
    return Exported(str(target), number, dict(zip(weights.file_names, tensors, strict=True)))


def _export_table(
    run: Run, out: Location, ending: str, round: int | None, column: str | None
) -> Exported:
    from fedbeam.reporting import results

    encode = {"csv": results.encode_csv, "parquet": results.encode_parquet}.get(ending)
    if encode is None:
        raise UsageError(f"The result of {run} is a table. End {out} with .csv or .parquet.")
    result, target = results.read_result(run, round), _target(run, out)
    table = results.pick_table(result, column)
    target.write("", encode(table))
    return Exported(str(target), result.round, {name: name for name in table})


def _target(run: Run, out: Location) -> Folder:
    target = run.open_beside(out)
    inside = run.folder.relative_path(target) or ""
    if inside.partition("/")[0] in paths.OWN and target.exists(""):
        raise UsageError(f"{out} is one of the run's own files. Export to another path.")
    return target


def _read(run: Run, round: int | None) -> tuple[int, RoundWeights]:
    if run.config().task.analytics:
        raise RunError(f"{run} runs analytics, and has no weights. Use fedbeam.load_result.")
    (number,) = select_savepoints(run, round)
    return number, read_weights(run, number)


def _safetensors(weights: dict[str, np.ndarray], metadata: dict[str, str]) -> Buffer:
    if names := [name for name, weight in weights.items() if weight.dtype.kind == "c"]:
        raise UsageError(f"The weight {names[0]} is complex. Export this model as .npz.")
    return safetensors.encode(weights, metadata)


def _npz(weights: dict[str, np.ndarray], _metadata: dict[str, str]) -> Buffer:
    # Not `np.savez`, which takes a tensor named "file" for its own argument.
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, weight in weights.items():
            if weight.dtype.name.startswith(
                ("bfloat", "float8")
            ):  # An .npy file cannot hold these.
                weight = weight.astype("f4")
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, weight, allow_pickle=False)
    return file.getbuffer()
