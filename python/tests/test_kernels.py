"""A sharded transformer step with JAX's splash attention, lowered for a TPU that is not there."""

from typing import Any

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright

LAYERS, BATCH, SEQ, WIDTH, HEADS, HEAD, BLOCK = 2, 8, 2048, 1024, 8, 128, 512
MESH = AbstractMesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)


def array(spec: P, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(MESH, spec))


def norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def plan_step(mask: Any) -> shardwright.Plan:
    sizes = splash.BlockSizes(*[BLOCK] * 8)
    kernel = splash.make_splash_mha_single_device(splash.MultiHeadMask([mask] * (HEADS // 2)), block_sizes=sizes)
    tiles = P("data", "model")
    attend = jax.shard_map(jax.vmap(kernel), mesh=MESH, in_specs=tiles, out_specs=tiles, check_vma=False)

    def layer(x: jax.Array, weights: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        query, key, value = jnp.einsum("bsd,tdhk->tbhsk", norm(x), weights["qkv"])
        x += jnp.einsum("bhsk,hkd->bsd", attend(query * HEAD**-0.5, key, value), weights["out"])
        return x + jax.nn.gelu(norm(x) @ weights["up"]) @ weights["down"], None

    def loss(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        return jnp.mean(jax.lax.scan(layer, x, params)[0].astype(jnp.float32) ** 2)

    def step(params: dict[str, jax.Array], x: jax.Array) -> Any:
        return jax.tree.map(lambda weight, slope: weight - 1e-3 * slope, params, jax.grad(loss)(params, x))

    params = {
        "qkv": array(P(None, None, "data", "model"), LAYERS, 3, WIDTH, HEADS, HEAD),
        "out": array(P(None, "model", None, "data"), LAYERS, HEADS, HEAD, WIDTH),
        "up": array(P(None, "data", "model"), LAYERS, WIDTH, 4 * WIDTH),
        "down": array(P(None, "model", "data"), LAYERS, 4 * WIDTH, WIDTH),
    }
    lowered = jax.jit(step).trace(params, array(P("data"), BATCH, SEQ, WIDTH)).lower(lowering_platforms=("tpu",))
    return shardwright.plan(lowered, cluster="tpu-v5p:8")


@pytest.mark.parametrize(
    ("mask", "blocks"),
    [(splash.CausalMask((SEQ, SEQ)), 10), (splash.LocalMask((SEQ, SEQ), (BLOCK, 0), 0), 7)],
    ids=["causal", "window"],
)
def test_splash_attention_is_costed_by_its_unmasked_blocks(mask: Any, blocks: int) -> None:
    plan = plan_step(mask)
    assert plan["uncosted"] == []
    # Two products forward, three for the query's gradient, and four for those of the key and the value.
    scores = LAYERS * (BATCH // 4) * (HEADS // 2) * blocks * BLOCK**2
    assert plan["kernel_flops_per_device"] == scores * 9 * 2 * HEAD
