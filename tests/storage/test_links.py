"""Links among the uploads: each real file counts once, and none of the run's other files does."""

import os

import pytest

import fedbeam
from fedbeam.errors import NotReadyError, RunError
from fedbeam.runs.run import Run
from fedbeam.runs.uploads import list_uploads
from tests.support.plans import sum_run


@pytest.fixture
def run(tmp_path):
    return sum_run(tmp_path / "run")


def link(folder, links):
    folder.mkdir(parents=True, exist_ok=True)
    for name, target in links.items():
        (folder / name).symlink_to(target)


def elsewhere(run, folder, values):
    folder.mkdir(parents=True)
    for name, value in values.items():
        (folder / name).write_bytes(run.encode(value))
    return folder


def names(run):
    return sorted(list_uploads(Run.open(run.folder).uploads(run.open_round)))


def test_a_folder_link_does_not_defeat_min_clients(tmp_path):
    run = sum_run(tmp_path, min_clients=3).upload({"batch1/a": 1, "batch1/b": 10})
    link(run.uploads, {"a-link": "batch1", "latest": "batch1", "0": "batch1/a"})

    with pytest.raises(NotReadyError, match="has 2 uploads"):
        run.round()
    assert names(run.upload({"c": 100})) == ["batch1/a", "batch1/b", "c"]
    assert run.round().metrics == {"server/sum": 111}


def test_files_and_folders_kept_elsewhere_count_once(run, tmp_path):
    folder = elsewhere(run, tmp_path / "out" / "folder", {"a": 1})
    files = elsewhere(run, tmp_path / "out" / "files", {"b": 10, "unused": 5})
    link(folder, {"up": ".."})
    link(run.uploads, {"y": folder, "x": folder, "a": folder / "a"})
    link(run.uploads, {"c": files / "b", "b": files / "b"})

    assert names(run) == ["b", "x/a"]
    assert run.round().metrics == {"server/sum": 11}
    assert fedbeam.replay(run.folder).ok


def test_hard_links_count_as_copies_do(run):
    os.link(run.upload({"a": 1}).uploads / "a", run.uploads / "b")

    assert run.round().accepted == 2


def test_a_hidden_file_counts_through_a_visible_link(run):
    run.upload({".store/a": 1, ".b": 10, ".batch/c": 100})
    link(run.uploads, {"a": ".store/a", "b": ".b", "batch": ".batch"})

    assert run.round().metrics == {"server/sum": 111}


@pytest.mark.parametrize("first_is_a_link", [False, True])
def test_no_link_reaches_another_round_or_the_runs_own_files(run, tmp_path, first_is_a_link):
    if first_is_a_link:
        link(run.folder / "uploads", {"000001": elsewhere(run, tmp_path / "out" / "1", {})})
    link(run.upload({"a": 1}).uploads, {"b": elsewhere(run, tmp_path / "b", {"b": 1}) / "b"})
    run.round()
    targets = ["..", "../..", "../../..", "../000001", "../000001/a", "../000001/b", "../../rounds"]
    targets += [
        "../../run.json",
        "../../private/attempts",
        os.path.realpath(run.uploads.parent / "000001"),
    ]
    link(run.upload({"c": 10}).uploads, {f"link{n}": each for n, each in enumerate(targets)})

    result = run.round()

    assert (result.accepted, result.rejected, result.metrics) == (1, {}, {"server/sum": 10})


@pytest.mark.parametrize("target", ["000001", ".", "..", "../rounds", "../../out"])
def test_a_rounds_folder_may_be_a_link_but_not_to_another_rounds(run, tmp_path, target):
    link(run.folder / "uploads", {"000001": elsewhere(run, tmp_path / "out", {"a": 1})})
    link(run.folder / "uploads", {"000002": target})

    assert run.round().accepted == 1
    with pytest.raises(NotReadyError, match="has 0 uploads"):
        run.round()


@pytest.mark.parametrize("target", ["../first", "../first/a"])
def test_a_named_folder_cannot_link_to_one_that_was_counted(run, tmp_path, target):
    run.round(round=1, updates=elsewhere(run, tmp_path / "in" / "first", {"a": 1}))
    second = elsewhere(run, tmp_path / "in" / "second", {"b": 1})
    link(second, {"again": target, "ours": run.folder / "rounds"})

    with pytest.raises(RunError, match="already counted"):
        run.round(round=2, updates=second)
    (second / "again").unlink()
    result = run.round(round=2, updates=second)
    assert (result.accepted, result.rejected) == (1, {})


def test_two_links_on_each_level_do_not_multiply_the_listing(run, tmp_path):
    levels = [elsewhere(run, tmp_path / "out" / str(n), {"file": 1}) for n in range(30)]
    for above, below in zip([run.uploads, *levels], levels, strict=False):
        link(above, {"a": below, "b": below})

    assert run.round().accepted == 30


def test_a_round_replays_after_a_new_link_takes_a_files_name(run, tmp_path):
    uploads, folder = run.uploads, elsewhere(run, tmp_path / "out", {"a": 1, "b": 10})
    link(uploads, {"y": folder})
    run.round()
    link(uploads, {"x": folder})

    assert fedbeam.replay(run.folder).ok
    fedbeam.fork(run.folder, tmp_path / "fork", round=1, exclude=["y/a"])
    assert fedbeam.run_round(tmp_path / "fork", 1).metrics == {"server/sum": 10}
