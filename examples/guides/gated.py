"""A gated MLP's gradients, with a needless constraint. `python gated.py FILE` writes them as StableHLO."""

import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

MESH = AbstractMesh((16, 4), ("data", "model"), (AxisType.Auto,) * 2)


def loss(params: Any, x: Any) -> Any:
    hidden = jax.nn.silu(x @ params["gate"]) * (x @ params["up"])
    hidden = jax.lax.with_sharding_constraint(hidden, NamedSharding(MESH, P("data")))
    return jnp.square(hidden @ params["down"]).mean()


def array(shape: tuple[int, ...], spec: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(MESH, spec))


columns, rows = array((4096, 16384), P(None, "model")), array((16384, 4096), P("model"))
arguments = {"gate": columns, "up": columns, "down": rows}, array((131072, 4096), P("data"))
step = jax.jit(jax.grad(loss))

if __name__ == "__main__":
    Path(sys.argv[1]).write_text(step.trace(*arguments).lower(lowering_platforms=("tpu",)).as_text(debug_info=True))
