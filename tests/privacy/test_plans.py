"""The total of a plan, which is read from its state, and how it is shown."""

import json
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import fedbeam
from fedbeam import checkpoints
from fedbeam.errors import UsageError
from fedbeam.protos import plan_pb2
from fedbeam.protos.graphs_pb2 import GraphDef
from fedbeam.reporting.tensorboard import EventFiles
from fedbeam.runs.run import Run
from fedbeam.steps.init import import_savepoint
from tests.support.corpus import CORPUS, Case
from tests.support.privacy import NoisyRun, exact_epsilon, total

ADAPTIVE = Case("dp_noise-v2")
STDDEV = "server/aggregator/inner_agg/query_state/numerator_state/sum_state/stddev"


def assert_spent(run, multiplier, rounds):
    exact = exact_epsilon(multiplier, rounds)
    assert exact <= total(run).epsilon <= 1.005 * exact


@pytest.mark.parametrize("name", ["dp_noise-v1", "dp_noise-v2"])
def test_an_adaptive_plan_spends_for_its_sum_and_its_quantile(name, tmp_path):
    run = Case(name).train(tmp_path, 2, max_epsilon=exact_epsilon(0.3, 2.5))

    assert_spent(run, 0.3, 2)
    uncovered = {name.rpartition("/")[2] for name in total(run).not_covered}
    assert {"loss", "num_examples", "zeroed_count", "current_estimate"} <= uncovered
    assert "clip" not in uncovered
    with pytest.raises(fedbeam.BudgetError):
        fedbeam.run_round(run)


@pytest.mark.parametrize(
    ("name", "why"), [("dp_noise0-v1", "multiplier is 0"), ("fedavg_momentum-v2", "no noise")]
)
def test_a_budget_is_refused_where_no_bound_holds(name, why, tmp_path):
    with pytest.raises(UsageError, match=why):
        Case(name).init(tmp_path, max_epsilon=5)


def test_an_unknown_event_gives_a_reason_and_no_number(tmp_path, cli):
    state = dict(checkpoints.decode((ADAPTIVE.folder / "initial.ckpt").read_bytes()))
    kind = "server/aggregator/inner_agg/dp_event/class_name"
    state[kind] = state[kind].copy()
    state[kind][()] = b"UnsupportedDpEvent"
    run = ADAPTIVE.init(tmp_path, checkpoint=checkpoints.encode(state))

    assert json.loads(cli("status", run, "--json").out)["privacy"]["epsilon"] is None
    assert "UnsupportedDpEvent" in cli("status", run).out


def test_noise_that_is_set_in_the_state_is_accounted_for(tmp_path):
    run = ADAPTIVE.init(tmp_path)
    with pytest.raises(UsageError, match="--yes"):
        fedbeam.configure(run, set={STDDEV: 0})

    fedbeam.configure(run, set={STDDEV: 0.01})
    ADAPTIVE.upload(run, 1)
    fedbeam.run_round(run)

    assert_spent(run, (0.1**-2 + 0.5**-2) ** -0.5, 1)


def test_a_count_far_from_the_plans_divisor_is_a_concern(tmp_path):
    run = ADAPTIVE.train(tmp_path, 1)
    ADAPTIVE.upload(run, 2)
    clients = sorted(path.name for path in ADAPTIVE.updates(1).iterdir())
    fedbeam.run_round(run, exclude=clients[2:])

    [concern] = [each for each in fedbeam.status(run).concerns if "divisor" in each.text]
    assert concern.round == 2
    assert "2 clients by its fixed divisor 5" in concern.text


def test_check_shows_what_a_run_would_spend(cli):
    plan, budget = ADAPTIVE.folder / "plan.pb", exact_epsilon(0.3, 7.5)

    found = json.loads(cli("check", plan, "--max-epsilon", budget, "--json").out)

    assert found["privacy"]["rounds_left"] == 7
    assert found["spent_after"]["10"][0] == pytest.approx(exact_epsilon(0.3, 10), rel=0.005)
    assert "after 100 rounds" in cli("check", plan).out


def test_a_run_of_format_1_gets_its_total_even_after_expiry(tmp_path):
    with tarfile.open(CORPUS.parent / "format-1-runs.tar.xz") as archive:
        members = [each for each in archive if each.name.startswith("noisy-v2/")]
        archive.extractall(tmp_path, members, filter="data")
    run = tmp_path / "noisy-v2"
    rounds = fedbeam.status(run).round
    fedbeam.expire(run, 0, 1, yes=True)
    assert_spent(run, 0.3, rounds)

    ADAPTIVE.upload(run, rounds + 1)
    fedbeam.run_round(run)
    assert_spent(run, 0.3, rounds + 1)


def test_every_view_shows_the_total_and_status_needs_no_accountant(tmp_path, cli):
    run = NoisyRun(tmp_path / "run", max_epsilon=exact_epsilon(2, 3.5))
    run.idle_round()
    cli("report", run, "--out", tmp_path / "report.html")
    EventFiles(run.folder, tmp_path / "events").update()
    script = "import sys, fedbeam.cli as c; c.run(sys.argv[1:]); print(*sys.modules)"
    said = subprocess.check_output([sys.executable, "-c", script, "status", str(run)], text=True)

    assert not {"dp_accounting", "numpy"} & set(said.split())
    for text in (said, (tmp_path / "report.html").read_text()):
        assert "epsilon 2.255 at delta 1e-06; 2 rounds left" in text
    [events] = (tmp_path / "events").iterdir()
    assert b"fedbeam/epsilon" in events.read_bytes()


def test_a_seed_that_the_plan_fixes_gives_no_bound(tmp_path):
    plan = plan_pb2.Plan.FromString((ADAPTIVE.folder / "plan.pb").read_bytes())
    graph = GraphDef.FromString(plan.server_graph_result_bytes.value)
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        for node in (node for node in nodes if node.op == "RandomStandardNormal"):
            node.attr["seed"].i = 7
    plan.server_graph_result_bytes.value = graph.SerializeToString()

    with pytest.raises(UsageError, match="fixes the seed"):
        ADAPTIVE.init(tmp_path, plan=plan, max_epsilon=100)


def test_a_round_that_costs_more_than_was_foreseen_is_stopped_before_its_commit(tmp_path):
    run = ADAPTIVE.init(tmp_path, max_epsilon=30)
    state = dict(checkpoints.decode((ADAPTIVE.folder / "initial.ckpt").read_bytes()))
    import_savepoint(Run.open(run), checkpoints.encode(state | {STDDEV: np.float32(0.004)}))
    ADAPTIVE.upload(run, 1)

    with pytest.raises(fedbeam.BudgetError):
        fedbeam.run_round(run)
    assert not (run / "rounds/000001").exists()
