import base64
import gzip
import json
import os
import random
import subprocess
import sys
import tracemalloc

import pytest
from google.oauth2.credentials import Credentials

from fedbeam.errors import MissingFileError, StorageError, UsageError
from fedbeam.storage import listing, open_folder, readahead
from tests.support import cloud, cloud_runs

ODD_NAMES = ["a#1", "b?generation=1", "c?versionId=1", "*", "d[1]", "d1", "e f+%41", "ü/{0}"]


def write_encoded(folder, path, stored):
    labels = {
        "gs": {"fixed_key_metadata": {"content_encoding": "gzip"}},
        "s3": {"ContentEncoding": "gzip"},
    }
    folder._fs.pipe_file(folder._key(path), stored, **labels[folder.url[:2]])


def test_odd_names_mean_only_themselves(any_store, name):
    folder = any_store.folder(name)
    files = {path: path.encode() for path in ODD_NAMES}
    folder.write_all(files)

    listing = folder.list()
    assert listing == {path: len(data) for path, data in files.items()}
    assert dict(zip(listing, folder.read_each(listing, 100), strict=True)) == files
    assert all(map(folder.exists, files))
    assert not folder.create("c?versionId=1", b"other")
    folder.delete("", ["*", "d[1]", "c?versionId=1"])
    assert set(folder.list()) == set(files) - {"*", "d[1]", "c?versionId=1"}


def test_ranges_stop_at_the_end_of_a_file(any_store, name):
    (folder := any_store.folder(name)).write("f", b"0123456789")

    found = folder.read_ranges([("f", 2, 3), ("f", 8, 5), ("f", 20, 1), ("f", 2, 3)])

    assert list(found) == [b"234", b"89", b"", b"234"]


def test_uploads_need_no_download_by_fsspec(any_store, name, monkeypatch):
    files = {"plain": b"1", "e f+%41": b"2", "ü/{0}": b"3"}
    (folder := any_store.folder(name)).write_all(files)
    monkeypatch.setattr(type(folder), "_download", None)

    assert list(folder.read_each(dict.fromkeys(files, 1), 9)) == list(files.values())


def test_the_downloader_signs_with_credentials_from_the_environment(minio, name, monkeypatch):
    minio.folder(name).write("f", b"1")
    variables = {"ACCESS_KEY_ID": cloud.KEY, "SECRET_ACCESS_KEY": cloud.SECRET}
    for variable, value in {**variables, "ENDPOINT_URL": minio.endpoint}.items():
        monkeypatch.setenv(f"AWS_{variable}", value)
    folder = open_folder(minio.folder(name).url, {"anon": False})
    monkeypatch.setattr(type(folder), "_download", None)

    assert list(folder.read_each({"f": 1}, 9)) == [b"1"]


def test_the_downloader_sends_googles_token(gcs, name, monkeypatch):
    gcs.folder(name).write("f", b"1")
    with cloud.proxy(gcs, header="Bearer hunter3") as proxy:
        options = {**proxy.store.options, "token": Credentials("hunter3")}
        folder = open_folder(gcs.folder(name).url, options)
        monkeypatch.setattr(type(folder), "_download", None)

        assert list(folder.read_each({"f": 1}, 9)) == [b"1"]
        assert proxy.configure()["with_header"] == 1


def test_no_variable_leads_the_downloader_elsewhere(minio, name, monkeypatch):
    minio.folder(name).write("f", b"1")
    with cloud.proxy(minio) as other:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", other.store.endpoint)
        monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
        monkeypatch.setenv("http_proxy", other.store.endpoint)
        monkeypatch.setenv("no_proxy", minio.endpoint.removeprefix("http://"))
        monkeypatch.setattr(type(folder := minio.folder(name)), "_download", None)

        assert list(folder.read_each({"f": 1}, 9)) == [b"1"]
        assert "requests" not in other.configure()


