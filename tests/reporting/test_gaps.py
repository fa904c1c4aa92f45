"""Evaluations beside the clients' own metrics: the concern, the headline and TensorBoard."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedbeam
from fedbeam.reporting.tensorboard import EventFiles
from tests.reporting import browser
from tests.reporting.histories import extend


def evaluate(run, round, metrics):
    fedbeam.evaluate(run, rounds=round, function=lambda _: metrics, name="held-out")


def gaps(run):
    return [each for each in fedbeam.status(run).concerns if "held-out" in each.text]


@pytest.mark.parametrize(
    ("reported", "evaluated", "is_wide"),
    [
        ({"train/accuracy": 0.87}, {"accuracy": 0.33}, True),
        ({"train_acc": 87}, {"Test Accuracy": 0.33}, True),
        ({"accuracy": 0.87}, {"accuracy": 80}, False),
        ({"accuracy": 0.33}, {"accuracy": 0.87}, False),
        ({"top1_accuracy": 0.5, "top5_accuracy": 0.9}, {"accuracy": 0.45}, False),
        ({"accumulated": 0.9}, {"accuracy": 0.1}, False),
        ({"accuracy": 0.87}, {"accuracy": float("nan"), "loss": 0.1}, False),
    ],
)
def test_only_a_wide_gap_in_accuracy_is_a_concern(run, reported, evaluated, is_wide):
    evaluate(extend(run, 4, lambda round: reported), 4, evaluated)

    assert [each.round for each in gaps(run)] == [4] * is_wide


def test_a_gap_is_a_concern_until_it_closes_however_old_it_is(run):
    evaluate(extend(run, 4, lambda round: {"accuracy": 0.87}), 4, {"accuracy": 0.33})
    extend(run, 30, lambda round: {"accuracy": 0.87})

    (gap,) = gaps(run)
    assert "87%" in gap.text and "33%" in gap.text
    evaluate(run, 30, {"accuracy": 0.8})
    assert gaps(run) == []


def test_the_headline_leads_with_the_evaluation(run, tmp_path):
    evaluate(extend(run, 5, lambda round: {"accuracy": 0.87}), 5, {"accuracy": 0.33})
    evaluate(run, 4, {"accuracy": 0.1})
    fedbeam.report(run, out := tmp_path / "report.html")

    with browser.opened(out) as page:
        facts = [text.split("\n") for text in page.locator(".fact").all_inner_texts()]
        assert "found 33% (held-out)" in page.inner_text(".trouble")

    assert facts[1] == ["evaluated accuracy", "0.33", "held-out, round 5"]
    assert facts[2][:2] == ["training accuracy", "0.87"]


def test_tensorboard_gets_each_evaluation_once_and_in_order(run, tmp_path):
    events, folder = EventFiles(run, tmp_path), str(tmp_path / "evaluation-held-out")

    def points(reader):
        return [(event.step, event.value) for event in reader.Reload().Scalars("accuracy")]

    evaluate(run, 1, {"accuracy": 1})
    events.update()
    assert points(reader := EventAccumulator(folder)) == [(1, 1)]
    evaluate(run, 3, {"accuracy": 3})
    for writer in (events, EventFiles(run, tmp_path), events):
        writer.update()
    assert points(reader) == [(1, 1), (3, 3)]
    evaluate(run, "0-1", {"accuracy": 0.5})
    EventFiles(run, tmp_path).update()
    assert points(EventAccumulator(folder)) == [(0, 0.5), (1, 0.5), (3, 3)]
