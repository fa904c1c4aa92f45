"""Names the tensors of a TFF type, and turns values of that type to and from named tensors."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.compiler.federated import tff
from fedbeam.errors import CheckpointError, PlanError

STATE = "server"
METRICS = "metrics"

_UNSAVABLE = (tf.bfloat16, tf.uint32, tf.uint64)


def unplaced(tff_type: tff.Type) -> tff.Type:
    """Returns the type with all of its placements removed."""
    if isinstance(tff_type, tff.FederatedType):
        return tff_type.member
    if not isinstance(tff_type, tff.StructType):
        return tff_type
    fields = [(name, unplaced(field)) for name, field in tff.structure.iter_elements(tff_type)]
    if isinstance(tff_type, tff.StructWithPythonType):
        return tff.StructWithPythonType(fields, tff_type.python_container)
    return tff.StructType(fields)


def leaves(tff_type: tff.Type, prefix: str) -> Iterator[tuple[str, tff.Type]]:
    """Yields each leaf's name, which is the prefix and its path, and its type, in TFF's order."""
    if isinstance(tff_type, tff.FederatedType):
        yield from leaves(tff_type.member, prefix)
    elif isinstance(tff_type, tff.StructType):
        for index, (name, field) in enumerate(tff.structure.iter_elements(tff_type)):
            yield from leaves(field, f"{prefix}/{name or index}")
    else:
        yield prefix, tff_type


def nested_names(tff_type: tff.Type, prefix: str) -> Any:
    """Returns the leaves' names in lists, nested as the type is."""
    tff_type = unplaced(tff_type)
    if not isinstance(tff_type, tff.StructType):
        return prefix
    fields = enumerate(tff.structure.iter_elements(tff_type))
    return [nested_names(field, f"{prefix}/{name or index}") for index, (name, field) in fields]


def paired(values: Any, parameters: Any) -> list[list[str]]:
    """Returns each value with its weight or bound, where one may apply to a whole struct."""
    if isinstance(parameters, str):
        return [[value, parameters] for value in tf.nest.flatten(values)]
    return [row for pair in zip(values, parameters, strict=True) for row in paired(*pair)]


def tensor_specs(tff_type: tff.Type, prefix: str) -> dict[str, tf.TensorSpec]:
    """Returns the tensors of a checkpoint that holds a value of this type."""
    specs = {}
    for name, leaf in leaves(tff_type, prefix):
        if not isinstance(leaf, tff.TensorType):
            raise PlanError(
                f"{name} is a dataset ({leaf}), and a checkpoint holds only tensors. "
                "Reduce the dataset to tensors, or keep it in the client data."
            )
        if name in specs:
            raise PlanError(f"Two tensors would both be named {name}. Rename one of the fields.")
        spec = tff.types.type_to_tf_tensor_specs(leaf)
        if spec.dtype in _UNSAVABLE:
            raise PlanError(
                f"{name} is {spec.dtype.name}, which a checkpoint cannot hold. "
                "Cast it to int64 or float32."
            )
        specs[name] = spec
    return specs


def to_tensors(value: Any, tff_type: tff.Type, prefix: str = STATE) -> dict[str, np.ndarray]:
    """Flattens a Python value, such as a process's state, into a savepoint's tensors."""
    tff_type = unplaced(tff_type)
    if not isinstance(tff_type, tff.StructType):
        return {prefix: _as_array(value, tensor_specs(tff_type, prefix)[prefix], prefix)}
    tensors: dict[str, np.ndarray] = {}
    names = [name for name, _ in tff.structure.iter_elements(tff_type)]
    for index, field in enumerate(_fields(value, names, prefix)):
        tensors |= to_tensors(field, tff_type[index], f"{prefix}/{names[index] or index}")
    return tensors


def from_tensors(tensors: Mapping[str, np.ndarray], tff_type: tff.Type, prefix: str = STATE) -> Any:
    """Rebuilds the state, or with the prefix `metrics` the metrics, in the type's containers."""
    tff_type = unplaced(tff_type)
    flat = []
    for name, spec in tensor_specs(tff_type, prefix).items():
        if name not in tensors:
            raise CheckpointError(f"The savepoint has no {name}. Use one of this computation.")
        flat.append(_as_array(tensors[name], spec, name)[()])
    if not isinstance(tff_type, tff.StructType):
        return flat[0]
    return tff.types.type_to_py_container(tff.structure.pack_sequence_as(tff_type, flat), tff_type)


def _fields(value: Any, names: list[str | None], path: str) -> list[Any]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    try:
        given = tff.structure.to_elements(tff.structure.from_container(value))
    except TypeError:
        given = None
    if given is not None and len(given) == len(names):
        by_name = dict(given)
        if None in by_name or None in names:
            return [field for _, field in given]
        if by_name.keys() == set(names):
            return [by_name[name] for name in names]
    wanted = ", ".join(name or str(index) for index, name in enumerate(names))
    raise PlanError(
        f"The value of {path} does not fit the computation, which takes the fields <{wanted}>. "
        "Give the state that its initialize returns."
    )


def _as_array(value: Any, spec: tf.TensorSpec, name: str) -> np.ndarray:
    try:
        array = np.asarray(value)
        # A Python number takes the wanted precision; an array must have it already.
        if not hasattr(value, "dtype"):
            array = tf.make_ndarray(tf.make_tensor_proto(value, spec.dtype))
        elif array.dtype.kind in "SUO":
            array = tf.make_ndarray(tf.make_tensor_proto(array, tf.string))
    except (TypeError, ValueError):
        array = None
    if array is None or not _fits(array, spec):
        found = type(value).__name__ if array is None else f"{array.dtype}{list(array.shape)}"
        raise PlanError(
            f"The value of {name} is {found}, which does not fit the computation's "
            f"{spec.dtype.name} of shape {spec.shape}. Give the state that its initialize returns."
        )
    return array


def _fits(array: np.ndarray, spec: tf.TensorSpec) -> bool:
    return array.dtype == spec.dtype.as_numpy_dtype and spec.shape.is_compatible_with(array.shape)
