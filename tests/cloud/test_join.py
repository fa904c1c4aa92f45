"""`join` through a bucket."""

import concurrent.futures
import json
import threading

import fedbeam
from tests.support import cloud
from tests.support.model_runs import ModelRun, floats


def step(weights, config):
    return {"w": weights["w"] + 1}, 1, {}


def test_clients_train_through_a_bucket(store, name):
    run, stop = ModelRun(store.folder(name), {"w": floats(0)}), threading.Event()
    options = {"rounds": 2, "storage_options": store.options, "stop": stop}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        try:
            clients = [pool.submit(fedbeam.join, str(run), step, each, **options) for each in "ab"]
            watch = pool.submit(fedbeam.watch, str(run), 2, **options)
            assert [each.result(120) for each in (*clients, watch)] == [2, 2, 2]
        finally:
            stop.set()

    assert run.weights["w"] == 2


def test_a_client_needs_only_to_read_its_files_and_to_create_its_upload(minio, name):
    run, bucket = ModelRun(minio.folder(name), {"w": floats(0)}), f"arn:aws:s3:::{cloud.BUCKET}"
    within = {"StringLike": {"s3:prefix": [f"{name}/clients/*"]}}
    rights = [
        {"Action": ["s3:GetObject"], "Resource": [f"{bucket}/{name}/clients/*"]},
        {"Action": ["s3:PutObject"], "Resource": [f"{bucket}/{name}/uploads/*"]},
        {"Action": ["s3:ListBucket"], "Resource": [bucket], "Condition": within},
    ]
    policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **r} for r in rights]}
    given = minio.client("sts").assume_role(
        RoleArn="arn:aws:iam::0:role/any", RoleSessionName="client", Policy=json.dumps(policy)
    )["Credentials"]
    own = {"key": given["AccessKeyId"], "secret": given["SecretAccessKey"]}
    options = minio.options | own | {"token": given["SessionToken"]}

    for _ in range(2):
        fedbeam.join(str(run), step, "a", 1, storage_options=options, patience=0)
        run.round()

    assert run.weights["w"] == 2
