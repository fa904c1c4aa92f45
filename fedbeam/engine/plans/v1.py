"""The V1 server phase: one graph, which a session runs in the role of a shard or of the server."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedbeam import checkpoints
from fedbeam.checkpoints import Tensors, TensorSpec
from fedbeam.checkpoints.tensors import aligned_copy, newly_non_finite
from fedbeam.compression import Buffer
from fedbeam.engine.aggregation import Accumulator, Aggregation, SecureSum
from fedbeam.engine.aggregators import Aggregate
from fedbeam.engine.graphs.flatten import Call, FlatGraph, flatten
from fedbeam.engine.graphs.graph import Graph, Restore, find_restores, variable_spec
from fedbeam.engine.graphs.noise import find_noise
from fedbeam.engine.graphs.select import SERVE_SLICES
from fedbeam.engine.graphs.tracing import Constant, Given, Held, Influence, Sum, Symbol, Trace
from fedbeam.engine.plans.base import Finalize, Plan, Role, Roles
from fedbeam.engine.server_step import StartingState, State
from fedbeam.errors import PlanError, SumOverflowError
from fedbeam.formats.update import Update
from fedbeam.privacy.seeds import Seed
from fedbeam.protos import plan_pb2 as pb
from fedbeam.protos.graphs_pb2 import GraphDef

if TYPE_CHECKING:
    from fedbeam.engine.graphs.runtime import GraphSession

# A graph only asks whether the token is empty, and a fixed one keeps replays exact.
_SESSION_TOKEN = "fedbeam"
# The placeholders of a flattened graph.
_FLAT_FEEDS = [f"fedbeam_{name}" for name in ("token", "state", "totals", "output", "unused")]
_TOKEN_FEED, _STATE_FILE, _TOTALS_FILE, _OUTPUT_FILE, _UNUSED_FILE = _FLAT_FEEDS


class V1Plan(Plan):
    """A plan whose aggregation is a part of its graph."""

    phase = "v1"
    fast_reason = "every accumulator is a plain sum"

    def _prepare(self, savepoint: bytes, seed: Seed) -> State:
        if flat := self._flat_prepare:
            return State(savepoint, flat.run(seed, {_STATE_FILE: savepoint})[0])
        with self.runner("prepare").session(seed, len(savepoint)) as session:
            prepare = _Session(self, "prepare", session)
            state, drawn = prepare.prepare(savepoint), prepare.read(self._drawn)
        return (
            dataclasses.replace(state, intermediate=checkpoints.encode(drawn)) if drawn else state
        )

    def _apply(
        self, state: StartingState, aggregate: Aggregate, seed: Seed
    ) -> tuple[bytes, Tensors]:
        files: dict[str, Buffer] = {}
        if self.analysis.merge_is_plain_sum:  # Then our totals can stand for all the partials.
            files[_TOTALS_FILE] = checkpoints.encode(aggregate.totals)
        aggregate.totals.clear()
        files[_STATE_FILE] = state.savepoint
        if flat := self._flat_server:
            savepoint, values = flat.run(seed, files)
            return savepoint or b"", {name: values[each] for name, each in self.metrics.items()}
        size = max(self.aggregation.update_bytes, len(files[_STATE_FILE]))
        with self.runner("server").session(seed, size) as session:
            server = _Session(self, "server", session)
            server.start(files.pop(_STATE_FILE))
            if drawn := state.intermediate:  # These replace the values that `start` has drawn.
                session.write(checkpoints.decode(drawn))
            partials: Iterable[Buffer] = map(self._keep_modular_sums_in_range, aggregate.partials)
            if _TOTALS_FILE in files:
                partials = [files[_TOTALS_FILE]]
            return server.finalize(partials, self.analysis.merge_variables)

    def warm_up(self) -> None:
        if not self._flat_server:
            super().warm_up()

    @functools.cached_property
    def _drawn(self) -> list[str]:
        """The variables that are drawn at random for the client init, and read again later."""
        if not (self.noise.secret or self.noise.unseedable):
            return []
        graph, ops = self.roles["server"][0], self.ops
        early = _save_ops(ops.write_client_init)
        noise = find_noise(graph, early)
        if not (noise.secret or noise.unseedable):
            return []
        late = [*_merge_ops(ops), ops.apply_aggregrated_updates_op, *self.metrics.values()]
        late += _save_ops(self.message.server_savepoint)
        used = {node.name for node in graph.dependencies(late) if node.op == "VarHandleOp"}
        return sorted(used & Trace(graph, early).variables.keys())

    def _writable(self, role: Role) -> list[str]:
        return self._drawn if role == "server" else []

    @functools.cached_property
    def _flat_prepare(self) -> "_OneCall | None":
        return self._one_call(_calls(_save_ops, self.ops.write_client_init, _OUTPUT_FILE))

    @functools.cached_property
    def _flat_server(self) -> "_OneCall | None":
        if not self.analysis.merge_is_plain_sum:
            return None
        ops, metrics = self.ops, list(self.metrics.values())
        before, _, after = _calls(_save_ops, ops.write_client_init, _UNUSED_FILE)
        calls = [before, after, *_calls(_restore_ops, ops.read_intermediate_update, _TOTALS_FILE)]
        calls += [Call([ops.intermediate_aggregate_into_accumulators_op])]
        calls += [Call([ops.apply_aggregrated_updates_op]), Call([], fetches=metrics)]
        return self._one_call(
            calls + _calls(_save_ops, self.message.server_savepoint, _OUTPUT_FILE)
        )

    def _one_call(self, calls: list[Call]) -> "_OneCall | None":
        """Joins restoring the savepoint and these calls into one call, if the graph allows it."""
        graph = self.roles["server"][0]
        if self._drawn or SERVE_SLICES in graph.ops:
            return None
        start = _calls(_restore_ops, self.message.server_savepoint, _STATE_FILE)
        flat = flatten(graph, [*start, Call([self.ops.phase_init_op]), *calls], _FLAT_FEEDS)
        return _OneCall(flat, self.onednn) if flat else None

    @contextlib.contextmanager
    def in_memory(self, savepoint: bytes, seed: Seed) -> Iterator[tuple[State, Finalize]]:
        with self.runner("server").session(seed) as session:
            server = _Session(self, "server", session)
            yield server.prepare(savepoint), lambda partial: server.finalize([partial])[0]

    @contextlib.contextmanager
    def shard_session(self, seed: Seed) -> Iterator["ShardSession"]:
        """Yields a session whose accumulators are at their start."""
        with self.runner("shard").session(seed, self.aggregation.update_bytes) as session:
            session.run([self.ops.phase_init_op])
            yield ShardSession(self, "shard", session)

    @property
    def ops(self) -> pb.ServerPhase:
        return self.message.phase[0].server_phase

    @property
    def metrics(self) -> dict[str, str]:
        return {metric.stat_name: metric.variable_name for metric in self.ops.metrics}

    @functools.cached_property
    def analysis(self) -> "_Analysis":
        return _Analysis(self.roles["shard"][0], self.ops)

    def _analyse(self) -> Aggregation:
        return self.analysis.aggregation

    def server_influence(self) -> Influence:
        savepoint, ops = self.message.server_savepoint, self.ops
        start = [*_restore_ops(savepoint), ops.phase_init_op, *_merge_ops(ops)]
        end = [[ops.apply_aggregrated_updates_op, *self.metrics.values()], _save_ops(savepoint)]
        return Influence(self.roles["server"][0], [*([op] for op in start), *end])

    def _graph_totals(self) -> tuple[dict[str, TensorSpec], dict[str, str]]:
        graph, analysis, sources, variables = self.roles["shard"][0], self.analysis, {}, {}
        ops = [*_accumulate_ops(self.ops), *_partial_ops(self.ops)] if analysis.held else []
        shard = Influence(graph, ([op] for op in ops))
        for total, variable in analysis.held.items():
            made_of = [analysis.aggregation.inputs[name] for name in shard.sources([total])]
            if len(made_of) == 1 and variable_spec(graph.node(variable)).admits(made_of[0]):
                sources[total] = made_of[0]
            elif made_of and variable in analysis.shard_variables:
                variables[total] = variable
        return sources, variables

    def _savepoint_readers(self) -> Iterable[str]:
        return [self.message.server_savepoint.saver_def.restore_op_name]

    def _find_roles(self) -> Roles:
        ops, savepoint = self.ops, self.message.server_savepoint
        graph = Graph(GraphDef.FromString(self.message.server_graph_bytes.value))
        for node in graph.dependencies([ops.read_update.before_restore_op]):
            if node.op == "MergeAppendedSlices":  # Our reader has joined an upload's chunks.
                node.op = "NoOp"
                del node.input[0]
        channels = ops.read_aggregated_update.side_channel_tensors.values()
        shard = [ops.phase_init_op, *_accumulate_ops(ops), *_partial_ops(ops)]
        shard += [*_feeds(ops.write_intermediate_update), *(c.restore_name for c in channels)]
        prepare = [*_restore_ops(savepoint), ops.phase_init_op, *_save_ops(ops.write_client_init)]
        prepare += [*_feeds(savepoint), *_feeds(ops.write_client_init)]
        server = [*prepare, *_merge_ops(ops), *_feeds(ops.read_intermediate_update)]
        server += [ops.apply_aggregrated_updates_op, *self.metrics.values(), *_save_ops(savepoint)]
        return {"prepare": (graph, prepare), "shard": (graph, shard), "server": (graph, server)}

    def _keep_modular_sums_in_range(self, partial: Buffer) -> Buffer:
        """Returns the partial with one modulus taken off each total that the merge could overflow.

        The graph adds before it reduces, which overflows if the modulus is over half the range.
        """
        moduli = {
            each.total: each.secure.modulus
            for each in self.aggregation.accumulators
            if each.secure and each.secure.modulus and each.total.dtype.kind == "i"
            if 2 * (each.secure.modulus - 1) > np.iinfo(each.total.dtype).max >= each.secure.modulus
        }
        if not moduli:
            return partial
        tensors = checkpoints.decode(partial)
        for total, modulus in moduli.items():
            tensors[total.name] = (tensors[total.name] - (modulus - 1) - 1).astype(total.dtype)
        return checkpoints.encode(tensors)


class _OneCall:
    """Runs `prepare` or `apply` as the one call that `flatten` made of it."""

    def __init__(self, flat: FlatGraph, onednn: bool) -> None:
        from fedbeam.engine.graphs.runtime import GraphRunner

        self._flat = flat
        roots = [flat.target, *_FLAT_FEEDS, *flat.fetches.values()]
        self._runner = GraphRunner(flat.graph, roots, onednn)

    def run(self, seed: Seed, files: dict[str, Buffer]) -> tuple[bytes | None, Tensors]:
        """Returns the file that is written, and the fetches. It empties `files`."""
        flat, tensors = self._flat, list(dict.fromkeys(self._flat.fetches.values()))
        (written, _), fetched = self._runner.run_once(
            seed,
            [flat.target],
            files,
            [_OUTPUT_FILE, _UNUSED_FILE],
            {_TOKEN_FEED: _SESSION_TOKEN},
            tensors,
        )
        values = dict(zip(tensors, fetched, strict=True))
        return written, {name: values[tensor] for name, tensor in flat.fetches.items()}


class _Session:
    """Runs the plan's ops in one role."""

    def __init__(self, plan: V1Plan, role: Role, session: "GraphSession") -> None:
        self._plan, self._role, self._session = plan, role, session

    def start(self, savepoint: Buffer) -> bytes | None:
        """Restores the savepoint, and returns the client init."""
        self.restore(self._plan.message.server_savepoint, savepoint)
        self._session.run([self._plan.ops.phase_init_op])
        return self.save(self._plan.ops.write_client_init)

    def prepare(self, savepoint: bytes) -> State:
        client_init = self.start(savepoint)
        has_token = self._plan.ops.write_client_init.session_token_tensor_name
        return State(savepoint, client_init, self._session.build_slices() if has_token else {})

    def finalize(
        self, partials: Iterable[Buffer], watched: Sequence[str] = ()
    ) -> tuple[bytes, Tensors]:
        """Merges and applies the partials. Raises if that makes a watched variable overflow."""
        ops, metrics, start = self._plan.ops, self._plan.metrics, self.read(watched)
        for partial in partials:
            self.restore(ops.read_intermediate_update, partial)
            self._session.run([ops.intermediate_aggregate_into_accumulators_op])
        if diverged := newly_non_finite(start, self.read(watched)):
            raise SumOverflowError("A sum overflows.", tuple(diverged))
        self._session.run([ops.apply_aggregrated_updates_op])
        values = self.read(list(dict.fromkeys(metrics.values())))
        savepoint = self.save(self._plan.message.server_savepoint) or b""
        return savepoint, {name: values[tensor] for name, tensor in metrics.items()}

    def read(self, variables: Sequence[str]) -> dict[str, np.ndarray]:
        fetches = list(map(self._plan.runner(self._role).variable_tensor, variables))
        return dict(zip(variables, self._session.run([], fetches=fetches), strict=True))

    def restore(self, op: pb.CheckpointOp, content: Buffer) -> None:
        path = self._session.files.path("restored", content)
        self._run_each(_restore_ops(op), {op.saver_def.filename_tensor_name: path})

    def save(self, op: pb.CheckpointOp) -> bytes | None:
        values = (self._session.files.path("saved"), _SESSION_TOKEN)
        self._run_each(_save_ops(op), dict(zip(_feeds(op), values, strict=True)))
        return self._session.files.take("saved")

    def _run_each(self, ops: Sequence[str], feeds: Mapping[str, object]) -> None:
        for op in filter(None, ops):
            self._session.run([op], feeds)


