"""--max-participations."""

import collections
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedbeam
from fedbeam.privacy.participation import Participations
from fedbeam.storage import open_folder
from tests.support.corpus import snapshot
from tests.support.privacy import NoisyRun, exact_epsilon, total


def test_a_run_of_any_length_spends_k_rounds_and_rejects_a_client_past_them(tmp_path):
    run = NoisyRun(tmp_path, max_participations=2, max_epsilon=exact_epsilon(2, 2.5))

    results = [run.idle_round(["regular-client", f"visitor-{n}"]) for n in range(4)]

    assert [result.accepted for result in results] == [2, 2, 1, 1]
    assert "--max-participations" in results[-1].rejected["regular-client"]
    assert total(run).epsilon == pytest.approx(exact_epsilon(2, 2), rel=1e-4)
    assert total(run).rounds_left is None
    assert {each.status for each in fedbeam.replay(run.folder).rounds} == {"same"}
    assert len(run.folder.list("private/participations")) == 2


def test_a_rejected_upload_uses_up_nothing_and_another_suffix_gains_nothing(tmp_path):
    run = NoisyRun(tmp_path, max_participations=1)
    run.upload("a", b"broken")
    run.idle_round("b")
    shutil.copy(tmp_path / "uploads/000001/b.safetensors", tmp_path / "copy")
    run.folder.write("uploads/000002/b.SAFETENSORS.gz", (tmp_path / "copy").read_bytes())

    assert list(run.idle_round("a").rejected) == ["b"]


def test_counts_hold_no_names_outlive_expiry_and_pass_to_forks(tmp_path):
    run = NoisyRun(tmp_path / "run", max_participations=1)
    run.idle_round(["clinic-a"])
    run.idle_round(["clinic-b"])
    fedbeam.expire(run.folder, 0, yes=True)
    fedbeam.fork(run.folder, tmp_path / "fork", 1)

    assert not any(b"clinic" in name.encode() + data for name, data in snapshot(tmp_path).items())
    for name, round in {"run": 3, "fork": 1}.items():
        run.folder, run.open_round = open_folder(tmp_path / name), round
        rejected = run.idle_round(["clinic-a", "clinic-b", "clinic-c"]).rejected
        assert list(rejected) == ["clinic-a", "clinic-b"]


@given(st.lists(st.sets(st.sampled_from(["a", "b", "A", "é", "\udcff", ""])), max_size=5))
def test_the_table_counts_as_a_counter_does(rounds):
    table, counter = Participations.empty(), collections.Counter()
    for clients in rounds:
        table = Participations.decode(table.add(clients).encode())
        counter.update(clients)

    assert table.of([*counter, "stranger"]).tolist() == [*counter.values(), 0]


@pytest.mark.slow
def test_a_million_clients_take_twelve_bytes_each():
    table = Participations.empty().add(map(str, range(1_000_000))).add(map(str, range(10)))

    assert len(table.encode()) == 32 + 12_000_000
    assert table.of(["9", "10", "999999", "1000000"]).tolist() == [2, 1, 1, 0]
