"""`quantize`, with samples from a generator."""

import jax.numpy as jnp
import numpy as np
import pytest

import shardwright

RANDOM = np.random.default_rng(0)
PARAMS = {"up": RANDOM.normal(size=(16, 32)).astype("f4"), "down": RANDOM.normal(size=(32, 8)).astype("f4")}


def mlp(params, x):
    return jnp.maximum(x @ params["up"], 0) @ params["down"]


def batch():
    return RANDOM.normal(size=(8, 16)).astype("f4")


def test_a_function_is_quantized_from_a_generator():
    done = shardwright.quantize(mlp, ((PARAMS, batch()) for _ in range(20)), ranges="mse", narrow_weights=True)
    assert done["samples"] == 20
    assert [layer["quantized"] for layer in done["layers"]] == [True, True]
    down, up, *scales = done.weights.values()
    assert up.dtype == down.dtype == np.int8
    x = batch()
    (output,) = shardwright.run(done.text, down, up, x, *scales)
    assert 0 < np.linalg.norm(output - mlp(PARAMS, x)) < 0.1 * np.linalg.norm(output)


def test_bad_samples_are_named_and_exceptions_pass_through():
    def failing():
        yield PARAMS, batch()
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        shardwright.quantize(mlp, failing())
    with pytest.raises(shardwright.Error, match=r"sample 1: .* has a NaN"):
        shardwright.quantize(mlp, [(PARAMS, batch()), (PARAMS, batch() * np.nan)])
    with pytest.raises(shardwright.Error, match="no samples"):
        shardwright.quantize(mlp, [])
