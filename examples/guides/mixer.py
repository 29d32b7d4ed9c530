"""A training step of an MLP-Mixer in Flax, with no shardings. `python mixer.py FILE` writes it as StableHLO."""

import sys
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

LAYERS, WIDTH, CLASSES, BATCH = 8, 4096, 1000, 1024


def dense(x: Any, width: int) -> Any:
    return nn.Dense(width, dtype=jnp.bfloat16)(x)


def mlp(x: Any) -> Any:
    return dense(nn.gelu(dense(x, 4 * x.shape[-1])), x.shape[-1])


class Mixer(nn.Module):  # type: ignore[misc]
    def forward(self, images: Any) -> Any:
        x = nn.Conv(WIDTH, (16, 16), strides=16, dtype=jnp.bfloat16)(images).reshape(len(images), -1, WIDTH)
        for _ in range(LAYERS):
            x += mlp(nn.RMSNorm(dtype=x.dtype)(x).mT).mT
            x += mlp(nn.RMSNorm(dtype=x.dtype)(x))
        return dense(x.mean(1), CLASSES)

    __call__ = nn.compact(forward)


model, optimizer = Mixer(), optax.adamw(1e-3)


def train_step(state: Any, images: Any, labels: Any) -> Any:
    def loss(params: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, images), labels).mean()

    value, gradients = jax.value_and_grad(loss)(state["params"])
    updates, moments = optimizer.update(gradients, state["moments"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "moments": moments}, value


# Shapes are enough: no weight is ever made.
images, labels = jax.ShapeDtypeStruct((BATCH, 256, 256, 3), jnp.bfloat16), jax.ShapeDtypeStruct((BATCH,), jnp.int32)
params = jax.eval_shape(model.init, jax.random.key(0), images)
arguments = {"params": params, "moments": jax.eval_shape(optimizer.init, params)}, images, labels
step = jax.jit(train_step, donate_argnums=0)

if __name__ == "__main__":
    Path(sys.argv[1]).write_text(step.lower(*arguments).as_text(debug_info=True))
