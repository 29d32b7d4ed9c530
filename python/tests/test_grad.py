import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardwright

X = np.float32([0.3, -1.2, 2.6])


def test_stop_gradient_holds():
    def rounded(x):
        return x + jax.lax.stop_gradient(jnp.round(x) - x)

    def loss(x):
        carried, _ = jax.lax.scan(lambda y, _: (jax.lax.stop_gradient(y) * x + y, None), x, length=2)
        return (jax.jit(rounded)(x) ** 2 + carried + jax.nn.relu(x) * jax.nn.softmax(x)).sum()

    # What JAX has kept of a plain lowering must not stand in for the marked one.
    shardwright.run(loss, X)
    value, (gradient,) = shardwright.run(loss, X, grad=True)
    np.testing.assert_allclose([value, *gradient], [loss(X), *jax.grad(loss)(X)], rtol=1e-5)


def test_rules_of_the_users_own_are_refused():
    backward, forward = jax.custom_vjp(lambda x: jnp.round(x)), jax.custom_jvp(lambda x: jnp.round(x))
    backward.defvjp(lambda x: (backward(x), None), lambda _, cotangent: (cotangent,))
    forward.defjvps(lambda tangent, *_: tangent)
    for function, kind in [(backward, "custom_vjp"), (forward, "custom_jvp")]:
        with pytest.raises(shardwright.Error, match=f"cannot follow the {kind} of .*test_grad.py"):
            shardwright.plan(lambda x, function=function: jax.jit(function)(x).sum(), X, grad=True)