class ShardSession(_Session):
    """Adds updates with the plan's graph."""

    def add(self, update: Update) -> None:
        # Fed in place of the restore op, so that TensorFlow never parses an upload. Copied,
        # as a variable may keep what it is fed, and the next upload is read into the same memory.
        feeds = {
            restore.output: aligned_copy(update.tensor(restore.spec.name)[*restore.box, ...])
            for restore in self._plan.analysis.restores
        }
        before, restore, after, accumulate = _accumulate_ops(self._plan.ops)
        self._session.run([before])
        self._session.run([restore], feeds)
        self._run_each([after, accumulate], {})

    def read_accumulators(self) -> dict[str, np.ndarray]:
        """Returns the float accumulators that are no plain sums."""
        return self.read(self._plan.analysis.shard_variables)

    def write_partial(self, totals: Tensors) -> bytes:
        """Returns the partial. `totals` has the secure sums, which the graph does not add."""
        op = self._plan.ops.read_aggregated_update
        feeds = {
            op.side_channel_tensors[each.source.name].restore_name: totals[each.total.name]
            for each in self._plan.aggregation.accumulators
            if each.secure
        }
        self._run_each(_restore_ops(op), feeds)
        return self.save(self._plan.ops.write_intermediate_update) or b""


class _Analysis:
    """Finds the plain sums in a V1 graph, by running its ops on symbols."""

    def __init__(self, graph: Graph, ops: pb.ServerPhase) -> None:
        update_readers = graph.dependencies([ops.read_update.saver_def.restore_op_name])
        self.restores: list[Restore] = find_restores(graph, update_readers)
        channels = ops.read_aggregated_update.side_channel_tensors
        if not self.restores and not channels:
            raise PlanError("its V1 phase restores no tensors from an update")
        if not ops.write_intermediate_update.saver_def.save_tensor_name:
            raise PlanError(
                "its V1 phase has no write_intermediate_update, so shards cannot be merged"
            )
        inputs = {restore.spec.name: restore.spec for restore in self.restores}
        started, added = Trace(graph, [ops.phase_init_op]), Trace(graph, _accumulate_ops(ops))
        fed = {channel.restore_name: name for name, channel in channels.items()}
        written, merged = Trace(graph, _partial_ops(ops), fed), Trace(graph, _merge_ops(ops))
        merged_into = {_addend(v, symbol): v for v, symbol in merged.variables.items()}

        sums, plain, others = [], set(), []
        for name, symbol in written.saved.items():
            if isinstance(symbol, Given) and symbol.name in channels:
                sums.append(_secure_sum(symbol.name, channels[symbol.name].secure_aggregand, name))
                inputs[symbol.name] = sums[-1].source
                continue
            variable = symbol.variable if isinstance(symbol, Held) else ""
            source = inputs.get(_addend(variable, added.variables.get(variable)))
            start = started.variables.get(variable)
            if (
                name in merged_into
                and source is not None
                and source.dtype.kind in "iufc"
                and isinstance(start, Constant)
                and (start.value.dtype, start.value.shape) == (source.dtype, source.shape)
            ):
                total = dataclasses.replace(source, name=name)
                sums.append(Accumulator("sum", source, total, start.value))
                plain |= {variable, merged_into[name]}
            else:
                others.append(name)
        if lost := set(channels) - set(inputs):
            raise PlanError(f"its side channel {min(lost)} does not go into the partial unchanged")

        def other_variables(trace: Trace) -> list[str]:
            changed = (v for v, symbol in trace.variables.items() if not isinstance(symbol, Given))
            return [variable for variable in changed if variable not in plain]

        def floats(variables: list[str]) -> list[str]:
            return [v for v in variables if variable_spec(graph.node(v)).dtype.kind in "fc"]

        reason = _graph_reason(others, added.other_ops | written.other_ops, bool(sums))
        self.aggregation = Aggregation(inputs, tuple(sums), reason)
        saved = ((name, written.saved[name]) for name in others)
        self.held = {name: symbol.variable for name, symbol in saved if isinstance(symbol, Held)}
        """For each total that is no plain sum, its variable."""
        self.shard_variables = floats(other_variables(added))
        """The float variables that adding an update changes, apart from the plain sums."""
        self.merge_variables = floats(other_variables(merged))
        """The same for merging a partial."""
        starts = [started.variables.get(merged_into.get(each.total.name, "")) for each in sums]
        self.merge_is_plain_sum = not (
            reason or channels or merged.other_ops or other_variables(merged)
        ) and all(isinstance(start, Constant) and not start.value.any() for start in starts)
        """Whether the graph's merge only adds the partials up, starting from zero."""


