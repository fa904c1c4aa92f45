import collections
import gzip
import json
import pickle

import numpy as np
import pytest
import safetensors

import fedbeam
from fedbeam.errors import FedbeamError
from tests.support.model_runs import floats, saved

MODEL = {"layer.weight": floats(1, 2), "layer.bias": np.ones(1, "f2"), "steps": np.array(4)}


def write_file(folder):
    (folder / "Model Final.st").write_bytes(gzip.compress(saved(MODEL, format="pt")))
    return folder / "Model Final.st"


def write_folder(folder):
    (folder / "config.json").write_text("{}")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(MODEL))
    (folder / "model.safetensors").write_bytes(saved(MODEL, format="pt"))
    return folder


def write_shards(folder):
    files = {name: f"model-0000{n}-of-00003.safetensors" for n, name in enumerate(MODEL, 1)}
    for name, file in files.items():
        (folder / file).write_bytes(saved({name: MODEL[name]}, format="pt"))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.parametrize("write", [write_file, write_folder, write_shards])
def test_an_export_has_the_models_own_names_dtypes_and_metadata(tmp_path, cli, write):
    (tmp_path / "given").mkdir()
    model, run, out = write(tmp_path / "given"), tmp_path / "run", tmp_path / "out.safetensors"

    assert cli("init", run, "--model", model, "--min-clients", 1).status == 0
    assert cli("export", run, "--out", out).status == 0

    with safetensors.safe_open(out, "np") as file:
        assert file.metadata() == {"format": "pt"}
        assert set(file.keys()) == set(MODEL)
        for name, tensor in MODEL.items():
            np.testing.assert_array_equal(file.get_tensor(name), tensor, strict=True)


def test_weights_come_back_in_the_form_that_they_were_given_in(start):
    arrays = [floats(n) for n in range(12)]

    assert start(arrays).weights == arrays
    assert start({"params": {"dense": arrays[:2]}}).weights == {"params": {"dense": arrays[:2]}}


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The pickle was loaded.",)


def test_a_pickle_is_never_loaded(tmp_path, cli):
    (tmp_path / "model.pt").write_bytes(pickle.dumps(Trap()))

    done = cli("init", tmp_path / "run", "--model", tmp_path / "model.pt", "--min-clients", 1)

    assert done.status == 2
    assert "safetensors.torch.save_file" in done.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"w": floats(np.nan)}}, "w holds NaN"),
        ({"model": {"n": np.array(1)}}, "no floating-point values"),
        ({"model": {"w": "text"}}, "not an array of numbers"),
        ({"model": {"w": collections.deque([[1], []])}}, "w cannot be read as an array"),
        ({"model": "/no/such/model"}, "does not exist"),
        ({"optimizer": "rmsprop"}, "Give one of sgd, adam"),
        ({"optimizer": "adam", "momentum": 0.9}, "--momentum does not go with the optimizer adam"),
        ({"clip": 0}, "a number above 0"),
        ({"learning_rate": float("nan")}, "a number above 0"),
        ({"buffers": ["*mean"]}, "matches none of the model's tensors"),
        ({"client_config": {"seed": 1}}, "which fedbeam fills in"),
        ({"plan": b""}, "Give one of --model and --plan"),
        ({"wrap_integers": True}, "does not go with a model run"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_write(tmp_path, settings, message):
    with pytest.raises(FedbeamError, match=message):
        fedbeam.init_run(tmp_path / "run", **{"model": MODEL, "min_clients": 1, **settings})

    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_tensor_may_be_over_2_gib(start):
    run = start({"w": np.zeros(2**29 + 8, "f4")})
    trained = np.zeros(2**29 + 8, "f4")
    trained[[0, -1]] = 1, 2
    run.upload("a", {"w": trained})

    run.round()

    assert run.weights["w"][[0, 1, -1]].tolist() == [1, 0, 2]
