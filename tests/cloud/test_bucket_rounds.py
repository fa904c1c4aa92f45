import concurrent.futures
import gzip
import json
import threading

import pytest

import fedbeam
from fedbeam.errors import RunError, StorageError
from fedbeam.pipelines.round import run_attempt
from fedbeam.pipelines.runners.launcher import Launcher
from fedbeam.storage.bucket import BucketFolder
from tests.support import cloud
from tests.support.cloud_runs import CASE, expected_savepoint, savepoint, start, updates, upload
from tests.support.commands import fedbeam_command
from tests.support.corpus import Case


@pytest.mark.slow
def test_every_command_works_in_a_bucket_and_keeps_secrets(any_store, name, expected, cli):
    folder = any_store.folder(name)
    said = []

    def succeed(command, *arguments):
        done = cli(command, folder, *arguments, *any_store.flags)
        assert done.status == 0, done.err
        said.append(done.out + done.err)
        return done.out

    files = ["--plan", CASE.folder / "plan.pb", "--checkpoint", CASE.folder / "initial.ckpt"]
    succeed("init", *files, "--min-clients=2", "--shard-size=3")
    upload(folder)
    succeed("round")
    assert savepoint(folder) == expected
    assert "the same, bit for bit" in succeed("replay")
    assert json.loads(succeed("status", "--json"))["rounds"][-1]["accepted"] == 12
    succeed("fork", f"{folder}-fork", "--round=1", "--exclude", "c000003")
    assert savepoint(any_store.folder(f"{name}-fork")) != expected
    stored = [folder.read(path) for path in folder.list()]
    succeed("expire", "--keep-uploads=0", "--yes")
    assert not folder.list("uploads")
    assert not any(b"hunter2" in data for data in [*stored, "".join(said).encode()])


def test_a_run_moves_between_storage_systems(gcs, s3, name, tmp_path):
    source = start(tmp_path / "run")
    fedbeam.run_round(source)
    for target in (gcs.folder(name), s3.folder(name)):
        target.write_all({path: source.read(path) for path in source.list()})

        assert [each.status for each in fedbeam.replay(target).rounds] == ["same"]
        source = target


def test_gzip_encoded_uploads_count_like_plain_ones(gcs, name, expected):
    folder = start(gcs.folder(name))
    label = {"content_encoding": "gzip"}
    for path in folder.list("uploads"):
        packed = gzip.compress(folder.read(path := f"uploads/{path}"))
        folder._fs.pipe_file(folder._key(path), packed, fixed_key_metadata=label)

    assert fedbeam.run_round(folder).accepted == 12
    assert savepoint(folder) == expected


def test_refused_requests_change_nothing(store, name, tmp_path):
    start(store.folder(name), count=100, shard_size=20)
    with cloud.proxy(store, refused_share=0.05) as proxy:
        result = fedbeam.run_round(proxy.store.folder(name))
        assert proxy.configure()["refused"] >= 5

    assert (result.accepted, result.already_done) == (100, False)
    assert savepoint(store.folder(name)) == expected_savepoint(tmp_path, 100, shard_size=20)


def test_one_of_racing_drivers_commits(any_store, name):
    # With noise, each attempt has other outputs, so a mixture of two would show.
    case = Case("dp_noise-v1")
    folder = case.init(any_store.folder(name))
    folder.write_all(
        {f"uploads/000001/{p.name}": p.read_bytes() for p in case.updates(1).iterdir()}
    )
    attempts = [fedbeam.begin_round(folder) for _ in range(4)]
    together = threading.Barrier(len(attempts))

    def drive(attempt):
        together.wait()
        return run_attempt(attempt, Launcher(), None)

    with concurrent.futures.ThreadPoolExecutor(len(attempts)) as pool:
        results = list(pool.map(drive, attempts))

    assert sorted(result.already_done for result in results) == [False, True, True, True]
    assert all(result.commit == results[0].commit for result in results)
    attempts_left = {path.partition("/")[0] for path in folder.list("private/attempts/000001")}
    assert attempts_left == {results[0].commit.attempt}
    assert [each.status for each in fedbeam.replay(folder).rounds] == ["same"]


