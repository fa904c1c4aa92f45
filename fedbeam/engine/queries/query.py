"""What an analytics plan computes: its intrinsics, read together with their parameters."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.engine.intrinsics import MEAN, WEIGHTED_MEAN
from fedbeam.errors import PlanError
from fedbeam.formats import fcv1
from fedbeam.privacy.calibration import NO_NOISE, Bounds, Calibration, Mode, calibrate
from fedbeam.privacy.discrete import MAX_STEPS, GridNoise
from fedbeam.protos import plan_pb2 as pb
from fedbeam.protos import tensors_pb2

GROUP_BY, PRIVATE_GROUP_BY = "fedsql_group_by", "fedsql_dp_group_by"
SUM, PRIVATE_SUM = "GoogleSQL:sum", "GoogleSQL:$differential_privacy_sum"
DENSE = ("federated_sum", MEAN, WEIGHTED_MEAN)
MINIMUM, MAX_GROUPS, KEY_NAMES = "min_contributors_to_group", "max_groups_contributed", "key_names"
_RESERVED = ("epsilon", "delta", MAX_GROUPS, KEY_NAMES, MINIMUM)
"""The first four are in the order of unnamed parameters."""

MAX_KEY_BYTES, MAX_PRIVATE_KEY_BYTES = 1 << 16, 256
MAX_DOMAIN = 10_000_000
_WIDER = {np.dtype("i4"): np.dtype("i8"), np.dtype("f4"): np.dtype("f8")}
_MIN_DELTA, _MIN_EPSILON, _MAX_SCALE = 1e-200, 1e-9, 1e200

_Config = pb.ServerAggregationConfig


@dataclasses.dataclass(frozen=True)
class Field:
    """A column of the uploads, and its output. The output of a hidden key has no name."""

    source: TensorSpec
    output: TensorSpec


@dataclasses.dataclass(frozen=True)
class Privacy:
    """The parameters of a private group-by."""

    mode: Mode
    epsilon: float
    delta: float
    max_groups: int
    bounds: tuple[Bounds, ...]
    domain: tuple[np.ndarray, ...] = ()
    """The allowed values of each key."""


@dataclasses.dataclass(frozen=True)
class Table:
    """One group-by. A dense sum or mean is a group-by whose key is each element's position."""

    intrinsic: str
    keys: tuple[Field, ...]
    sums: tuple[Field, ...]
    weight: TensorSpec | None = None
    minimum: int = 0
    """The fewest contributors that a released group may have, or 0 if they are not counted."""
    privacy: Privacy | None = None

    @property
    def is_dense(self) -> bool:
        return self.intrinsic in DENSE

    @property
    def sources(self) -> list[TensorSpec]:
        weights = [self.weight] if self.weight else []
        return [each.source for each in self.keys + self.sums] + weights

    @property
    def outputs(self) -> list[TensorSpec]:
        return [each.output for each in self.keys + self.sums if each.output.name]

    @functools.cached_property
    def calibration(self) -> Calibration | None:
        """Its noise, if it has any."""
        privacy = self.privacy
        if privacy is None or privacy.epsilon >= NO_NOISE:
            return None
        budget = (privacy.epsilon, privacy.delta, privacy.max_groups)
        found = calibrate(privacy.mode, *budget, privacy.bounds, self.minimum)
        if self.keys:
            return found
        sums = tuple(dataclasses.replace(each, threshold=None) for each in found.sums)
        return dataclasses.replace(found, sums=sums)  # The one group has no key to hide.

    @functools.cached_property
    def grids(self) -> list[GridNoise]:
        """The noise of each sum. Empty if the table has no noise."""
        if not (self.privacy and self.calibration):
            return []
        sums = zip(self.calibration.sums, self.privacy.bounds, self.sums, strict=True)
        return [GridNoise.of(n, bounds, each.output.dtype.kind != "f") for n, bounds, each in sums]


@dataclasses.dataclass(frozen=True)
class Query:
    """A plan's tables."""

    tables: tuple[Table, ...]
    parameters: dict[str, TensorSpec]
    """The tensors that the intermediate state must hold."""

    @functools.cached_property
    def inputs(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for table in self.tables for spec in table.sources}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for table in self.tables for spec in table.outputs}

    @property
    def has_noise(self) -> bool:
        return any(table.calibration for table in self.tables)


