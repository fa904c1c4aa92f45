"""Runs the two graphs of the V2 server phase."""

from collections.abc import Callable

from fedbeam.checkpoints import Tensors
from fedbeam.engine.plan import Plan
from fedbeam.privacy.seeds import Seed


def prepare(plan: Plan, savepoint: bytes, seed: Seed) -> tuple[bytes | None, bytes | None]:
    """Returns the client init and the intermediate state, where the plan writes them."""
    if not plan.roles["prepare"][0].nodes:
        return None, None
    router = plan.v2.prepare_router
    with plan.runner("prepare").session(seed, len(savepoint)) as session:
        paths = {
            router.prepare_server_state_input_filepath_tensor_name: session.files.path(
                "in", savepoint
            ),
            router.prepare_output_filepath_tensor_name: session.files.path("client"),
            router.prepare_intermediate_state_output_filepath_tensor_name: session.files.path(
                "state"
            ),
        }
        session.run(plan.v2.tensorflow_spec_prepare.target_node_names, paths)
        return session.files.take("client"), session.files.take("state")


def result(
    plan: Plan, state: bytes | None, aggregate: Callable[[], bytes], seed: Seed, size: int = 0
) -> tuple[bytes, Tensors]:
    """Returns the new savepoint and the metrics.

    The aggregate, of about `size` bytes, is made on demand so that nothing else holds on to it.
    """
    if not plan.roles["server"][0].nodes:
        return aggregate(), {}
    router, metrics = plan.v2.result_router, plan.metrics
    with plan.runner("server").session(seed, max(size, len(state or b""))) as session:
        path = session.files.path
        paths = {
            router.result_intermediate_state_input_filepath_tensor_name: path("state", state),
            router.result_aggregate_result_input_filepath_tensor_name: path("in", aggregate()),
            router.result_server_state_output_filepath_tensor_name: path("out"),
        }
        # In one call: a second would draw other noise.
        targets = plan.v2.tensorflow_spec_result.target_node_names
        values = session.run(targets, paths, list(metrics.values()))
        return session.files.take("out") or b"", dict(zip(metrics, values, strict=True))
