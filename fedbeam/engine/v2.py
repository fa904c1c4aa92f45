"""Runs the two graphs of the V2 server phase."""

from fedbeam.checkpoints import Tensors
from fedbeam.engine.plan import Plan
from fedbeam.engine.seeds import Seed


def prepare(plan: Plan, savepoint: bytes, seed: Seed) -> tuple[bytes | None, bytes | None]:
    """Returns the client init and the intermediate state, where the plan writes them."""
    if not plan.roles["prepare"][0].nodes:
        return None, None
    router = plan.v2.prepare_router
    with plan.runner("prepare").session(seed) as session:
        paths = {
            router.prepare_server_state_input_filepath_tensor_name: session.path("in", savepoint),
            router.prepare_output_filepath_tensor_name: session.path("client"),
            router.prepare_intermediate_state_output_filepath_tensor_name: session.path("state"),
        }
        session.run(plan.v2.tensorflow_spec_prepare.target_node_names, paths)
        return session.take_file("client"), session.take_file("state")


def result(plan: Plan, state: bytes | None, aggregate: bytes, seed: Seed) -> tuple[bytes, Tensors]:
    """Returns the new savepoint and the metrics."""
    if not plan.roles["server"][0].nodes:
        return aggregate, {}
    router, metrics = plan.v2.result_router, plan.metrics
    with plan.runner("server").session(seed) as session:
        paths = {
            router.result_intermediate_state_input_filepath_tensor_name: session.path(
                "state", state
            ),
            router.result_aggregate_result_input_filepath_tensor_name: session.path(
                "in", aggregate
            ),
            router.result_server_state_output_filepath_tensor_name: session.path("out"),
        }
        # In one call: a second would draw other noise.
        targets = plan.v2.tensorflow_spec_result.target_node_names
        values = session.run(targets, paths, list(metrics.values()))
        return session.take_file("out") or b"", dict(zip(metrics, values, strict=True))
