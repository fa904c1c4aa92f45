"""Runs docs/poisoning.md."""

import re
import shlex

import pytest

import fedbeam
from fedbeam.reporting.outliers import find_outliers
from tests.support.pages import ROOT, examples

PAGE = ROOT / "docs" / "poisoning.md"
ACCURACY = "server/client_work/eval/current_round_metrics/accuracy"


def accuracies(run):
    return {e.round: e.metrics[ACCURACY] for e in fedbeam.status(run, all=True).evaluations}


def without_numbers(text):
    return " ".join(re.sub(r"[-+]?[0-9][0-9.,]*", "#", text).split())


@pytest.mark.slow
@pytest.mark.tff
def test_the_walk_through_finds_the_poisoner_and_restores_the_accuracy(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    names, printed = {}, ""
    for language, block in examples(PAGE):
        if language == "python":
            exec(block, names)
        elif language == "text":
            assert without_numbers(block) in without_numbers(printed)
        else:
            for command in block.splitlines():
                done = cli(*shlex.split(command)[1:])
                assert done.status == 0, done.err
                printed = done.out

    poisoned, clean = accuracies("build/digits"), accuracies("build/digits-clean")
    assert poisoned[15] > 0.85
    assert poisoned[16] < poisoned[15] - 0.3
    assert min(clean.values()) > 0.85
    assert clean[20] > poisoned[20] + 0.1
    page = (tmp_path / "build" / "digits.html").read_text()
    assert "<b>Round 16:</b> The model moved" in page
    assert "mallory" not in page
    assert find_outliers("build/digits", 16).outliers[0].client == "mallory"
    false_alarms = [
        each for n in range(1, 16) for each in find_outliers("build/digits", n).outliers
    ]
    assert len(false_alarms) <= 3
    # The evaluation plan and Keras agree on the exported model.
    weights = fedbeam.load_weights("build/digits-clean")
    assert names["digits"].accuracy(weights, names["held_out"]) == pytest.approx(clean[20])