def test_a_store_never_sees_the_session_token_of_other_keys(s3, name, monkeypatch):
    s3.folder(name).write("f", b"1")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter4")
    with cloud.proxy(s3, header="hunter4") as proxy:
        assert list(proxy.store.folder(name).read_each({"f": 1}, 9)) == [b"1"]
        assert proxy.configure()["with_header"] == 0


FORK_AND_DOWNLOAD = """
import json, multiprocessing, os, sys
from fedbeam.storage import open_folder

def download():
    assert list(open_folder(sys.argv[1], json.loads(sys.argv[2])).read_each({"f": 1}, 9)) == [b"1"]

download()
child = multiprocessing.get_context("fork").Process(target=download)
child.start()
child.join(120)
status = 0 if child.exitcode == 0 else 1
child.kill()
os._exit(status)
"""


def test_a_forked_process_can_download(store, name):
    (folder := store.folder(name)).write("f", b"1")
    # Not a fork of this process: a child that closes fsspec's event loop takes the sockets out of
    # the epoll set that it shares with its parent, whose next request then waits for ever.
    command = [sys.executable, "-c", FORK_AND_DOWNLOAD, folder.url, json.dumps(store.options)]

    assert subprocess.run(command, timeout=240).returncode == 0


def test_an_option_that_only_fsspec_knows_is_honoured(s3, name):
    s3.folder(name).write("f", b"1")
    with cloud.proxy(s3, header="x-amz-request-payer") as proxy:
        folder = open_folder(s3.folder(name).url, {**proxy.store.options, "requester_pays": True})

        assert list(folder.read_each({"f": 1}, 9)) == [b"1"]
        counts = proxy.configure()
    assert counts["with_header"] == counts["requests"]


def test_a_folder_ends_at_its_slash(any_store, name):
    folder = any_store.folder(name)
    folder.write_all({"a/x": b"1", "a/b/y": b"2", "ab/z": b"3"})

    assert folder.children("a") == {"x", "b"}
    folder.delete("a")
    assert folder.list() == {"ab/z": 1}
    assert folder.children("none") == set()
    with pytest.raises(MissingFileError, match="a/x does not exist"):
        folder.read("a/x")


def test_only_the_first_create_counts(any_store, name):
    folder = any_store.folder(name)

    assert [folder.create("f", data) for data in (b"1", b"2", b"1")] == [True, False, True]


def test_a_listing_goes_on_after_its_first_page(any_store, name, monkeypatch):
    any_store.folder(name).write_all(files := {f"{number}": b"" for number in range(7)})
    monkeypatch.setattr(type(any_store.folder(name)), "page_size", 3)

    with cloud.proxy(any_store) as proxy:
        assert set(proxy.store.folder(name).list()) == set(files)
        assert proxy.configure()["requests"] == 3


def test_a_long_listing_has_each_name_although_it_goes_by_ranges(any_store, name, monkeypatch):
    draw = random.Random(0)
    stems = ["c", "c-", "c/", "c.d/", "é", "e f+", "Z"]
    files = {f"{draw.choice(stems)}{draw.randrange(999)}": b"x" * n for n in range(60)}
    (folder := any_store.folder(name)).write_all(files)
    any_store.folder(f"{name}2").write("beside", b"")
    monkeypatch.setattr(type(folder), "page_size", 4)
    monkeypatch.setattr(listing, "PAGES_ONE_BY_ONE", 2)

    assert folder.list() == {path: len(data) for path, data in files.items()}


def test_gzip_encoded_objects_are_read_whole(store, name):
    folder, content = store.folder(name), base64.b64encode(os.urandom(200_000))
    write_encoded(folder, "f", gzip.compress(content))

    assert folder.list()["f"] < len(content)
    assert folder.read("f") == content
    assert list(folder.read_each(folder.list(), len(content))) == [content]
    assert list(folder.read_each(folder.list(), len(content) - 1)) == [None]


