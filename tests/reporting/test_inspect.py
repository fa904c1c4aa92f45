import gzip
import json

import numpy as np
import pytest

from fedbeam import checkpoints
from tests.support.corpus import NAMES, Case, read_tensors

FEDAVG = Case("fedavg_momentum-v1")
PLAN = FEDAVG.folder / "plan.pb"
UPLOAD = FEDAVG.updates(1) / "client-0.ckpt"


def write(path, tensors):
    path.write_bytes(gzip.compress(checkpoints.encode(tensors)))
    return path


def test_values_are_summed_up_whatever_their_dtype(tmp_path, cli):
    tensors = {
        "w/10": np.array([[1, 2, 3], [np.nan, np.inf, 6]], np.float16),
        "w/2": np.full(5, 1e308),
        "empty": np.zeros((0, 3), np.int32),
        "complex": np.array(3 + 4j, np.complex64),
        "text\x1b": np.array([b"\x1b[2J\xff"] * 5, object),
    }
    file = write(tmp_path / "file", tensors)

    out = cli("inspect", file).out
    found = {
        each["name"]: each for each in json.loads(cli("inspect", file, "--json").out)["tensors"]
    }

    assert "w/10 float16 [2, 3] min 1 max 6 mean 3 std 1.871 2 NaN or" in " ".join(out.split())
    assert out.replace("\n", "").isprintable()
    assert list(found)[-2:] == ["w/2", "w/10"]
    assert found["w/2"]["statistics"]["mean"] == 1e308
    assert found["complex"]["statistics"]["max"] == 5


@pytest.mark.parametrize("name", NAMES)
def test_each_plan_accepts_its_own_clients_upload(name, cli):
    case = Case(name)

    done = cli("inspect", case.updates(1) / "client-0.ckpt", "--plan", case.folder / "plan.pb")

    assert (done.status, done.err) == (0, "")
    assert "would accept this upload" in done.out


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (np.float32(1), "update/1/0 is float32[]; the plan needs float32[4, 3]"),
        (np.full((4, 3), np.nan, np.float32), "update/1/0 holds NaN"),
    ],
)
def test_a_plan_says_why_it_would_reject_an_upload(tmp_path, cli, tensor, reason):
    file = write(tmp_path / "file", read_tensors(UPLOAD) | {"update/1/0": np.asarray(tensor)})

    done = cli("inspect", file, "--plan", PLAN)

    assert done.status == 1
    assert f"would reject this upload: {reason}" in done.out


def test_a_savepoint_is_judged_as_one(cli):
    own = cli("inspect", FEDAVG.folder / "initial.ckpt", "--plan", PLAN)
    other = cli("inspect", Case("fedavg_adam-v1").folder / "initial.ckpt", "--plan", PLAN)

    assert "would accept this savepoint" in own.out
    assert "would reject this savepoint: server/" in other.out


def test_an_unreadable_file_is_an_error_or_a_plans_reason(tmp_path, cli):
    (file := tmp_path / "empty").touch()

    assert f"Cannot read {file}: empty file" in cli("inspect", file).err
    assert "upload: empty file" in cli("inspect", file, "--plan", PLAN).out
    assert "does not exist" in cli("inspect", tmp_path / "absent").err


def test_a_plan_or_a_folder_is_named_as_what_it_is(tmp_path, cli):
    (renamed := tmp_path / "file").write_bytes(gzip.compress(PLAN.read_bytes()))
    (empty := tmp_path / "empty").mkdir()

    for file in (PLAN, renamed):
        assert "is a plan, not a file of tensors" in cli("inspect", file).err
    for command in ("inspect", "check"):
        for folder in (tmp_path, empty):
            assert f"{folder} is a folder" in cli(command, folder).err


def test_two_files_show_their_differences(tmp_path, cli):
    tensors = read_tensors(UPLOAD)
    tensors["update/2"] = tensors["update/2"] + np.float32(0.5)
    tensors["update/1/3"] = np.array([np.nan], np.float32)
    del tensors["update/1/1"]
    other = write(tmp_path / "other", tensors)

    out = cli("inspect", UPLOAD, other).out
    differences = json.loads(cli("inspect", UPLOAD, other, "--json").out)["differences"]

    assert "float32[3] against absent" in out
    assert {each["name"]: each["largest"] for each in differences} == {
        "update/1/1": None,
        "update/1/3": None,
        "update/2": 0.5,
    }
    assert "the same 9 tensors" in cli("inspect", UPLOAD, UPLOAD).out