def is_query(phase: pb.Plan.Phase) -> bool:
    """Whether a plan's phase runs an analytics query."""
    uris = (config.intrinsic_uri for config in phase.server_phase_v2.aggregations)
    return phase.client_phase.HasField("example_query_spec") or any(
        uri.startswith(("fedsql_", "GoogleSQL:")) for uri in uris
    )


def read_query(configs: Sequence[_Config], state: Tensors | None = None) -> Query:
    """Returns what the intrinsics compute, or raises PlanError with the cause alone.

    Without the intermediate `state`, the tables have their columns, but no parameters.
    """
    if not configs:
        raise PlanError("its V2 phase aggregates nothing")
    entries = [config for config in configs if config.intrinsic_uri != SUM]
    if sums := [config for config in configs if config.intrinsic_uri == SUM]:
        entries.append(_Config(intrinsic_uri=GROUP_BY, inner_aggregations=sums))
    every = [each for config in entries for each in (config, *config.inner_aggregations)]
    parameters = {spec.name: spec for each in every for spec in _arguments(each, "state_tensor")}
    query = Query(tuple(_read_table(config, state) for config in entries), parameters)
    names = [*parameters, *(spec.name for table in query.tables for spec in table.outputs)]
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise PlanError(f"it has two outputs or parameters named {name}")
    for spec in (spec for table in query.tables for spec in table.sources):
        other = query.inputs[spec.name]
        if not (spec.admits(other) or other.admits(spec)):
            raise PlanError(f"it reads {spec.name} both as {spec.type} and as {other.type}")
    return query


def _read_table(config: _Config, state: Tensors | None) -> Table:
    uri = config.intrinsic_uri
    if uri in DENSE:
        return _read_dense(config)
    if uri not in (GROUP_BY, PRIVATE_GROUP_BY):
        raise PlanError(f"it uses {uri}, which is not a top-level intrinsic of an analytics plan")
    keys = tuple(map(_as_column, _fields(config)))
    for key in keys:
        if key.output.dtype != key.source.dtype:
            raise PlanError(f"its key {key.source.name} has an output of another dtype")
    inner = SUM if uri == GROUP_BY else PRIVATE_SUM
    table = Table(uri, keys, tuple(_read_sum(each, inner) for each in config.inner_aggregations))
    if not table.outputs:
        raise PlanError(f"its {uri} has no key or sum to emit")
    named = _parameters(config, keys)
    if uri == PRIVATE_GROUP_BY:
        _require_private_form(table, named)
    elif named.keys() - {MINIMUM}:
        raise PlanError(f"its {uri} has a parameter other than {MINIMUM}")
    if state is None:
        return table
    if MINIMUM in named:
        table = dataclasses.replace(table, minimum=_count(state, named[MINIMUM]))
    if uri == PRIVATE_GROUP_BY:
        table = dataclasses.replace(table, privacy=_read_privacy(table, config, named, state))
        for each, grid in zip(table.sums, table.grids, strict=False):
            if not 1 / _MAX_SCALE < grid.noise.scale < min(_MAX_SCALE, MAX_STEPS * grid.step):
                raise PlanError(
                    f"the bounds of {each.source.name} make its noise too large or too small"
                )
    return table


def _read_dense(config: _Config) -> Table:
    uri, inputs = config.intrinsic_uri, _arguments(config, "input_tensor")
    counts = (len(inputs), len(config.intrinsic_args), len(config.output_tensors))
    arity = 2 if uri == WEIGHTED_MEAN else 1
    if counts != (arity, arity, 1) or config.inner_aggregations:
        raise PlanError(f"its {uri} has the wrong arguments or outputs")
    source, weight = inputs[0], inputs[1] if uri == WEIGHTED_MEAN else None
    output = dataclasses.replace(source, name=config.output_tensors[0].name)
    if source.size is None or source.dtype.kind not in ("iuf" if uri == DENSE[0] else "f"):
        raise PlanError(f"it takes {uri} of {source.name}, which is {source.type}")
    if weight and (weight.size != 1 or weight.dtype.hasobject):
        raise PlanError(f"its weight {weight.name} is {weight.type}, not one number")
    if not output.name:
        raise PlanError(f"its {uri} of {source.name} has no named output")
    return Table(uri, (), (Field(source, output),), weight)


