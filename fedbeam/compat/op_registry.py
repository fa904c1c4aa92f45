"""What the installed TensorFlow knows about an op."""

import dataclasses
import functools

from fedbeam.compat.tensorflow import tf  # noqa: F401  # First, so that it starts quietly.

# isort: split
from tensorflow.python.framework import op_def_registry


@dataclasses.dataclass(frozen=True)
class OpDefinition:
    known: bool = False
    stateful: bool = False
    attributes: frozenset[str] = frozenset()


@functools.lru_cache(maxsize=4096)
def op_definition(op: str) -> OpDefinition:
    if (found := op_def_registry.get(op)) is None:
        return OpDefinition()
    return OpDefinition(True, found.is_stateful, frozenset(attr.name for attr in found.attr))
