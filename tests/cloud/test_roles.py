"""Each role in deploy/README.md can do its work, and no more, on a server that enforces rights."""

import json
import pathlib
import re

import pytest

import fedbeam
from fedbeam.errors import StorageError
from fedbeam.storage import open_folder
from tests.support import cloud
from tests.support.cloud_runs import CASE, start, updates, upload

README = pathlib.Path(__file__).parents[2] / "deploy" / "README.md"
ACTIONS = {
    "read": ["s3:GetObject"],
    "write": ["s3:PutObject"],
    "create only": ["s3:PutObject"],
    "delete": ["s3:DeleteObject", "s3:DeleteObjectVersion"],
}


def policy(role, run):
    lines = README.read_text().splitlines()
    header, _, *rows = ([c.strip() for c in line.split("|")] for line in lines if line[:1] == "|")
    (column,) = (index for index, title in enumerate(header) if title.startswith(role))
    bucket, statements, listed = f"arn:aws:s3:::{cloud.BUCKET}", [], []
    for row in rows:
        paths = [f"{run}/{path}*" for path in re.findall("`(.*?)`", row[1])]
        rights = list(filter(None, row[column].split(", ")))
        listed += paths if "list" in rights else []
        actions = [action for right in rights if right != "list" for action in ACTIONS[right]]
        if actions:
            statements.append({"Action": actions, "Resource": [f"{bucket}/{p}" for p in paths]})
    if listed:
        listing = {"Action": ["s3:ListBucket"], "Resource": [bucket]}
        if role == "Analysts":
            listing["Condition"] = {"StringLike": {"s3:prefix": listed}}
        statements.append(listing)
    allowed = [{"Effect": "Allow", **statement} for statement in statements]
    return json.dumps({"Version": "2012-10-17", "Statement": allowed})


@pytest.fixture
def options_of(minio, name):
    def assume(role):
        given = minio.client("sts").assume_role(
            RoleArn="arn:aws:iam::0:role/any", RoleSessionName=role, Policy=policy(role, name)
        )["Credentials"]
        keys = {"key": "AccessKeyId", "secret": "SecretAccessKey", "token": "SessionToken"}
        return minio.options | {option: given[field] for option, field in keys.items()}

    return assume


@pytest.fixture
def run_as(options_of, name, cli):
    def run(role, command, *arguments):
        flags = [f"--storage-option={key}={value}" for key, value in options_of(role).items()]
        return cli(command, f"s3://{cloud.BUCKET}/{name}", *arguments, *flags)

    return run


def test_each_role_can_run_its_commands(run_as, options_of, minio, name, tmp_path):
    def succeed(*arguments):
        done = run_as(*arguments)
        assert done.status == 0, done.err

    files = ["--plan", CASE.folder / "plan.pb", "--checkpoint", CASE.folder / "initial.ckpt"]
    succeed("Operators", "init", *files, "--min-clients=2")
    device = open_folder(minio.folder(name).url, options_of("Devices"))
    assert device.read("clients/000001/client_init.ckpt")
    upload(device, 1, count=4)
    succeed("Rounds", "round")
    upload(device, 2, count=4)
    succeed("Rounds", "watch", "--goal=4", "--rounds=1")
    succeed("Rounds", "replay")
    succeed("Rounds", "status")
    succeed("Analysts", "export", "--out", tmp_path / "last.npz")
    succeed("Analysts", "export", "--round=1", "--out", tmp_path / "first.npz")
    succeed("Operators", "expire", "--keep-uploads=0", "--keep-savepoints=1", "--yes")

    assert not minio.folder(name).list("uploads")
    expired = run_as("Analysts", "export", "--round=1", "--out", tmp_path / "first.npz")
    assert "has expired" in expired.err


@pytest.mark.parametrize("role", ["Devices", "Analysts"])
def test_devices_and_analysts_see_no_upload_and_nothing_private(role, options_of, minio, name):
    folder = start(minio.folder(name))
    fedbeam.run_round(folder)
    theirs = open_folder(folder.url, options_of(role))
    assert folder.read("uploads/000001/c000000.ckpt") == updates()[0]

    for path in ("uploads/000001/c000000.ckpt", f"private/{min(folder.list('private'))}"):
        with pytest.raises(StorageError, match="permissions"):
            theirs.read(path)
        with pytest.raises(StorageError, match="permissions"):
            theirs.list(path.partition("/")[0])
