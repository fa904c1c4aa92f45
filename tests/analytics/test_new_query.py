"""Changing a run's query with `configure`."""

import pytest

import fedbeam
from fedbeam.compiler import compile_query
from fedbeam.errors import CheckpointError, UsageError
from tests.support.analytics import COUNTS, private, rows, start, upload, words


def compiled(folder, query):
    compile_query(query, folder)
    return folder / "plan.pb"


def test_a_recompiled_query_brings_its_epsilon(tmp_path, cli):
    run = start(tmp_path / "run", private(epsilon=8))
    plan = compiled(tmp_path / "new", private(epsilon=0.5))

    assert "epsilon = 0.5" in cli("configure", run, "--plan", plan).out
    assert not fedbeam.configure(run, plan=plan).changed
    upload(run, [words(a=1)])
    assert fedbeam.run_round(run).commit.spent.total.epsilon == pytest.approx(0.5, abs=0.01)


def test_new_bounds_domains_and_minimums_hold_from_the_next_round(tmp_path, cli):
    run = start(tmp_path / "run")
    queries = [
        private(2, epsilon=1e20, domain={"word": ["a", "é"]}),
        private(3, epsilon=1e20, domain={"word": ["a"]}),
        COUNTS | {"min_contributors": 2},
    ]
    for round, query in enumerate(queries, 1):
        plan, checkpoint = compile_query(query)
        fedbeam.configure(run, plan=plan, checkpoint=checkpoint)
        upload(run, [words(a=9), words(a=1), words(b=1)], round)
        fedbeam.run_round(run)

    results = [rows(run, round) for round in (1, 2, 3)]
    assert results == [[(b"a", 3), ("é".encode(), 0)], [(b"a", 4)], [(b"a", 10)]]
    assert "Rounds 1-3: the same, bit for bit" in cli("replay", run).out


def test_a_query_with_bounds_gains_noise_and_loses_it_only_with_yes(tmp_path, cli):
    bounded = COUNTS | {"sums": private()["sums"]}
    run = start(tmp_path / "run", bounded)

    assert fedbeam.configure(run, plan=compiled(tmp_path / "a", private())).config.task.noise
    assert "--yes" in cli("configure", run, "--plan", compiled(tmp_path / "b", bounded)).err


def test_a_query_without_its_own_checkpoint_is_refused(tmp_path):
    run, plan = start(tmp_path, private()), compile_query(private(epsilon=0.5)).plan

    with pytest.raises(UsageError, match="--checkpoint"):
        fedbeam.configure(run, plan=plan)
    with pytest.raises(CheckpointError, match="does not fit the plan"):
        fedbeam.configure(run, plan=plan, checkpoint=compile_query(COUNTS).checkpoint)
    with pytest.raises(UsageError, match="only with the --plan"):
        fedbeam.configure(run, checkpoint=b"")
    assert not fedbeam.configure(run).changes


def test_a_fork_at_a_new_query_says_where_the_old_result_is(tmp_path, cli):
    run, fork = start(tmp_path / "run"), tmp_path / "fork"
    upload(run, [words(a=1)])
    fedbeam.run_round(run)
    fedbeam.configure(run, plan=compiled(tmp_path / "new", COUNTS | {"keys": {"land": "string"}}))
    upload(run, [b"land,count\nde,1\n"], 2)
    fedbeam.run_round(run)
    assert cli("fork", run, fork, "--round", 2).status == 0

    assert "forked from" in cli("export", fork, "--out", tmp_path / "out.csv").err


def test_a_wrong_number_is_not_blamed_on_the_plans_builder(tmp_path, cli):
    run = start(tmp_path, private())

    error = cli("configure", run, "--set", "intermediate_state/0/epsilon=-2").err

    assert "epsilon is -2.0" in error and "--set" in error
