import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(64, 32)(tokens)
        x = x + nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x = x + nn.Dense(32)(nn.Dropout(0.1, deterministic=False)(nn.gelu(nn.Dense(128)(nn.LayerNorm()(x)))))
        return nn.Dense(64)(x)


def test_a_flax_model_trains_to_the_same_losses():
    model, optimizer = Transformer(), optax.adamw(1e-2)
    tokens = np.random.default_rng(0).integers(0, 64, (64, 17), dtype=np.int32)

    def step(state, tokens, key):
        def loss(params):
            logits = model.apply(params, tokens[:, :-1], rngs={"dropout": key})
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        params, moments = state
        value, gradients = jax.value_and_grad(loss)(params)
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), value

    init = jax.jit(lambda: (params := model.init(jax.random.key(0), tokens[:, :-1]), optimizer.init(params)))

    def train(jitted):
        state, losses = init(), []
        for number in range(6):
            state, loss = jitted(state, tokens, jax.random.key(number))
            losses.append(float(loss))
        return losses

    pins = {"tokens": P("data"), "*Dense_0*kernel*": P(None, "model")}
    ours = shardwright.jit(step, cluster="tpu-v5e:8", mesh={"data": 4, "model": 2}, shard=pins, donate_argnums=0)
    losses = train(ours)
    np.testing.assert_allclose(losses, train(jax.jit(step, donate_argnums=0)), rtol=1e-4)
    assert losses[-1] < losses[0]
    [plan] = ours.plans
    assert plan["devices"] == 8 and plan.bytes_sent_per_device > 0


def test_pytrees_statics_unused_arguments_and_closed_over_arrays():
    weights = jnp.arange(64.0 * 64).reshape(64, 64) / 4096

    def f(inputs, unused, power, *, scale=1.0):
        return {"y": (inputs["x"] @ weights) ** power * scale, "none": None, "x": [inputs["x"]]}

    ours = shardwright.jit(f, static_argnames="power", mesh={"data": 8}, shard={"inputs*": P("data")})
    x = {"x": np.ones((16, 64), np.float32)}
    for power in (1, 2, 1):
        got, expected = ours(x, np.zeros(3), power, scale=0.5), f(x, None, power, scale=0.5)
        assert jax.tree.structure(got) == jax.tree.structure(expected)
        np.testing.assert_allclose(got["y"], expected["y"], rtol=1e-5)
    assert got["y"].sharding.spec == P("data")
    assert len(ours.plans) == 2


def test_a_donated_argument_is_given_up():
    double = shardwright.jit(lambda x: 2 * x, donate_argnums=0)
    once = double(jnp.ones((8, 8)))
    assert double(once).sum() == 256 and once.is_deleted()


def test_a_plan_for_one_device_runs():
    x, mesh = np.arange(8.0, dtype=np.float32), jax.sharding.Mesh(jax.devices()[:1], ("a",))
    np.testing.assert_array_equal(shardwright.jit(lambda x: (x, x + 1), cluster="cpu:1")(x), (x, x + 1))
    total = jax.shard_map(lambda x: jax.lax.psum(x, "a") + 1, mesh=mesh, in_specs=P("a"), out_specs=P())
    np.testing.assert_array_equal(shardwright.jit(total, cluster="cpu:1")(x), x + 1)


def test_the_functions_own_mesh_and_constraints_hold():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(2, 4), ("a", "b"), (AxisType.Auto,) * 2)

    @shardwright.jit(in_shardings=(NamedSharding(mesh, P("a")), NamedSharding(mesh, P(None, "b"))))
    def f(x, w):
        return jax.lax.with_sharding_constraint(x @ w, NamedSharding(mesh, P("b", "a")))

    x = np.arange(64.0, dtype=np.float32).reshape(8, 8)
    y = f(x, x)
    np.testing.assert_allclose(y, x @ x)
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, P("b", "a")), 2)


def test_what_cannot_run_is_refused_with_its_cause():
    with pytest.raises(shardwright.Error, match="for 16 devices, but there are 8"):
        shardwright.jit(jnp.tanh, cluster="tpu-v5e:16")(jnp.ones(16))
    with pytest.raises(shardwright.Error, match="callbacks"):
        shardwright.jit(lambda x: jax.debug.print("{}", x))(1.0)


def test_the_plan_follows_the_configuration() -> None:
    draw, key = shardwright.jit(lambda key: jax.random.bits(key, (8,))), jax.random.key(0)
    for partitionable in (True, False, True):
        with jax.threefry_partitionable(partitionable):
            np.testing.assert_array_equal(draw(key), jax.random.bits(key, (8,)))
    assert len(draw.plans) == 2


def test_hidden_arguments_are_refused() -> None:
    x = np.ones(8, np.float32)
    with pytest.raises(shardwright.Error, match="closes over a value"):
        jax.jit(lambda y: shardwright.jit(lambda x: x * y)(x))(x)
    with pytest.raises(shardwright.Error, match="several platforms"):
        shardwright.plan(jax.export.export(jax.jit(jax.lax.sin), platforms=("cpu", "tpu"))(x))