@pytest.mark.slow
def test_racing_commands_agree_and_print_no_noise(store, name, expected):
    folder = start(store.folder(name))

    def drive(_):
        return fedbeam_command("round", folder, "--round=1", *store.flags)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        drivers = list(pool.map(drive, range(3)))

    assert [(done.status, done.err) for done in drivers] == [(0, "")] * 3
    assert sum("Round 1 committed" in done.out for done in drivers) == 1
    assert savepoint(folder) == expected


def test_init_refuses_storage_that_ignores_the_condition(store, name):
    with cloud.proxy(store, unconditional=True) as proxy:
        with pytest.raises(RunError, match="ignores create-if-absent"):
            CASE.init(proxy.store.folder(name))
        assert store.folder(name).list() == {}


def test_a_run_copied_to_such_storage_commits_nothing(store, name):
    start(store.folder(name))
    with cloud.proxy(store, unconditional=True) as proxy:
        with pytest.raises(RunError, match="ignores create-if-absent"):
            fedbeam.run_round(proxy.store.folder(name))
        assert store.folder(name).children("rounds") == {"000000"}


def test_a_process_proves_a_store_only_once(s3, name):
    upload(start(s3.folder(name)), round=2)
    with cloud.proxy(s3, only="/probe") as proxy:
        fedbeam.run_round(proxy.store.folder(name))
        assert proxy.configure(only="/probe")
        fedbeam.run_round(proxy.store.folder(name))
        assert not proxy.configure()


CUSTOMER_KEY = {
    "code": 400,
    "message": "The target object is encrypted by a customer-supplied encryption key.",
    "errors": [{"reason": "resourceIsEncryptedWithCustomerEncryptionKey"}],
}


def test_an_upload_with_a_customer_key_is_rejected_alone(gcs, name, expected):
    start(gcs.folder(name)).write("uploads/000001/sealed", b"?")
    refusal = {"refused_share": 1, "statuses": [400], "body": json.dumps({"error": CUSTOMER_KEY})}
    with cloud.proxy(gcs, only="sealed", **refusal) as proxy:
        result = fedbeam.run_round(proxy.store.folder(name))

        assert fedbeam.replay(proxy.store.folder(name)).ok
    assert result.rejected == {"sealed": "unreadable: encrypted with a key of its writer's"}
    assert savepoint(gcs.folder(name)) == expected


@pytest.mark.parametrize(
    ("server", "how", "reason"),
    [
        ("s3", {"StorageClass": "GLACIER"}, "archived"),
        ("seaweedfs", {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}, "encrypted"),
    ],
)
def test_an_archived_or_encrypted_upload_is_rejected_alone(server, how, reason, name, request):
    store = request.getfixturevalue(server)
    folder = start(store.folder(name))
    key = f"{name}/uploads/000001/sealed"
    store.client().put_object(Bucket=cloud.BUCKET, Key=key, Body=updates()[0], **how)

    result = fedbeam.run_round(folder)

    assert (result.accepted, list(result.rejected)) == (12, ["sealed"])
    assert reason in result.rejected["sealed"]


@pytest.mark.parametrize("status", [400, 401, 403, 503])
def test_an_outage_or_a_denial_counts_against_no_client(store, name, status, monkeypatch):
    monkeypatch.setattr(BucketFolder, "attempts", 2)
    start(store.folder(name))
    refusal = {"only": "c000003", "refused_share": 1, "statuses": [status]}
    with cloud.proxy(store, **refusal) as proxy, pytest.raises(StorageError):
        fedbeam.run_round(proxy.store.folder(name))

    assert store.folder(name).children("rounds") == {"000000"}
