"""Where a program's clients come from: devices, or files."""

import dataclasses
import json
import numbers
import os
from collections.abc import Mapping
from typing import Any, Self

from fedbeam.clients.protocol import check_name
from fedbeam.compiler.client import EXAMPLES, Selectors, example_selectors
from fedbeam.compiler.federated import tff
from fedbeam.errors import UsageError
from fedbeam.protos import ExampleSelector
from fedbeam.storage import Location, open_folder


@dataclasses.dataclass(frozen=True)
class SourceIterator(tff.program.FederatedDataSourceIterator):
    """Where the clients are: a `population` of devices, or the folder `data` of simulated ones."""

    selectors: Selectors
    population: str | None = None
    data: str | None = None
    seed: int = 0

    @property
    def federated_type(self) -> tff.FederatedType:
        datasets = _map(lambda selector: EXAMPLES, self.selectors) or EXAMPLES
        return tff.FederatedType(tff.to_type(datasets), tff.CLIENTS)

    def select(self, k: int | None = None) -> "Selection":
        if not isinstance(k, numbers.Integral) or k < 1:
            raise UsageError(f"Cannot select {k!r} clients. Give a whole number of at least 1.")
        return Selection(self, int(k))

    def to_bytes(self) -> bytes:
        return json.dumps({**vars(self), "selectors": _map(_to_hex, self.selectors)}).encode()

    @classmethod
    def from_bytes(cls, buffer: bytes) -> Self:
        fields = json.loads(buffer)
        return cls(**{**fields, "selectors": _map(_from_hex, fields["selectors"])})


@dataclasses.dataclass(frozen=True)
class Selection:
    """A number of clients. It stands for their data in a call, which no program ever sees."""

    source: SourceIterator
    clients: int


class _DataSource(tff.program.FederatedDataSource):
    _source: SourceIterator

    @property
    def federated_type(self) -> tff.FederatedType:
        return self._source.federated_type

    def iterator(self) -> SourceIterator:
        return self._source  # It keeps no position, so one serves all.


class FederatedDataSource(_DataSource):
    """A population's devices, with one ExampleSelector or a struct of them for their examples."""

    def __init__(self, population_name: str, example_selector: Selectors) -> None:
        self.population_name = check_name("population", population_name)
        self.example_selector = example_selector
        if example_selector is None:
            raise UsageError("The example selector is None. Give an ExampleSelector.")
        self._source = SourceIterator(_map(_selector, example_selector), population=population_name)


class SimulatedDataSource(_DataSource):
    """A folder with one `<client>.tfrecord` for each client, as `fedbeam simulate` reads it.

    Args:
        example_selector: Needed only to share a run with devices, whose plan names its selectors.
        seed: With the round's number, decides who is sampled.
    """

    def __init__(
        self, data: Location, example_selector: Selectors = None, *, seed: int = 0
    ) -> None:
        if not isinstance(data, str | os.PathLike):
            raise UsageError(
                f"The simulated data is a {type(data).__name__}. Give the path or URL of a folder "
                "with one <client>.tfrecord for each client."
            )
        url = data if isinstance(data, str) and "://" in data else open_folder(data).url
        self._source = SourceIterator(_map(_selector, example_selector), data=url, seed=seed)


def _map(function: Any, selectors: Selectors) -> Any:
    """Applies the function to each selector. Containers become dicts and lists, as in JSON."""
    if hasattr(selectors, "_asdict"):
        selectors = selectors._asdict()
    if isinstance(selectors, Mapping):
        return {name: _map(function, field) for name, field in selectors.items()}
    if isinstance(selectors, list | tuple):
        return [_map(function, field) for field in selectors]
    return None if selectors is None else function(selectors)


def _selector(given: Any) -> ExampleSelector:
    return example_selectors(EXAMPLES, given)[0]


def _to_hex(selector: ExampleSelector) -> str:
    return selector.SerializeToString().hex()


def _from_hex(text: str) -> ExampleSelector:
    return ExampleSelector.FromString(bytes.fromhex(text))
