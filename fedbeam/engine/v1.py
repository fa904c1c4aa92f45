"""Runs the V1 server phase. One session plays one role: a shard's, or the server's."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedbeam.checkpoints import Checkpoint, Tensors
from fedbeam.checkpoints.tensors import aligned_copy
from fedbeam.engine import v1_steps
from fedbeam.engine.graphs.select import Slices, build_slices
from fedbeam.engine.plan import Plan, Role
from fedbeam.protos import plan_pb2 as pb

if TYPE_CHECKING:
    from fedbeam.engine.graphs.runtime import GraphSession

# Only whether it is empty matters to a graph. A fixed one keeps replays exact.
_SESSION_TOKEN = "fedbeam"


class _Role:
    _role: Role

    def __init__(self, plan: Plan, session: "GraphSession") -> None:
        self._plan, self._phase, self._session = plan, plan.v1, session

    def read(self, variables: Sequence[str]) -> dict[str, np.ndarray]:
        fetches = list(map(self._plan.runner(self._role).variable_tensor, variables))
        return dict(zip(variables, self._session.run([], fetches=fetches), strict=True))

    def _run_each(self, ops: Sequence[str], feeds: Mapping[str, object]) -> None:
        for op in filter(None, ops):
            self._session.run([op], feeds)

    def _restore(self, op: pb.CheckpointOp, content: bytes) -> None:
        path = self._session.files.path("restored", content)
        self._run_each(v1_steps.restore_ops(op), {op.saver_def.filename_tensor_name: path})

    def _save(self, op: pb.CheckpointOp) -> bytes | None:
        feeds = {
            op.saver_def.filename_tensor_name: self._session.files.path("saved"),
            op.session_token_tensor_name: _SESSION_TOKEN,
        }
        self._run_each(v1_steps.save_ops(op), feeds)
        return self._session.files.take("saved")


class Shard(_Role):
    _role = "shard"

    def start(self) -> None:
        self._session.run([self._phase.phase_init_op])

    def add(self, update: Checkpoint) -> None:
        # Fed in place of the restore op, so that TensorFlow never parses an upload. Copied,
        # as a variable may keep what it is fed, and the next upload is read into the same memory.
        feeds = {
            restore.output: aligned_copy(update.tensor(restore.spec.name)[*restore.box, ...])
            for restore in self._plan.update_restores
        }
        before, restore, after, accumulate = v1_steps.accumulate_ops(self._phase)
        self._session.run([before])
        self._session.run([restore], feeds)
        self._run_each([after, accumulate], {})

    def write_partial(self, totals: Tensors) -> bytes:
        """`totals` has the side channels' sums, which the graph does not add itself."""
        op = self._phase.read_aggregated_update
        feeds = {
            op.side_channel_tensors[term.source.name].restore_name: totals[term.total.name]
            for term in self._plan.aggregation.terms
            if term.secure
        }
        self._run_each(v1_steps.restore_ops(op), feeds)
        return self._save(self._phase.write_intermediate_update) or b""


class Server(_Role):
    _role = "server"

    def start(self, savepoint: bytes) -> bytes | None:
        """Returns the client init."""
        self._restore(self._plan.message.server_savepoint, savepoint)
        self._session.run([self._phase.phase_init_op])
        return self._save(self._phase.write_client_init)

    def slices(self) -> Slices:
        has_token = self._phase.write_client_init.session_token_tensor_name
        return build_slices(self._session) if has_token else {}

    def merge(self, partial: bytes) -> None:
        self._restore(self._phase.read_intermediate_update, partial)
        self._session.run([self._phase.intermediate_aggregate_into_accumulators_op])

    def apply(self) -> tuple[bytes, Tensors]:
        """Returns the new savepoint and the metrics."""
        self._session.run([self._phase.apply_aggregrated_updates_op])
        names = self._plan.metrics
        values = self.read(list(dict.fromkeys(names.values())))
        savepoint = self._save(self._plan.message.server_savepoint) or b""
        return savepoint, {name: values[tensor] for name, tensor in names.items()}
