"""What `grad` must know of a function, and its StableHLO would not show."""

from __future__ import annotations

import os
from typing import Any

from . import _native


def lower_for_grad(traced: Any, platform: str) -> Any:
    """Lowers a traced function with a mark for each `stop_gradient`. Refuses one with derivative rules of its own."""
    from jax.extend.core.primitives import stop_gradient_p
    from jax.interpreters.mlir import LoweringParameters

    _refuse_own_rules(traced.jaxpr.jaxpr)
    # JAX has no public way to lower one primitive differently for one call.
    parameters = LoweringParameters(override_lowering_rules=((stop_gradient_p, _mark),))
    return traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)


def _mark(context: Any, value: Any, **_: Any) -> list[Any]:
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    mark = stablehlo.ReshapeOp(value.type, value)
    mark.attributes["shardwright.stop_gradient"] = ir.UnitAttr.get()
    return [mark.result]


def _refuse_own_rules(jaxpr: Any) -> None:
    import jax
    from jax.extend.core import primitives, subjaxprs

    for equation in jaxpr.eqns:
        if equation.primitive in (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p):
            function = equation.params["call_jaxpr"].jaxpr.debug_info
            # JAX's own rules, as of relu and softmax, state the true derivative.
            if not (function.func_filename or "").startswith(os.path.dirname(jax.__file__) + os.sep):
                kind = equation.primitive.name.removesuffix("_call")
                raise _native.Error(
                    f"`grad` cannot follow the {kind} of {function.func_src_info}; give jax.grad of the function instead"
                )
    for inner in subjaxprs(jaxpr):
        _refuse_own_rules(inner)