def _addend(variable: str, symbol: Symbol) -> str:
    """Returns the name of the restored tensor that is added to the variable, or "" if none is."""
    if isinstance(symbol, Sum) and Held(variable) in symbol.operands:
        for operand in symbol.operands:
            if isinstance(operand, Given):
                return operand.name
    return ""


def _secure_sum(name: str, aggregand: pb.SideChannel.SecureAggregand, total: str) -> Accumulator:
    spec = TensorSpec.from_proto(name, aggregand.dtype, None)
    spec = dataclasses.replace(spec, shape=tuple(d.size for d in aggregand.dimension))
    match aggregand.WhichOneof("modulus_scheme"):
        case "quantized_input_bitwidth":
            secure = SecureSum("bit width", aggregand.quantized_input_bitwidth)
        case "modulus_times_shard_size":
            secure = SecureSum("maximum input", aggregand.modulus_times_shard_size.base_modulus - 1)
        case "fixed_modulus":
            secure = SecureSum("modulus", aggregand.fixed_modulus.modulus)
        case _:
            raise PlanError(f"its side channel {name} has no bit width, maximum or modulus")
    return Accumulator.of("sum", spec, dataclasses.replace(spec, name=total), secure=secure)


def _graph_reason(others: list[str], ops: Iterable[str], has_sums: bool) -> str | None:
    reasons = []
    if others:
        more = f" and {len(others) - 1} more are" if others[1:] else " is"
        reasons.append(f"{others[0]}{more} no plain sum")
    if ops:
        reasons.append(f"a shard runs {', '.join(sorted(ops))}")
    return "; ".join(reasons) or (None if has_sums else "a shard saves no plain sum")


