"""Clients' files, as people name, shard and leave them."""

import zlib

import apache_beam as beam
import pytest

import fedbeam
from fedbeam import checkpoints
from fedbeam.cli.commands import client as client_command
from fedbeam.clients import device
from fedbeam.clients.population import find_population
from fedbeam.errors import DataError, UsageError
from fedbeam.formats.tfrecord import encode_record, read_records
from fedbeam.storage import open_folder, read_file
from tests.simulation.records import serialized, write_client
from tests.support.corpus import Case


def population(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return find_population(open_folder(folder), ["app:/examples"])


@pytest.mark.parametrize(
    "names",
    [
        ["a.record"],
        ["a.RECORDS.gz"],
        ["a.tfrecords"],
        ["a.tfrecord-00000-of-00002", "a.tfrecord-00001-of-00002"],
        ["a.record-00000-of-00002.gz", "a.record-00001-of-00002.gz"],
        ["a.tfrecord.gz-00000-of-00001"],
        ["a-00000-of-00002.tfrecord", "a-00001-of-00002.tfrecord"],
        ["a-00000-of-00002.gz", "a-00001-of-00002.gz"],
        [f"a-{number}-of-11.tfrecord" for number in range(1, 12)],
    ],
)
def test_the_files_of_a_name_are_one_client_in_order(tmp_path, names):
    others = ["b.csv-00000-of-00001", "notes-1-of-2.txt", "records"]

    found = population(tmp_path, names + others)

    assert [(each.name, each.files) for each in found.clients] == [("a", {"": names})]
    assert found.ignored == others


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a-00000-of-00003.tfrecord", "a-00002-of-00003.tfrecord"], "shard 1 is missing"),
        (["a.tfrecord-00001-of-00002"], "shard 0 is missing"),
        (["a.tfrecord-00000-of-00001", "a.tfrecord-00001-of-00002"], "Remove one"),
        (["a.tfrecord", "a-00000-of-00001.tfrecord"], "Remove one"),
        (["a.tfrecord", "a.record"], "Remove one"),
    ],
)
def test_a_missing_or_repeated_part_is_refused(tmp_path, names, message):
    with pytest.raises(UsageError, match=message):
        population(tmp_path, names)


def test_the_shards_that_beam_writes_are_simulated_as_one_client(tmp_path):
    styles = {"a": "", "b.tfrecord": "", "c": ".tfrecord.gz"}
    with beam.Pipeline("FnApiRunner") as pipeline:
        examples = pipeline | beam.Create([serialized({"count": [n]}) for n in (1, 2, 4, 8)])
        for name, suffix in styles.items():
            path = str(tmp_path / "data" / name)
            _ = examples | name >> beam.io.WriteToTFRecord(
                path, file_name_suffix=suffix, num_shards=3
            )
    write_client(tmp_path / "data/d.record", [{"count": [100]}])

    [result] = fedbeam.simulate(Case("count_sum-v2").init(tmp_path / "run"), tmp_path / "data")

    assert (result.accepted, checkpoints.decode(read_file(result.savepoint))["server"]) == (4, 145)


@pytest.mark.parametrize(("kind", "window"), [("zlib", 15), ("gzip", 31)])
def test_a_compressed_file_that_was_never_closed_is_called_that(kind, window):
    stream = zlib.compressobj(wbits=window)
    flushed = stream.compress(encode_record(b"example")) + stream.flush(zlib.Z_SYNC_FLUSH)

    with pytest.raises(DataError, match=f"{kind} stream does not end.*never closed"):
        read_records(flushed)
    assert read_records(flushed + stream.flush()) == [b"example"]


def test_a_device_that_is_given_any_of_the_shards_reads_them_all(tmp_path):
    shards = [tmp_path / f"a-0000{index}-of-00003.tfrecord" for index in range(3)]
    for index, shard in enumerate(shards):
        shard.write_bytes(encode_record(b"%d" % index))

    [file] = client_command._files([str(shards[1]), str(shards[2])]).values()

    assert device._read_examples(file, None) == [b"0", b"1", b"2"]
