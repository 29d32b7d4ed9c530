"""A performance test that needs no hardware. Run it with pytest."""

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright

MESH = AbstractMesh((16, 4), ("data", "model"), (AxisType.Auto,) * 2)


def array(shape, spec):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(MESH, spec))


def layer(params, x):
    return jax.nn.gelu(x @ params["up"]) @ params["down"]


def test_the_layer_needs_one_all_reduce_and_no_gather():
    params = {"up": array((4096, 16384), P(None, "model")), "down": array((16384, 4096), P("model"))}
    plan = shardwright.plan(layer, params, array((65536, 4096), P("data")), cluster="tpu-v5p:64", strategy="propagate")
    plan.check(max_time="2ms", max_memory="1GiB", max_collectives={"all_reduce": 1, "all_gather": 0, "all_to_all": 0})