def _restore_ops(op: pb.CheckpointOp) -> list[str]:
    return [op.before_restore_op, op.saver_def.restore_op_name, op.after_restore_op]


def _save_ops(op: pb.CheckpointOp) -> list[str]:
    return [op.before_save_op, op.saver_def.save_tensor_name, op.after_save_op]


def _feeds(op: pb.CheckpointOp) -> list[str]:
    return [op.saver_def.filename_tensor_name, op.session_token_tensor_name]


def _calls(
    steps: Callable[[pb.CheckpointOp], list[str]], op: pb.CheckpointOp, file: str
) -> list[Call]:
    feeds = dict(zip(_feeds(op), (file, _TOKEN_FEED), strict=True))
    if steps is _restore_ops:  # Only a save is given the token.
        del feeds[op.session_token_tensor_name]
    return [Call([step], feeds) for step in steps(op)]


def _accumulate_ops(ops: pb.ServerPhase) -> list[str]:
    return [*_restore_ops(ops.read_update), ops.aggregate_into_accumulators_op]


def _partial_ops(ops: pb.ServerPhase) -> list[str]:
    return [*_restore_ops(ops.read_aggregated_update), *_save_ops(ops.write_intermediate_update)]


def _merge_ops(ops: pb.ServerPhase) -> list[str]:
    merge = ops.intermediate_aggregate_into_accumulators_op
    return [*_restore_ops(ops.read_intermediate_update), merge]
