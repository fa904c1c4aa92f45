import shutil

import pytest

import fedbeam
from fedbeam.runs.evaluations import Evaluation, write_evaluation
from fedbeam.runs.run import Run
from fedbeam.storage import read_file
from tests.reporting import browser
from tests.reporting.histories import HOSTILE, LOSS, extend
from tests.support.corpus import Case

MARKUP = '</svg><img src=x onerror="alert(1)">$\\frac{$'


def page_text(run, **options):
    return read_file(fedbeam.report(run, f"{run}.html", **options)).decode()


@pytest.mark.parametrize("width", [browser.DESKTOP, browser.PHONE])
def test_the_page_opens_alone_fits_the_screen_and_keeps_names_text(run, tmp_path, width):
    odd = {MARKUP: "NaN", "note": MARKUP, "long": [*range(99)]}
    extend(run, 6, lambda round: odd | {"vector": [1, 1.7e308 * (-1) ** round]})
    write_evaluation(Run.open(run), Evaluation(2, "held-out", 3, 0, {"eval/auc": 0.5}, "", ""))
    fedbeam.report(run, out := tmp_path / "report.html", client_names=True)

    with browser.opened(out, width) as page:
        text, titles = page.inner_text("body"), page.locator("figure b").all_inner_texts()
        assert page.locator("script, img").count() == 0
        assert page.locator("figure svg").count() == len(titles)
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    assert {"Evaluated auc", "loss", "vector", "long", "Participation", "Rejections"} < set(titles)
    assert {"How far the model moved", "Throughput"} < set(titles)
    assert all(name in text for name in [MARKUP, *HOSTILE[:2], "bell\\x07\\x1b[2J\\u202e"])


def test_the_page_holds_no_client_secret_or_path(run, bucket):
    seeds = [path.read_bytes() for path in run.rglob("seed")]

    page = page_text(url := bucket(run), storage_options={"token": "hunter2"})

    assert seeds
    assert LOSS in page
    assert "empty file" in page
    hidden = ["client-", "cmd()", "straggler", "hunter2", url, "://", *map(bytes.hex, seeds)]
    assert [text for text in hidden if text in page] == []


def test_a_fork_is_drawn_over_its_parent_while_that_can_be_found(run, tmp_path, cli):
    fedbeam.fork(run, fork := tmp_path / "fork", 2, exclude=["client-0"])
    assert ">parent<" in page_text(fork)
    assert ">parent<" not in page_text(fork, parent=False)

    (moved := tmp_path / "moved").mkdir()
    run, fork = (shutil.move(folder, moved) for folder in (run, fork))
    assert ">parent<" in page_text(fork)

    shutil.rmtree(run)
    assert "round 1 of run" in page_text(fork)
    assert "cannot be read" in cli("report", fork, "--out", moved / "r.html", "--parent").err


def test_runs_with_no_rounds_or_expired_ones_have_a_report(run, tmp_path):
    fedbeam.expire(run, keep_uploads=0, keep_savepoints=1, yes=True)

    assert "The reasons have expired up to round 3" in page_text(run)
    assert "No round is committed yet" in page_text(Case("count_sum-v2").init(tmp_path / "new"))


def test_the_report_replaces_no_file_of_the_run(run, cli):
    before = (run / "run.json").read_bytes()

    assert cli("report", run, "--out", run / "run.json").status == 2
    assert (run / "run.json").read_bytes() == before


def test_many_metrics_get_few_charts_and_long_names_wrap_between_words(run, tmp_path):
    long = "validation_sparse_categorical_accuracy"
    many = {f"class_{n}_recall": n / 2000 for n in range(2000)} | {long: 1, "a" * 300: 2}
    extend(run, 4, lambda round: {f"a/{long}": 1, "seconds": 3, "loss": 1} | many)
    fedbeam.report(run, out := tmp_path / "report.html")
    word_counts = """element => [...element.childNodes].filter(node => node.data).map(node => {
        const range = document.createRange()
        range.selectNode(node)
        return range.getClientRects().length
    })"""

    with browser.opened(out, browser.PHONE) as page:
        titles, text = page.locator("figure b").all_inner_texts(), page.inner_text("body")
        assert page.locator(".fact .name").last.evaluate(word_counts) == [1] * 4
        assert page.evaluate("document.documentElement.scrollWidth") <= browser.PHONE

    assert len(titles) < 32 and {long, "seconds", "loss"} < set(titles)
    assert "class_1500_recall\t4\t0.75" in text and " more. fedbeam status" in text
