"""Makes a client's upload from its examples, for the device and for simulated clients alike."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError

from fedbeam import checkpoints
from fedbeam.errors import UsageError
from fedbeam.protos import ClientOnlyPlan
from fedbeam.runs.run import NO_QUERY_CLIENT

if TYPE_CHECKING:
    from fedbeam.clients.graphs.runner import Update

EVERY_COLLECTION = ""
"""Stands for each collection URI that has no examples of its own."""


class PlanTrainer:
    """Runs a plan's client graph. Keep one for many clients, and share it between threads.

    Args:
        client_plan: A serialized ClientOnlyPlan.
        phase: The server's phase, "v1" or "v2", which the client plan does not name.
    """

    def __init__(self, client_plan: bytes, phase: str) -> None:
        with contextlib.suppress(DecodeError):  # The runner says what is wrong with those.
            if ClientOnlyPlan.FromString(client_plan).phase.HasField("example_query_spec"):
                raise UsageError(NO_QUERY_CLIENT)
        from fedbeam.clients.graphs.runner import ClientRunner  # Loads TensorFlow.

        self._runner = ClientRunner(client_plan)
        self.collections = self._runner.collections
        plan = ClientOnlyPlan.FromString(client_plan).phase
        self.secure_inputs = [output.name for output in plan.tensorflow_spec.output_tensor_specs]
        self._has_checkpoint = bool(plan.federated_compute.output_filepath_tensor_name)
        # V1 knows a secure tensor by the name of the graph's output, and V2 by that of its node.
        self._dropped_suffix = ":0" if phase == "v2" else ""

    def train(
        self,
        examples: Mapping[str, Sequence[bytes]],
        client_init: bytes | None,
        slices: Callable[[str, int], bytes],
        missing: Callable[[str], Sequence[bytes]] = lambda uri: [],
    ) -> "Update":
        """Returns one client's update.

        Args:
            examples: The serialized examples of each collection URI, or of EVERY_COLLECTION.
            slices: Gives the slice of a served-at id and a key.
            missing: Gives the examples of any other collection, or raises.

        Raises:
            GraphError: The graph fails on the examples.
        """

        def collection(uri: str) -> Sequence[bytes]:
            found = examples.get(uri, examples.get(EVERY_COLLECTION))
            return missing(uri) if found is None else found

        return self._runner.run(collection, client_init or None, slices)

    def encode(self, update: "Update") -> bytes:
        """Returns the upload of a whole update, with any secure inputs in the clear."""
        secure = {name.removesuffix(self._dropped_suffix): t for name, t in update.secure.items()}
        return checkpoints.encode({**update.plain, **secure})

    def encode_plain(self, update: "Update") -> bytes | None:
        """Returns the upload that goes beside the masked inputs, if the plan has one."""
        return checkpoints.encode(update.plain) if self._has_checkpoint else None
