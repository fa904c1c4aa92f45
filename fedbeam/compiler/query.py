"""Compiles query.toml into an analytics plan, with neither TFF nor TensorFlow."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedbeam import checkpoints
from fedbeam.checkpoints.tensors import DTYPE_NUMBERS
from fedbeam.compiler.compiled import CompiledPlan
from fedbeam.compiler.query_file import (
    BOUNDS,
    TYPES,
    PrivacyTable,
    QueryFile,
    parse_toml,
    read_query_file,
)
from fedbeam.engine.queries import query as intrinsics
from fedbeam.errors import PlanError, UsageError
from fedbeam.formats.tables import MAX_ROWS
from fedbeam.privacy.calibration import NO_NOISE
from fedbeam.protos import plan_pb2 as pb
from fedbeam.protos import tensors_pb2
from fedbeam.steps.sources import read_source
from fedbeam.storage import Location, StorageOptions, open_folder

_PARAMETERS = "intermediate_state/0"
_VECTOR_TYPES = {"float32": "FLOAT", "float64": "DOUBLE"}


def compile_query(
    query: Location | Mapping[str, Any],
    out: Location | None = None,
    *,
    storage_options: StorageOptions = None,
) -> CompiledPlan:
    """Returns an analytics plan and its initial checkpoint, which holds its parameters.

    Args:
        query: The path or URL of a query.toml, or its content as a mapping.
        out: A folder to write plan.pb and initial.ckpt to.
        storage_options: Arguments for the fsspec file system.

    Raises:
        UsageError: The query has a mistake. The message names its key and the remedy.
    """
    name = "The query"
    if not isinstance(query, Mapping):
        data, name = read_source(query, "query", storage_options)
        query = parse_toml(data, name)
    file = read_query_file(query, name)
    plan, parameters = pb.Plan(version=1), _Parameters()
    phase = plan.phase.add(client_phase=_client_phase(file))
    phase.server_phase_v2.aggregations.append(_group_by(file, parameters))
    try:
        intrinsics.read_query(phase.server_phase_v2.aggregations, parameters.values)
    except PlanError as error:
        raise UsageError(f"{name} cannot run: {error}. Choose another value.") from None
    compiled = CompiledPlan(plan, checkpoints.encode(parameters.values))
    if out is not None:
        compiled.save(open_folder(out, storage_options))
    return compiled


class _Parameters:
    """Collects the tensors of the initial checkpoint."""

    def __init__(self) -> None:
        self.values: dict[str, np.ndarray] = {}

    def add(self, config: pb.ServerAggregationConfig, name: str, value: Any, dtype: Any) -> None:
        name = f"{_PARAMETERS}/{name}"
        tensor = self.values[name] = np.asarray(value, dtype)
        config.intrinsic_args.add(state_tensor=_spec(name, tensor.dtype, tensor.shape))


def _client_phase(file: QueryFile) -> pb.ClientPhase:
    phase = pb.ClientPhase()
    query = phase.example_query_spec.example_queries.add()
    query.example_selector.collection_uri = file.collection
    for name, kind in (file.keys | file.sums).items():
        vector = query.output_vector_specs[name]
        vector.vector_name = name
        vector.data_type = vector.DataType.Value(_VECTOR_TYPES.get(kind, kind.upper()))
        routed = phase.federated_example_query.aggregations[name]
        routed.federated_compute_checkpoint_aggregation.SetInParent()
    return phase


def _group_by(file: QueryFile, parameters: _Parameters) -> pb.ServerAggregationConfig:
    privacy = file.privacy
    if privacy is None and any(file.bounds.values()):
        # Only the private intrinsic bounds a client. This epsilon turns its noise off.
        privacy = PrivacyTable(NO_NOISE, 0.5, MAX_ROWS, {})
    config = pb.ServerAggregationConfig(
        intrinsic_uri=intrinsics.PRIVATE_GROUP_BY if privacy else intrinsics.GROUP_BY
    )
    for name, kind in file.keys.items():
        config.intrinsic_args.add(input_tensor=_spec(name, TYPES[kind], (-1,)))
        config.output_tensors.append(_spec(name, TYPES[kind], (-1,)))
    if privacy:
        parameters.add(config, "epsilon", privacy.epsilon, "f8")
        parameters.add(config, "delta", privacy.delta, "f8")
        parameters.add(config, intrinsics.MAX_GROUPS, privacy.max_groups, "i8")
    if file.min_contributors:
        parameters.add(config, intrinsics.MINIMUM, file.min_contributors, "i8")
    if privacy and privacy.domain:
        # A key's own name may be a parameter's, or a number, or have a slash.
        labels = [f"key_{n}" for n in range(len(privacy.domain))]
        parameters.add(config, intrinsics.KEY_NAMES, [each.encode() for each in labels], object)
        for label, values in zip(labels, privacy.domain.values(), strict=True):
            parameters.add(config, label, values, values.dtype)

    for n, (name, kind) in enumerate(file.sums.items()):
        inner = config.inner_aggregations.add(
            intrinsic_uri=intrinsics.PRIVATE_SUM if privacy else intrinsics.SUM
        )
        wide = np.dtype(f"{TYPES[kind].kind}8")
        inner.intrinsic_args.add(input_tensor=_spec(name, TYPES[kind], (-1,)))
        inner.output_tensors.append(_spec(name, wide, (-1,)))
        bounds = file.bounds[name] or {"l1": sys.float_info.max}  # That intrinsic needs one.
        for place, bound in enumerate(BOUNDS if privacy else ()):
            parameters.add(
                inner, f"sum_{n}/{place}", bounds.get(bound, -1), "f8" if place else wide
            )
    return config


def _spec(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> tensors_pb2.TensorSpecProto:
    spec = tensors_pb2.TensorSpecProto(name=name, shape={"dim": [{"size": n} for n in shape]})
    spec.dtype = DTYPE_NUMBERS[dtype]  # type: ignore[assignment]
    return spec
