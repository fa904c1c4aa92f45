"""`expire` deletes what versioning keeps, or says how long it stays."""

import datetime
import json

import pytest

import fedbeam
from tests.support import cloud
from tests.support.cloud_runs import start, upload


def versioned_folder(store, bucket, **settings):
    if store.protocol == "gs":
        body = {"name": bucket, "versioning": {"enabled": True}}
        cloud.request("POST", f"{store.endpoint}/storage/v1/b", body)
    else:
        store.client().create_bucket(Bucket=bucket, **settings)
        enabled = {"Status": "Enabled"}
        store.client().put_bucket_versioning(Bucket=bucket, VersioningConfiguration=enabled)
    return store.folder("run", bucket)


def stored_names(store, bucket):
    """Returns the name of every version, asked for without fedbeam."""
    found = store.client().list_object_versions(Bucket=bucket)
    return [item["Key"] for item in found["Versions"]]


@pytest.mark.parametrize("server", ["s3", "minio", "seaweedfs"])
def test_no_version_of_an_expired_file_is_left(server, name, monkeypatch, request):
    store = request.getfixturevalue(server)
    folder = start(versioned_folder(store, name), count=4)
    upload(folder, 1, count=4)  # Each now has an old version.
    fedbeam.run_round(folder)
    folder.delete("uploads/000001", ["c000000.ckpt"])
    upload(folder, 2, count=4)
    fedbeam.run_round(folder)
    monkeypatch.setattr(type(folder), "page_size", 5)
    assert any("/partials/" in each for each in stored_names(store, name))

    result = fedbeam.expire(folder, keep_uploads=1, yes=True)

    left = stored_names(store, name)
    gone = ("run/uploads/000001/", "run/private/attempts/000001/")
    assert [each for each in left if each.startswith(gone) or "/partials/" in each] == []
    assert (result.kept, result.versions_unknown) == ({}, False)
    assert [each.status for each in fedbeam.replay(folder).rounds] == ["expired", "same"]
    assert fedbeam.expire(folder, keep_uploads=1).expired == []


def test_on_gcs_each_generation_is_deleted_and_what_stays_is_reported(gcs, name):
    folder = start(versioned_folder(gcs, name), count=4)
    upload(folder, 1, count=4)
    fedbeam.run_round(folder)

    with cloud.proxy(gcs, only="c000001.ckpt?generation=") as proxy:
        result = fedbeam.expire(proxy.store.folder("run", name), keep_uploads=0, yes=True)

        assert proxy.configure()["requests"] == 2
    # The emulator cannot delete an old version.
    assert result.kept[f"{folder}/uploads/000001"] is None


def test_a_locked_version_is_reported_with_its_date_and_stays_hidden(minio, name, cli):
    folder = start(versioned_folder(minio, name, ObjectLockEnabledForBucket=True), count=4)
    fedbeam.run_round(folder)
    lock = {"Mode": "COMPLIANCE", "RetainUntilDate": datetime.datetime(2100, 1, 2)}
    key = "run/uploads/000001/c000001.ckpt"
    minio.client().put_object_retention(Bucket=name, Key=key, Retention=lock)

    for _ in range(2):
        done = cli("expire", folder, "--keep-uploads=0", "--yes", *minio.flags)

        assert f"{folder}/uploads/000001, until 2100-01-02T00:00:00Z" in done.out
        assert "Deleted:" not in done.out
        assert not folder.list("uploads")
    assert [each for each in stored_names(minio, name) if "/uploads/" in each] == [key]


@pytest.mark.parametrize(
    ("status", "body", "end"),
    [
        (200, {"items": [{"hardDeleteTime": "2100-01-02T03:04:05.678Z"}]}, "2100-01-02T03:04:05Z"),
        (400, {"error": {"message": "Soft delete policy is required"}}, None),
    ],
)
def test_soft_deleted_uploads_are_reported_with_their_date(gcs, name, status, body, end):
    fedbeam.run_round(start(gcs.folder(name), count=4))
    answer = {"refused_share": 1, "statuses": [status], "body": json.dumps(body)}
    with cloud.proxy(gcs, only="softDeleted=true", **answer) as proxy:
        result = fedbeam.expire(proxy.store.folder(name), keep_uploads=0, yes=True)

    assert result.kept.get(f"{gcs.folder(name)}/uploads/000001") == end


def test_without_the_right_to_list_versions_it_deletes_and_says_so(s3, name, cli):
    fedbeam.run_round(folder := start(s3.folder(name), count=4))
    denial = {"statuses": [403], "body": "<Error><Code>AccessDenied</Code></Error>"}
    with cloud.proxy(s3, only="versions", refused_share=1, **denial) as proxy:
        done = cli("expire", folder, "--keep-uploads=0", "--yes", *proxy.store.flags)

    assert "would not list old versions" in done.out
    assert not folder.list("uploads")