def test_a_false_gzip_label_does_not_stop_the_reading(store, name):
    write_encoded(folder := store.folder(name), "f", b"not gzip")

    assert list(folder.read_each(folder.list(), 100)) == [b"not gzip"]


def test_no_object_is_held_beyond_the_limit(store, name):
    folder = store.folder(name)
    write_encoded(folder, "bomb", gzip.compress(bytes(40 << 20)))
    folder.write_all({"grown": b"1", "huge": b"1"})
    listing = dict(sorted(folder.list().items()))
    folder.write_all({"grown": bytes(50_000), "huge": bytes(40 << 20)})

    tracemalloc.start()
    try:
        contents = list(folder.read_each(listing, 100_000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert contents == [None, bytes(50_000), None]
    assert peak < 10 << 20


def test_reads_overlap_within_a_bound_on_their_bytes(store, name, monkeypatch):
    store.folder(name).write_all({f"{number}": bytes(1000) for number in range(40)})
    with cloud.proxy(store) as proxy:
        listing = (folder := proxy.store.folder(name)).list()
        monkeypatch.setattr(readahead, "READ_AHEAD_BYTES", 20_000)
        proxy.configure(delay=0.5)

        assert len(list(folder.read_each(listing, 1000))) == 40
        counts = proxy.configure()
    assert counts["requests"] == 40
    assert 10 < counts["most_at_once"] <= 20


def test_a_mistyped_bucket_is_named(any_store, cli):
    url = f"{any_store.protocol}://no-such-bucket/task"
    plan = cloud_runs.CASE.folder / "plan.pb"

    for command in (["round", url], ["init", url, "--plan", plan, "--min-clients=2"]):
        done = cli(*command, *any_store.flags)
        assert done.status == 1
        assert "The bucket no-such-bucket of" in done.err


def test_a_passing_401_is_retried(gcs, name):
    gcs.folder(name).write("f", b"1")
    with cloud.proxy(gcs) as proxy:
        for ask in (proxy.store.folder(name).read, proxy.store.folder(name).exists):
            proxy.configure(refused_share=1, most_refused=2, statuses=[401])
            assert ask("f")


def test_a_lasting_401_names_the_connection_as_a_cause(gcs, monkeypatch):
    monkeypatch.setattr(type(gcs.folder("task")), "attempts", 2)
    with cloud.proxy(gcs, refused_share=1, statuses=[401]) as proxy:
        with pytest.raises(StorageError, match=r"Check the connection.*gcloud auth"):
            proxy.store.folder("task").read("run.json")
        assert proxy.configure()["requests"] == 2


@pytest.mark.parametrize(("status", "body"), [(401, "Anonymous caller has no access"), (403, "")])
def test_a_denial_is_not_retried_and_says_how_to_sign_in(gcs, status, body):
    with cloud.proxy(gcs, refused_share=1, statuses=[status], body=body) as proxy:
        for ask in ("exists", "read", "list"):
            with pytest.raises(StorageError, match="gcloud auth application-default login"):
                getattr(proxy.store.folder("task"), ask)("run.json")
        assert proxy.configure()["requests"] == 3


def test_missing_aws_credentials_are_named(s3, monkeypatch, tmp_path):
    for variable in [each for each in os.environ if each.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))

    with pytest.raises(StorageError, match="AWS_ACCESS_KEY_ID"):
        open_folder("s3://bucket/task", {"endpoint_url": s3.endpoint}).exists("run.json")


def test_an_error_never_quotes_a_secret(s3):
    options = {**s3.options, "endpoint_url": "not a URL hunter2-secret"}

    with pytest.raises(StorageError, match=r"not a URL \*\*\*.*--storage-option"):
        open_folder("s3://bucket/task", options).exists("run.json")


def test_a_url_needs_a_bucket():
    with pytest.raises(UsageError, match="names no bucket"):
        open_folder("gs://")
