"""Every case, against what TensorFlow Federated's aggregation core computed for it."""

import json
import math

import numpy as np
import pytest

import fedbeam
from fedbeam import checkpoints
from fedbeam.engine.plans import open_plan
from fedbeam.privacy.calibration import Bounds, calibrate
from fedbeam.reporting.results import load_result
from tests.support.analytics import CASES, NAMES, expected, start_case

CALIBRATIONS = json.loads((CASES / "dp_calibration.json").read_text())
WITH_PREPARE = [name for name in NAMES if (CASES / name / "plan_with_prepare.pb").exists()]


def array(tensor):
    values = tensor["values"]
    if tensor["dtype"] == "string":
        values = [v.encode() if isinstance(v, str) else bytes.fromhex(v["hex"]) for v in values]
    dtype = object if tensor["dtype"] == "string" else tensor["dtype"]
    return np.array(values, dtype).reshape(tensor["shape"])


def agree(got, want, close):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    if got.dtype.kind != "f":
        return got.tolist() == want.tolist()
    if close:
        return np.allclose(got, want, 1e-6 if got.dtype == "f4" else 1e-12, 0, equal_nan=True)
    return repr(got.tolist()) == repr(want.tolist())


def assert_case(run, name, plan, **settings):
    want = expected(name)
    start_case(run, name, plan, 1e20 if want["compare"] == "noisy" else None, **settings)
    done, got = fedbeam.run_round(run), load_result(run)

    assert done.accepted == want["accepted"]
    assert {f"{client}.fcv1" for client in done.rejected} == set(want["rejected"])
    answers = want.get("any_of") or [want.get("tensors") or want["noiseless"]]
    if name == "group_min_contributors_rows":  # The reference counts rows, not clients.
        answers = [
            {n: t | {"shape": [1], "values": t["values"][1:]} for n, t in answers[0].items()}
        ]
    assert any(
        got.keys() == answer.keys()
        and all(agree(got[n], array(answer[n]), want["compare"] == "close") for n in got)
        for answer in answers
    ), got


def test_there_are_29_cases_and_23_calibrations():
    assert (len(NAMES), len(CALIBRATIONS)) == (29, 23)


@pytest.mark.parametrize("shard_size", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NAMES)
def test_a_case_gives_the_reference_result_already_sorted(tmp_path, name, shard_size):
    assert_case(tmp_path, name, "plan.pb", shard_size=shard_size)


@pytest.mark.parametrize("name", [n for n in WITH_PREPARE if expected(n)["compare"] != "noisy"])
def test_a_prepare_graph_may_give_the_parameters(tmp_path, name):
    assert_case(tmp_path, name, "plan_with_prepare.pb", shard_size=3)


def assert_calibration(got, want):
    for noise, wanted in zip(got.sums, want["sums"], strict=True):
        assert noise.mechanism == wanted["mechanism"]
        for name in ("scale", "stddev", "threshold"):
            assert getattr(noise, name) == (wanted[name] and pytest.approx(wanted[name], rel=1e-9))
    assert bool(got.selection) == ("selection" in want)
    if selection := want.get("selection"):
        chances = selection.get("keep_probability") or dict(
            enumerate(selection["keep_probability_by_count"])
        )
        table = got.selection.probabilities(max(map(int, chances)))
        found = [table[int(count)] for count in chances]
        assert found == pytest.approx(list(chances.values()), rel=1e-9, abs=0)


@pytest.mark.parametrize("want", CALIBRATIONS)
def test_a_calibration_is_the_reference_one(want):
    given = want["given"]
    bounds = [Bounds(*(x if x > 0 else math.inf for x in each)) for each in given["linf_l1_l2"]]
    budget = (given["epsilon"], given["delta"], given["max_groups_contributed"])

    got = calibrate(given["mode"], *budget, bounds, given["min_contributors_to_group"] or 1)

    assert_calibration(got, want)


@pytest.mark.parametrize("name", [name for name in NAMES if expected(name)["compare"] == "noisy"])
def test_a_noisy_case_has_the_reference_calibration(name):
    plan = open_plan((CASES / name / "plan.pb").read_bytes())
    initial = (CASES / name / "initial.ckpt").read_bytes()

    (table,) = plan.query(initial).tables

    assert plan.state.keys() == checkpoints.decode(initial).keys()
    assert_calibration(table.calibration, expected(name)["calibration"])
