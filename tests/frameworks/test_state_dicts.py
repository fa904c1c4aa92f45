"""The arrays, files and folders of the real PyTorch, JAX and Hugging Face."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import fedbeam
from fedbeam.clients.functions import make_upload
from fedbeam.errors import DataError, UsageError
from fedbeam.runs.run import Run
from tests.support.model_runs import ModelRun


def language_model(dtype=torch.float32):
    """Returns a GPT-2 whose embedding is tied to its output."""
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8, "vocab_size": 50}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).to(dtype)


def upload(run, train):
    """Calls `train` as a client does, in this process, which has its framework loaded."""
    model = run.folder.read(f"clients/{run.open_round:06d}/model.safetensors")
    config = Run.open(run.folder).client_config()
    run.upload("a", bytes(make_upload(train, model, config, run.open_round, "a")))


def doubling(net):
    def train(weights, config):
        tensors = {name: torch.from_numpy(a.astype("float32")) for name, a in weights.items()}
        assert not net.load_state_dict(tensors, strict=False).unexpected_keys
        with torch.no_grad():
            for parameter in net.parameters():
                parameter *= 2
        return net.state_dict(keep_vars=True), torch.tensor(3), {"loss": parameter.sum()}

    return train


def assert_doubled(trained, dtype):
    for name, before in language_model(dtype).state_dict().items():
        torch.testing.assert_close(trained[name], 2 * before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_state_dict_with_tied_weights_comes_back_through_load_state_dict(tmp_path, dtype):
    run = ModelRun(tmp_path / "run", language_model(dtype).state_dict())
    upload(run, doubling(language_model(dtype)))

    assert run.round().metrics.keys() == {"loss", "num_examples"}

    fedbeam.export(run.folder, tmp_path / "trained.safetensors")
    exported = safetensors.torch.load_file(tmp_path / "trained.safetensors")
    language_model(dtype).load_state_dict(exported, strict=True)
    assert_doubled(exported, dtype)
    assert list(run.weights) == list(language_model().state_dict())


@pytest.mark.parametrize("shard_size", ["5KB", "1GB"])
def test_a_hugging_face_folder_comes_back_through_from_pretrained(tmp_path, shard_size):
    net = language_model(torch.bfloat16)
    net.save_pretrained(tmp_path / "base", max_shard_size=shard_size)
    assert (len(list(tmp_path.glob("base/*.safetensors"))) > 1) == (shard_size == "5KB")
    run = ModelRun(tmp_path / "run", tmp_path / "base")
    upload(run, doubling(net))
    run.round()

    net.config.save_pretrained(tmp_path / "trained")
    fedbeam.export(run.folder, tmp_path / "trained" / "model.safetensors")

    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained")
    assert_doubled(trained.state_dict(), torch.bfloat16)


@pytest.mark.parametrize("name", ["model.pt", "it's a model.pth", "pytorch_model.bin"])
def test_the_line_in_the_error_converts_a_pickle(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    state = language_model().state_dict() | {"transposed": torch.rand(2, 3).T}
    torch.save(state, name, _use_new_zipfile_serialization=not name.endswith(".bin"))

    with pytest.raises(UsageError, match="is a pickle") as raised:
        ModelRun("run", name)
    exec(str(raised.value).partition("in Python: ")[2], {})

    weights = ModelRun("run", "model.safetensors").weights
    assert weights.keys() == state.keys()
    assert all(np.array_equal(weights[key], state[key].numpy()) for key in state)


def test_a_wrappers_prefix_is_named(tmp_path):
    run = ModelRun(tmp_path, (net := torch.nn.Linear(2, 2)).state_dict())

    with pytest.raises(DataError, match=r"prefix 'module\.'"):
        upload(run, lambda *_: (torch.nn.DataParallel(net).state_dict(), 1, {}))


def test_a_tree_of_jax_arrays_trains_with_a_jitted_function(tmp_path):
    model = {"layers": [{"w": jnp.zeros(3)}, {"w": jnp.zeros((), jnp.bfloat16)}]}

    @jax.jit
    @jax.value_and_grad
    def loss(weights):
        return sum(jnp.sum((leaf - 4) ** 2) for leaf in jax.tree.leaves(weights))

    def train(weights, config):
        value, slopes = loss(weights)
        return jax.tree.map(lambda w, g: w - g / 4, weights, slopes), 5, {"loss": value}

    fedbeam.init_run(tmp_path, model=model, min_clients=2)
    results = fedbeam.simulate(tmp_path, train=train, clients=2, rounds=2)

    assert [result.metrics["loss"] for result in results] == [64, 16]
    trained = fedbeam.load_weights(tmp_path)
    assert jax.tree.map(lambda w: (w.dtype, w.tolist()), trained) == jax.tree.map(
        lambda w: (w.dtype, (w + 3).tolist()), model
    )
