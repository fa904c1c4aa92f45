"""What clients feed a computation: datasets of serialized examples, with one selector each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedbeam.compiler.checks import refusing
from fedbeam.compiler.federated import tff
from fedbeam.compiler.values import leaves, unplaced
from fedbeam.errors import PlanError
from fedbeam.protos import plan_pb2

# A collection URI or an ExampleSelector, or a struct of them in the shape of the client data.
Selectors: TypeAlias = Any

EXAMPLES = tff.SequenceType(np.str_)
_ROOT = "data"


def as_preprocessing(
    preprocess: tff.Computation | Callable[..., Any], data_type: tff.Type
) -> tff.Computation:
    """Checks, and if need be traces, the step from serialized examples to next's client data."""
    data_type = unplaced(data_type)
    if not isinstance(preprocess, tff.Computation):
        function = preprocess
        remedy = "Give a function from one tf.data.Dataset of strings to next's client data."
        with refusing("The preprocessing failed on a dataset of serialized examples", remedy):
            preprocess = tff.tensorflow.computation(lambda data: function(data), EXAMPLES)
    signature = preprocess.type_signature
    if signature.parameter is None or not data_type.is_assignable_from(signature.result):
        raise PlanError(
            f"The preprocessing has the type {signature}, but must turn serialized examples "
            f"(str*) into next's client data, {data_type}. Mind the batching and the field order."
        )
    return preprocess


def example_selectors(data_type: tff.Type, selectors: Selectors) -> list[plan_pb2.ExampleSelector]:
    """One selector for each dataset, in TFF's order. By default each is named after its field."""
    datasets = dict(leaves(data_type, _ROOT))
    for name, dataset in datasets.items():
        if not EXAMPLES.is_equivalent_to(dataset):
            raise PlanError(
                f"The client {name} has the type {dataset}, but devices hold datasets of "
                "serialized tf.Examples (str*). Give a function that parses and batches them as "
                "`preprocess` (--preprocess MODULE:NAME)."
            )
    if selectors is None:
        paths = [name.partition("/")[2] or "examples" for name in datasets]
        return [_as_selector(f"app:/{path}") for path in paths]
    given = _by_name(selectors, _ROOT)
    if given.keys() == datasets.keys():
        return [_as_selector(given[name]) for name in datasets]
    if len(given) == len(datasets) and not _names_fields(selectors):
        return [_as_selector(selector) for selector in given.values()]
    raise PlanError(
        f"The example selectors are for {', '.join(given) or 'nothing'}, but the client datasets "
        f"are {', '.join(datasets)}. Give one selector for each."
    )


def _by_name(selectors: Selectors, prefix: str) -> dict[str, Any]:
    fields: Any
    if isinstance(selectors, Mapping):
        fields = selectors.items()
    elif isinstance(selectors, Sequence) and not isinstance(selectors, str | bytes):
        fields = zip(getattr(selectors, "_fields", range(len(selectors))), selectors, strict=True)
    else:
        return {prefix: selectors}
    return {
        name: selector
        for key, field in fields
        for name, selector in _by_name(field, f"{prefix}/{key}").items()
    }


def _names_fields(selectors: Selectors) -> bool:
    if isinstance(selectors, Mapping) or hasattr(selectors, "_fields"):
        return True
    return isinstance(selectors, list | tuple) and any(map(_names_fields, selectors))


def _as_selector(selector: Any) -> plan_pb2.ExampleSelector:
    if isinstance(selector, str) and selector:
        return plan_pb2.ExampleSelector(collection_uri=selector)
    if hasattr(selector, "collection_uri"):  # Also the same message from another package.
        return plan_pb2.ExampleSelector.FromString(selector.SerializeToString())
    raise PlanError(
        f"{selector!r} is no example selector. Give a collection URI, such as app:/examples, "
        "or an ExampleSelector."
    )