def _read_sum(config: _Config, uri: str) -> Field:
    if config.intrinsic_uri != uri:
        raise PlanError(f"it has {config.intrinsic_uri} within a group-by that takes only {uri}")
    fields, bounds = _fields(config), len(_arguments(config, "state_tensor"))
    if len(fields) != 1 or bounds != (uri == PRIVATE_SUM) * 3 or config.inner_aggregations:
        raise PlanError(f"its {uri} has the wrong arguments or outputs")
    field = _as_column(fields[0])
    source, output = field.source, field.output
    allowed = (source.dtype, _WIDER.get(source.dtype, source.dtype))
    if source.dtype.hasobject or output.dtype not in allowed:
        raise PlanError(f"it sums {source.name}, which is {source.type}, into {output.type}")
    if not output.name:
        raise PlanError(f"its sum of {source.name} has no named output")
    return field


def _fields(config: _Config) -> list[Field]:
    inputs = _arguments(config, "input_tensor")
    if len(inputs) != len(config.output_tensors):
        raise PlanError(f"its {config.intrinsic_uri} needs one output for each input")
    return list(map(Field, inputs, map(_spec, config.output_tensors)))


def _as_column(field: Field) -> Field:
    shape = field.source.shape or (None,)
    if len(shape) != 1:
        raise PlanError(f"its column {field.source.name} is {field.source.type}, not a vector")
    source = dataclasses.replace(field.source, shape=shape)
    return Field(source, dataclasses.replace(field.output, shape=(None,)))


def _arguments(config: _Config, kind: str) -> list[TensorSpec]:
    given = (each for each in config.intrinsic_args if each.WhichOneof("arg") == kind)
    return [_spec(getattr(each, kind)) for each in given]


def _spec(proto: tensors_pb2.TensorSpecProto) -> TensorSpec:
    if proto.dtype not in fcv1.DTYPES:  # FCv1 numbers them as TensorFlow does.
        raise PlanError(f"{proto.name or 'an output'} has a dtype that analytics plans do not use")
    shape = TensorSpec.from_proto(proto.name, tensors_pb2.DT_FLOAT, proto.shape).shape
    return TensorSpec(proto.name, fcv1.DTYPES[proto.dtype], shape)


def _parameters(config: _Config, keys: Sequence[Field]) -> dict[str, str]:
    """Returns each parameter's tensor, by name. The vectors of a domain get `/0`, `/1`, ..."""
    tensors = [spec.name for spec in _arguments(config, "state_tensor")]
    names = [name.rpartition("/")[2] for name in tensors]
    unnamed = {name.isascii() and name.isdigit() for name in names}
    if len(unnamed) > 1:
        raise PlanError(f"its {config.intrinsic_uri} mixes named and unnamed parameters")
    if True in unnamed:
        names = [*_RESERVED[:4], *names[4:]][: len(names)]
    if KEY_NAMES in names:
        vectors = [n for n, name in enumerate(names) if name not in _RESERVED]
        if len(vectors) < len(keys):  # Some key has a parameter's name.
            vectors = list(range(names.index(KEY_NAMES) + 1, len(names)))
        for number, place in enumerate(vectors[: len(keys)]):
            names[place] = f"/{number}"
    if len(set(names)) < len(names):
        raise PlanError(f"its {config.intrinsic_uri} has a parameter twice")
    return dict(zip(names, tensors, strict=True))


