import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load

import fedbeam
from fedbeam.errors import RoundError
from tests.support.model_runs import floats

BF16 = ml_dtypes.bfloat16


def reference_step(optimizer, x, m, v, d, rate, beta1):
    if optimizer == "sgd":
        m = 0.5 * m + d
        return x + rate * m, m, v
    m = beta1 * m + (1 - beta1) * d
    v = {
        "adam": 0.99 * v + 0.01 * d**2,
        "yogi": v - 0.01 * d**2 * np.sign(v - d**2),
        "adagrad": v + d**2,
    }[optimizer]
    return x + rate * m / (np.sqrt(v) + 0.001), m, v


@pytest.mark.parametrize(
    ("optimizer", "settings", "rate", "beta1"),
    [
        ("sgd", {"momentum": 0.5}, 1, None),
        ("adam", {}, 0.01, 0.9),
        ("yogi", {"learning_rate": 0.1}, 0.1, 0.9),
        ("adagrad", {}, 0.01, 0),
    ],
)
def test_each_optimizer_follows_its_formula(start, optimizer, settings, rate, beta1):
    random = np.random.default_rng(0)
    x, m, v = random.normal(size=50), 0, 0
    run = start({"w": x.astype("f4"), "d": x}, optimizer=optimizer, shard_size=2, **settings)

    for _ in range(3):
        deltas, examples = random.normal(0, 0.1, (5, 50)), random.integers(1, 99, 5)
        sent = run.weights
        for client, delta in enumerate(deltas):
            run.upload(client, {name: sent[name] + delta for name in sent}, examples[client])
        run.round()
        x, m, v = reference_step(optimizer, x, m, v, np.average(deltas, 0, examples), rate, beta1)

    np.testing.assert_allclose(run.weights["w"], x, atol=1e-5)
    np.testing.assert_allclose(run.weights["d"], x, atol=1e-12)
    assert fedbeam.replay(run.folder).ok


def test_integers_and_booleans_keep_the_servers_value(start):
    kept = {"count": np.array(7), "mask": np.array([True, False]), "id": np.array([2**53 + 1])}
    run = start({"w": floats(0), **kept})
    run.upload("a", {"w": floats(1), "count": np.array(9), "mask": ~kept["mask"], "id": [0]})
    run.upload("b", {"w": floats(3)})

    assert run.round().accepted == 2

    assert list(run.weights) == ["w", *kept]
    assert run.weights["w"] == 2
    for name, tensor in kept.items():
        np.testing.assert_array_equal(run.weights[name], tensor, strict=True)


def test_running_statistics_bypass_the_optimizer(start):
    run = start({"bn.running_mean": floats(1), "bn.running_var": floats(1)}, optimizer="adam")
    run.upload("a", {"bn.running_mean": floats(0), "bn.running_var": floats(-3)}, 1)
    run.upload("b", {"bn.running_mean": floats(4), "bn.running_var": floats(0)}, 3)

    run.round()

    assert run.weights == {"bn.running_mean": 3, "bn.running_var": 0}


def test_float16_does_not_overflow_under_large_weights(start):
    run = start({"w": np.zeros(1, "f2")})
    run.upload("a", {"w": np.full(1, 2, "f2")}, 40_000)
    run.upload("b", {"w": np.full(1, 4, "f2")}, 40_000)

    run.round()

    np.testing.assert_array_equal(run.weights["w"], np.full(1, 3, "f2"), strict=True)


def test_the_mean_of_300_bfloat16_ones_is_one(start):
    run = start({"w": np.zeros(3, BF16)})
    run.upload_all([{"w": np.ones(3, BF16)}] * 300)

    run.round()

    assert run.weights["w"].dtype == BF16
    assert run.weights["w"].tolist() == [1, 1, 1]


def test_steps_too_small_for_bfloat16_add_up(start):
    run = start({"w": np.ones(1, BF16)}, learning_rate=0.1)
    seen = []
    for _ in range(6):
        run.upload("a", {"w": np.nextafter(run.weights["w"], BF16(2))})
        run.round()
        seen.append(float(run.weights["w"][0]))

    assert seen[:4] == [1] * 4
    assert seen[-1] == 1 + 2**-7


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "yogi", "adagrad"])
def test_a_frozen_layer_keeps_every_bit(start, optimizer):
    frozen = np.append(np.random.default_rng(0).normal(size=99), [-0.0, 1e-42]).astype("f4")
    run = start({"frozen": frozen, "w": floats(0)}, optimizer=optimizer, clip=0.3)
    for client, examples in enumerate([3, 7, 11]):
        run.upload(client, {"frozen": frozen, "w": floats(client)}, examples)

    run.round()

    assert run.weights["frozen"].tobytes() == frozen.tobytes()
    assert run.weights["w"] > 0


def test_tied_weights_stay_equal(start):
    shared = floats(1, 2, 3)
    run = start({"embed": shared, "head": shared}, optimizer="adam")
    run.upload_all([dict.fromkeys(["embed", "head"], shared * scale) for scale in (0.3, 1.1)])

    run.round()

    assert run.weights["embed"].tolist() == run.weights["head"].tolist() != shared.tolist()


def test_a_clip_scales_the_whole_delta_and_leaves_integers_out(start):
    run = start({"a": floats(1), "b": floats(1), "n": np.array(0)}, clip=1, unweighted=True)
    run.upload("long", {"a": floats(31), "b": floats(41), "n": np.array(10**9)}, 1000)
    run.upload("short", {"a": floats(1.2), "b": floats(1), "n": np.array(0)}, None)

    run.round()

    assert [run.weights[name][0] for name in "ab"] == pytest.approx([1.4, 1.4])


def test_a_metric_is_the_mean_over_the_uploads_that_carry_it(start):
    run = start({"w": floats(0)}, min_clients=2)
    run.upload("a", {"w": floats(1)}, 10, accuracy=0.5, rare=1, note="text")
    run.upload("b", {"w": floats(2)}, 30, accuracy=0.9, rare="nan")
    run.upload("c", {"w": floats(3)}, 60)

    result = run.round()

    assert result.metrics == {"accuracy": pytest.approx(0.8), "num_examples": 100}
    assert run.weights["w"] == 2.5


def test_a_step_beyond_the_models_dtype_commits_nothing(start):
    run = start({"w": np.full(1, 60_000, "f2")}, learning_rate=10)
    run.upload("a", {"w": np.full(1, 64_000, "f2")})

    with pytest.raises(RoundError, match="took w beyond the range of float16"):
        run.round()


def test_clients_get_a_file_that_the_library_reads(start):
    model = {"z": floats(1, 2), "a": np.ones((2, 0), "f2"), "s": np.array(1.5), "n": np.array(3)}
    run = start(model)

    sent = load(run.folder.read("clients/000001/model.safetensors"))

    for name, tensor in model.items():
        np.testing.assert_array_equal(sent[name], tensor, strict=True)
