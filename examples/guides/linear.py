"""Attention without a softmax, in the order of its formula. `python linear.py FILE` writes it as StableHLO."""

import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp


def attend(q: Any, k: Any, v: Any) -> Any:
    return (jax.nn.relu(q) @ jax.nn.relu(k).T) @ v


arguments = (jax.ShapeDtypeStruct((8192, 128), jnp.bfloat16),) * 3

if __name__ == "__main__":
    Path(sys.argv[1]).write_text(jax.jit(attend).lower(*arguments).as_text(debug_info=True))
