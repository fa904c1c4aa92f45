import json

import numpy as np
import pytest

import fedbeam
from tests.support.corpus import NAMES, Case, read_tensors, savepoint_path

NOISY = "noisy_tensors_round_1_std_over_30_runs"
RUNS = [(name, phase) for name in NAMES for phase in Case(name).facts["phases"]]


def assert_client_files(case, run, round, corpus_round):
    got, want = run / "clients" / f"{round:06d}", case.folder / f"round-{corpus_round}"
    expected = {
        str(path.relative_to(want)).removesuffix(".ckpt"): path
        for path in [*want.glob("client_init.ckpt"), *want.glob("slices/*/*")]
    }
    published = {
        str(path.relative_to(got)).removesuffix(".ckpt"): path
        for path in got.rglob("*")
        if path.is_file()
    }
    assert published.keys() == expected.keys()
    for name, path in expected.items():
        case.assert_close(read_tensors(published[name]), read_tensors(path))


def assert_round(case, run, round, corpus_round):
    want = case.folder / f"round-{corpus_round}"
    noisy = case.facts.get(NOISY, {})
    got, expected = read_tensors(savepoint_path(run, round)), read_tensors(want / "savepoint.ckpt")
    case.assert_close(got, expected, skip=noisy)
    for name, spread in noisy.items():
        # The quantile estimates are clamped, which narrows their recorded spread.
        assert np.abs(got[name] - expected[name]).max() < (12 if "weights" in name else 30) * spread
    case.assert_close(
        json.loads(savepoint_path(run, round).with_name("metrics.json").read_text()),
        json.loads((want / "metrics.json").read_text()),
        skip=[name.replace("metrics/", "server/", 1) for name in noisy],
    )


@pytest.mark.parametrize(("name", "phase"), RUNS)
@pytest.mark.parametrize("shard_size", [None, 2])
def test_three_rounds_give_the_expected_files(name, phase, shard_size, tmp_path):
    case, run = Case(name), tmp_path / "run"
    case.init(run, phase=phase, shard_size=shard_size)
    for corpus_round in (1, 2, 3):
        round = corpus_round
        if NOISY in case.facts and corpus_round > 1:  # Go on from the corpus's own draw.
            before = case.folder / f"round-{corpus_round - 1}" / "savepoint.ckpt"
            run, round = case.init(tmp_path / f"run-{round}", checkpoint=before), 1
        assert_client_files(case, run, round, corpus_round)

        result = fedbeam.run_round(run, round, case.updates(corpus_round))

        assert result.accepted == case.facts["clients_per_round"][corpus_round - 1]
        assert_round(case, run, round, corpus_round)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_every_case_replays_after_a_move_with_other_workers(name, tmp_path):
    run = Case(name).train(tmp_path / "run", shard_size=2).rename(tmp_path / "moved")

    result = fedbeam.replay(run, options=["--direct_num_workers=2"])

    assert [(each.round, each.status) for each in result.rounds] == [
        (1, "same"),
        (2, "same"),
        (3, "same"),
    ]
