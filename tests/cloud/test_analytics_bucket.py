import fedbeam
from fedbeam.engine.aggregators import group_by
from fedbeam.formats import fcv1
from tests.support.analytics import COUNTS, words


def test_partitions_are_read_from_a_bucket_by_range(s3, name, monkeypatch):
    monkeypatch.setattr(group_by, "PARTITION_BYTES", 1000)
    folder, counts = s3.folder(name), {f"w{n:02}": n for n in range(40)}
    plan, checkpoint = fedbeam.compile_query(COUNTS)
    fedbeam.init_run(folder, plan=plan, checkpoint=checkpoint, min_clients=3, shard_size=1)
    folder.write_all({f"uploads/000001/{n}": fcv1.encode(words(**counts)) for n in range(3)})

    fedbeam.run_round(folder)

    assert fedbeam.load_result(folder)["count"].tolist() == [3 * n for n in range(40)]
    assert not any("partials" in path for path in folder.list("private"))
