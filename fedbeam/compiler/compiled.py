"""The result of compiling a process or a query. This module needs no TFF."""

from typing import NamedTuple

from fedbeam.protos import plan_pb2
from fedbeam.storage import Location, open_folder

PLAN_FILE = "plan.pb"
CHECKPOINT_FILE = "initial.ckpt"


class CompiledPlan(NamedTuple):
    """A plan and its initial checkpoint."""

    plan: plan_pb2.Plan
    checkpoint: bytes

    def save(self, folder: Location) -> None:
        plan = self.plan.SerializeToString(deterministic=True)
        open_folder(folder).write_all({PLAN_FILE: plan, CHECKPOINT_FILE: self.checkpoint})
