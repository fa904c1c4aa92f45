"""The corpus gives the bytes that the last release of format 1 gave, on the same libraries."""

import hashlib
import json

import pytest

from tests.support.corpus import CORPUS, Case

RECORDED = json.loads(CORPUS.with_name("corpus-sha256.json").read_text())


@pytest.mark.tff
@pytest.mark.parametrize("key", RECORDED)
def test_three_rounds_give_the_recorded_bytes(key, tmp_path):
    name, phase, shards = key.split()

    Case(name).train(tmp_path, phase=phase, shard_size=None if shards == "default" else int(shards))

    paths = RECORDED[key]
    assert {p: hashlib.sha256((tmp_path / p).read_bytes()).hexdigest() for p in paths} == paths
