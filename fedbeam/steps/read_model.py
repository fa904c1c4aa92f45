"""Reads the model that a run starts from: a file, a Hugging Face folder, or arrays."""

import io
import json
import os
import zipfile
import zlib

import numpy as np

from fedbeam.checkpoints import Tensors
from fedbeam.compression import gunzip
from fedbeam.engine.models.model import Model
from fedbeam.errors import DataError, MissingFileError, UsageError
from fedbeam.formats import safetensors
from fedbeam.formats.update import is_pickle
from fedbeam.formats.weights import Structure, Weights, flatten, is_from_pytorch
from fedbeam.storage import Folder, Location, StorageOptions, open_folder

_INDEX = ".safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth")

_Found = tuple[dict[str, np.ndarray], dict[str, str], Structure]


def read_model(source: Location | Weights, options: StorageOptions) -> tuple[Model, Tensors]:
    """Returns the model's description and its tensors."""
    is_stored = isinstance(source, str | os.PathLike | Folder)
    name = f"The model {source}" if is_stored else "The model"
    try:
        if is_stored:
            tensors, metadata, structure = _read_path(open_folder(source, options), str(source))
        else:
            tensors, structure = flatten(source)
            # Hugging Face's loaders look for this entry.
            metadata = {"format": "pt"} if is_from_pytorch(source) else {}
        return Model.of(tensors, metadata, structure), tensors
    except DataError as error:
        raise DataError(
            f"{name} cannot be trained: {error}. Give a safetensors file, a Hugging Face folder "
            "or, in Python, a mapping or list of arrays."
        ) from None


def _read_path(path: Folder, shown: str) -> _Found:
    names = sorted(name for name in path.children() if not name.startswith("."))
    if not names:
        if shown.lower().endswith(_INDEX):
            return _read_shards(open_folder(os.path.dirname(shown) or ".", path.options), path)
        return _read_file(path, shown)
    for ending in (f"model{_INDEX}", "model.safetensors", _INDEX, ".safetensors", *_PICKLES):
        found = [ending] if ending in names else [n for n in names if n.lower().endswith(ending)]
        if len(found) > 1 and ending not in _PICKLES:
            raise DataError(f"the folder holds both {found[0]} and {found[1]}, so name one")
        if found and ending.endswith(_INDEX):
            return _read_shards(path, path / found[0])
        if found:
            return _read_file(path / found[0], f"{shown.rstrip('/')}/{found[0]}")
    raise DataError("the folder holds no .safetensors file")


def _read_shards(folder: Folder, index: Folder) -> _Found:
    try:
        files = dict(json.loads(_read(index))["weight_map"])
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{index} has no weight_map") from None
    shards = {
        file: _read_file(folder / file, f"{folder}/{file}") for file in sorted({*files.values()})
    }
    for name, file in files.items():
        if name not in shards[file][0]:
            raise DataError(f"its index has {name} in {file}, which does not hold it")
    metadata = {key: text for shard in shards.values() for key, text in shard[1].items()}
    return {name: shards[file][0][name] for name, file in files.items()}, metadata, None


def _read_file(file: Folder, shown: str) -> _Found:
    stored = _read(file)
    content = stored if safetensors.is_safetensors(stored) else gunzip(stored)
    if is_pickle(content):
        raise UsageError(
            f"The model {shown} is a pickle, which can run code, so fedbeam never loads one. If "
            "you trust it, convert it in Python: import torch, safetensors.torch; "
            "safetensors.torch.save_file({k: v.contiguous().clone() for k, v in "
            f"torch.load({shown!r}, map_location='cpu', weights_only=True).items()}}, "
            "'model.safetensors', {'format': 'pt'})"
        )
    if content[:4] == b"PK\x03\x04":
        try:
            arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise DataError("it is a zip archive, but no intact .npz file of numbers") from None
        is_list = list(arrays) == [f"arr_{number}" for number in range(len(arrays))]
        tensors, structure = flatten(list(arrays.values()) if is_list else arrays)
        return tensors, {}, structure
    if not safetensors.is_safetensors(content):
        is_pointer = content[:19] == b"version https://git"
        raise DataError("it is a Git LFS pointer" if is_pointer else "it is no safetensors file")
    found = safetensors.decode(content)
    return found.tensors(), found.metadata, None


def _read(file: Folder) -> bytes:
    if file.is_local and os.path.isdir(file.url):
        raise DataError("the folder is empty")
    try:
        return file.read("")
    except MissingFileError:
        raise MissingFileError(f"The model {file} does not exist. Check the path.") from None
