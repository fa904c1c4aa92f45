import pytest

from fedbeam.errors import StorageError
from fedbeam.storage import open_folder
from fedbeam.storage.bucket import BucketFolder
from tests.support import cloud


def test_a_password_moves_from_the_url_to_the_options():
    folder = open_folder("ftp://me:hunter2@127.0.0.1/task")

    assert "hunter2" not in folder.url
    assert folder.secrets == {"hunter2"}


@pytest.mark.parametrize("start", [cloud.fake_gcs, cloud.fake_s3])
def test_gcsfs_and_s3fs_add_no_retries_to_ours(start, monkeypatch):
    monkeypatch.setattr(BucketFolder, "attempts", 2)
    with start() as store, cloud.proxy(store) as proxy:
        folder = proxy.store.folder("task")
        folder.write("f", b"1")
        assert folder.read("f") == b"1"
        proxy.configure(refused_share=1, statuses=[503])

        for ask in (folder.read, folder.exists):
            with pytest.raises(StorageError):
                ask("f")
        assert proxy.configure()["requests"] == 4


def test_botocore_is_spared_the_dates_of_a_listing():
    with cloud.fake_s3() as store:
        (folder := store.folder("task")).write(name := "<LastModified>a</LastModified>", b"1")

        assert "LastModified" not in folder._call("list_objects_v2")["Contents"][0]
        assert folder.list() == {name: 1}