def _require_private_form(table: Table, named: Iterable[str]) -> None:
    given = set(named)
    domain = [KEY_NAMES, *(f"/{n}" for n in range(len(table.keys)))] if KEY_NAMES in given else []
    needed = [*_RESERVED[:3], *domain]
    if missing := [name for name in needed if name not in given]:
        what = "a key's allowed values" if missing[0][0] == "/" else f"the parameter {missing[0]}"
        raise PlanError(f"its {PRIVATE_GROUP_BY} lacks {what}")
    if unknown := given - {*needed, MINIMUM}:
        raise PlanError(f"its {PRIVATE_GROUP_BY} has the unknown parameter {min(unknown)}")
    if domain and not table.keys:
        raise PlanError(f"its {PRIVATE_GROUP_BY} has a domain, but no keys")
    if not (table.sums or domain or MINIMUM in given):
        raise PlanError(f"its {PRIVATE_GROUP_BY} has no sum, so nothing would hide a rare key")


def _read_privacy(table: Table, config: _Config, named: dict[str, str], state: Tensors) -> Privacy:
    epsilon, delta = _number(state, named["epsilon"]), _number(state, named["delta"])
    if not epsilon >= _MIN_EPSILON:
        raise PlanError(f"its epsilon is {epsilon}, and must be at least {_MIN_EPSILON:g}")
    if not _MIN_DELTA <= delta < 1:
        raise PlanError(f"its delta is {delta}, and must be from {_MIN_DELTA:g} to below 1")
    max_groups = _count(state, named[MAX_GROUPS]) if table.keys else 1
    domain = _read_domain(table.keys, named, state) if KEY_NAMES in named else ()
    mode: Mode = "selection" if table.minimum else "closed" if domain else "open"
    bounds = []
    for each, inner in zip(table.sums, config.inner_aggregations, strict=True):
        given = [_number(state, spec.name) for spec in _arguments(inner, "state_tensor")]
        limits, name = Bounds(*(x if x > 0 else math.inf for x in given)), each.source.name
        if (limits.linf if mode == "open" else limits.largest) == math.inf:
            need = "a bound on each group (Linf)" if mode == "open" else "a bound"
            raise PlanError(f"its private sum of {name} needs {need}")
        if each.output.dtype.kind != "f" and limits.linf < math.inf and limits.linf % 1:
            raise PlanError(f"{name} holds whole numbers, so its bound cannot be {limits.linf}")
        bounds.append(limits)
    return Privacy(mode, epsilon, delta, max_groups, tuple(bounds), domain)


def _read_domain(
    keys: Sequence[Field], named: dict[str, str], state: Tensors
) -> tuple[np.ndarray, ...]:
    listed = _tensor(state, named[KEY_NAMES]).ravel().tolist()
    tensors = [named[f"/{n}"] for n in range(len(keys))]
    names = [name.rpartition("/")[2].encode() for name in tensors]
    if len(listed) != len(keys) or (listed != names and not names[0].isdigit()):
        raise PlanError(f"its {KEY_NAMES} do not name one vector of its domain for each key")
    domain = tuple(_tensor(state, name).ravel() for name in tensors)
    for key, values in zip(keys, domain, strict=True):
        name, dtype = key.source.name, key.source.dtype
        if values.dtype != dtype or not len(values):
            raise PlanError(f"the domain of {name} is empty, or has another dtype than its key")
        bits = values if dtype.hasobject else values.view(f"u{dtype.itemsize}")
        if len(set(bits.tolist())) < len(values):
            raise PlanError(f"the domain of {name} repeats a value, which would be released twice")
    if MINIMUM not in named and math.prod(map(len, domain)) > MAX_DOMAIN:
        raise PlanError(f"its domain has more than {MAX_DOMAIN:,} groups")
    return domain


def _tensor(state: Tensors, name: str) -> np.ndarray:
    if name not in state:
        raise PlanError(f"its intermediate state lacks the parameter {name}")
    return state[name]


def _number(state: Tensors, name: str) -> Any:
    tensor = _tensor(state, name)
    if tensor.size != 1 or tensor.dtype.kind not in "iuf" or np.isnan(tensor).any():
        raise PlanError(f"its parameter {name} is not one number")
    return tensor.item()


def _count(state: Tensors, name: str) -> int:
    number = _number(state, name)
    if not 1 <= number < 1 << 63 or number % 1:
        raise PlanError(f"its parameter {name} is {number}, and must be a whole number above 0")
    return int(number)
