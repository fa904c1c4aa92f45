"""A model's weights as users hold them: a mapping, list or tree of any framework's arrays."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fedbeam.errors import DataError
from fedbeam.formats.safetensors import numpy_dtype

Weights = Any
"""A mapping of names to arrays, or a list of arrays. They may be nested."""

Structure = Any
"""The same containers as plain JSON, with each tensor's name in its place."""


def flatten(weights: Weights) -> tuple[dict[str, np.ndarray], Structure]:
    """Returns the tensors by name, in order, and how they were arranged.

    A name is the path to the tensor, joined by dots. The arrays may share memory with those given.

    Raises:
        DataError: Something in `weights` is not an array.
    """
    tensors: dict[str, np.ndarray] = {}

    def visit(value: Any, path: tuple[str, ...]) -> Structure:
        if isinstance(value, Mapping):
            return {str(key): visit(value[key], (*path, str(key))) for key in value}
        if isinstance(value, list | tuple):
            return [visit(each, (*path, str(number))) for number, each in enumerate(value)]
        name = ".".join(path)
        if name in tensors:
            raise DataError(f"two tensors are named {name}")
        tensors[name] = to_numpy(value, name)
        return name

    if not isinstance(weights, Mapping | list | tuple):
        hint = ", such as its state_dict()" if hasattr(weights, "state_dict") else ""
        raise DataError(f"it is a {type(weights).__name__}, not a mapping or list of arrays{hint}")
    structure = visit(weights, ())
    return tensors, structure


def arrange(tensors: Mapping[str, np.ndarray], structure: Structure) -> Weights:
    """Returns writable copies of the tensors, arranged as `flatten` found them or else by name."""
    if structure is None:
        return {name: tensor.copy() for name, tensor in tensors.items()}
    if isinstance(structure, dict):
        return {key: arrange(tensors, each) for key, each in structure.items()}
    if isinstance(structure, list):
        return [arrange(tensors, each) for each in structure]
    return tensors[structure].copy()


def to_numpy(value: Any, name: str) -> np.ndarray:
    """Returns a NumPy, PyTorch or JAX array, from any device, as a NumPy array."""
    torch = sys.modules.get("torch")
    try:
        if not (torch and isinstance(value, torch.Tensor)):
            array = np.asarray(value)
        elif (kind := str(value.dtype).removeprefix("torch.")).startswith(("bfloat", "float8")):
            # PyTorch cannot give these to NumPy, so their bits go across as integers.
            bits = torch.int16 if value.element_size() == 2 else torch.int8
            array = value.detach().view(bits).numpy(force=True).view(numpy_dtype(kind))
        else:
            array = value.numpy(force=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{name} cannot be read as an array: {error}") from None
    if array.dtype.kind in "OSUmM":
        raise DataError(f"{name} is a {type(value).__name__}, not an array of numbers")
    return array.astype(array.dtype.newbyteorder("<")) if array.dtype.byteorder == ">" else array


def is_from_pytorch(weights: Weights) -> bool:
    torch = sys.modules.get("torch")
    values = weights.values() if isinstance(weights, Mapping) else ()
    return torch is not None and any(isinstance(value, torch.Tensor) for value in values)


def explain_missing(name: str, wanted: Collection[str], found: Collection[str]) -> str:
    """Returns why a tensor is missing, naming any prefix that a wrapper has added or removed."""
    added = (other.removesuffix(name) for other in found if other.endswith(f".{name}"))
    taken = (name[: at + 1] for at, letter in enumerate(name) if letter == ".")
    causes = [
        *(f"have the prefix {p!r}" for p in added if all(p + each in found for each in wanted)),
        *(
            f"lack the prefix {p!r}"
            for p in taken
            if all(n.removeprefix(p) in found for n in wanted)
        ),
    ]
    if not causes:
        return f"{name} is missing"
    return (
        f"{name} is missing: the names {causes[0]}, as a wrapper such as DataParallel or "
        "torch.compile adds. Name the tensors as the run's model does"
    )
