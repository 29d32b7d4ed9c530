"""`jit`: our partitioned program in the place of XLA's partitioning.

The function that `jax.jit` sees plans the user's function when it is traced, and calls the result as one primitive. So
pytrees, static arguments, donation, caching and dispatch are JAX's own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _native
from ._options import Options, settings
from ._plan import Plan, _named
from ._source import of_traced

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Our chips, by a part of JAX's `device_kind`. The first that matches counts.
_CHIPS = {
    "cpu": "cpu",
    "TPU v3": "tpu-v3",
    "TPU v4": "tpu-v4",
    "TPU v5 lite": "tpu-v5e",
    "TPU v5": "tpu-v5p",
    "TPU v6": "tpu-v6e",
    "TPU7x": "tpu-7x",
    "A100": "a100-80g",
    "H100": "h100",
    "H200": "h200",
    "B200": "b200",
}
_TWO_DEVICES = ("tpu-v3", "tpu-7x")


@dataclass(frozen=True, eq=False)
class _Call:
    """A plan, as a primitive's parameter."""

    plan: Plan
    results: Sequence[Any]


class Jitted:
    """A function that runs as Shardwright partitions it."""

    def __init__(
        self, function: Callable[..., Any], calling: dict[str, Any], annotations: dict[str, Any], options: Options
    ) -> None:
        import jax

        self._options = options
        self._original = jax.jit(function, **calling, **annotations)
        self._calls: dict[Hashable, _Call] = {}
        # JAX finds static and donated arguments by the wrapped function's signature.
        self._jitted = jax.jit(functools.wraps(function)(lambda *a, **k: self._stage(a, k)), **calling)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._jitted(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    @property
    def plans(self) -> list[Plan]:
        """The plan of each signature so far."""
        return [call.plan for call in self._calls.values()]

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """Traces the function as it is written, which is what `shardwright.plan` takes."""
        return self._original.trace(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """Lowers the partitioned program, as `jax.jit(f).lower` does."""
        return self._jitted.lower(*args, **kwargs)

    def _stage(self, args: Any, kwargs: Any) -> Any:
        import jax
        from jax.lax import with_sharding_constraint

        leaves, tree = jax.tree.flatten((args, kwargs))
        tracers = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
        # Without shardings, so that a step's own results have the signature of its first arguments.
        signature = tuple(
            jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type)
            if isinstance(leaf, jax.core.Tracer)
            else leaf
            for leaf in leaves
        )
        abstract_args, abstract_kwargs = tree.unflatten(signature)
        # JAX traces anew whenever the program may differ, as under another precision or another way to draw bits.
        traced = self._original.trace(*abstract_args, **abstract_kwargs)
        key = (traced.jaxpr, traced.out_tree)
        if key not in self._calls:
            self._calls[key] = self._plan(traced)
        call = self._calls[key]
        source, ports, named = call.plan._source, call.plan._boundary, _named(call.plan.mesh())
        operands = [*source.constants, *(x for x, at in zip(tracers, source.arguments, strict=True) if at is not None)]
        if len(operands) != len(ports["arguments"]):
            raise _native.Error("the function closes over a value that is being traced; pass it as an argument")
        operands = with_sharding_constraint(operands, [named(port) for port in ports["arguments"]])
        results = _primitive().bind(*operands, call=call)
        return source.out_tree.unflatten(with_sharding_constraint(results, [named(port) for port in ports["results"]]))

    def _plan(self, traced: Any) -> _Call:
        import jax

        if traced.effects:
            raise _native.Error("shardwright.jit cannot run callbacks or other effects, such as jax.debug.print")
        source = of_traced(traced, {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend()))
        cluster = self._options.get("cluster") or _own_cluster(source.devices if len(source.devices) > 1 else ())
        plan = Plan(source.program.plan(settings({**self._options, "cluster": cluster}), None), source)
        if not plan.fits:
            raise _native.Error(f"no plan was found that fits in memory; the best is:\n\n{plan}")
        results = [jax.core.ShapedArray(x.shape, x.dtype, x.weak_type) for x in jax.tree.leaves(traced.out_info)]
        return _Call(plan, results)


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    **options: Unpack[Options],
) -> Any:
    """Stands in for `jax.jit`: plans once for each signature, and runs the plan on JAX's devices.

    The cluster is by default those devices. Shardings that are given, here or in the function, hold.
    """
    calling = {
        "static_argnums": static_argnums,
        "static_argnames": static_argnames,
        "donate_argnums": donate_argnums,
        "donate_argnames": donate_argnames,
    }
    given = {"in_shardings": in_shardings, "out_shardings": out_shardings}
    annotations = {name: value for name, value in given.items() if value is not None}
    wrap = functools.partial(Jitted, calling=calling, annotations=annotations, options=options)
    return wrap if function is None else wrap(function)


def _own_cluster(devices: Sequence[Any]) -> str:
    import jax

    devices = devices or jax.devices()
    kind = devices[0].device_kind
    chip = next((chip for part, chip in _CHIPS.items() if part in kind), None)
    if chip is None:
        raise _native.Error(f"there is no preset for {kind}; give a cluster file as `cluster`")
    return f"{chip}:{max(len(devices) // (2 if chip in _TWO_DEVICES else 1), 1)}"


def _inline_manual_computation(block: Any) -> None:
    """For one device, XLA skips the pass that would remove it, and then cannot compile it."""
    manual = next(op for op in block.operations if op.operation.name == "sdy.manual_computation")
    body = manual.regions[0].blocks[0]
    for tile, whole in zip(body.arguments, manual.operands, strict=True):
        tile.replace_all_uses_with(whole)
    *ops, end = body.operations
    for op in ops:
        op.move_before(manual)
    for whole, tile in zip(manual.results, end.operands, strict=True):
        whole.replace_all_uses_with(tile)
    manual.erase()


@functools.cache
def _primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import mlir
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import func

    def lower(context: Any, *operands: Any, call: _Call) -> Any:
        module, outer = ir.Module.parse(call.plan.partitioned()), context.module_context
        main: Any = ir.SymbolTable(module.operation)["main"]
        results = main.type.results
        # Donation and shardings belong to the outer function now.
        for ports in ("arg_attrs", "res_attrs"):
            if ports in main.attributes:
                del main.attributes[ports]
        if call.plan["devices"] == 1:
            _inline_manual_computation(main.entry_block)
        name = mlir.merge_mlir_modules(outer.module, "partitioned", module, outer.symbol_table)
        return func.CallOp(results, ir.FlatSymbolRefAttr.get(name), operands).results

    primitive = Primitive("shardwright_call")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, call: call.results)
    mlir.register_lowering(primitive, lower)
    return primitive
