"""Programs, from whatever the user has. JAX is imported only for JAX's own objects."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from . import _native
from ._gradients import lower_for_grad


@dataclass(frozen=True)
class Source:
    """A program, and how its arguments and results map to pytrees."""

    program: _native.Program
    in_tree: Any = None
    out_tree: Any = None
    # For each leaf of `in_tree`, the argument that it is, if the program has it.
    arguments: Sequence[int | None] = ()
    # The closed-over arrays, which are the first arguments.
    constants: Sequence[Any] = ()
    # The devices of the program's own mesh, in order.
    devices: Sequence[Any] = ()


def load(program: Any, args: Sequence[Any], cluster: object, grad: object = None) -> Source:
    """Returns the source of a function with its `args`, a lowered or exported program, a path, a name or text."""
    if is_function(program):
        import jax

        jitted = program if hasattr(program, "trace") else jax.jit(program, keep_unused=True)
        return of_traced(jitted.trace(*args), platform_of(cluster), grad)
    if args:
        raise TypeError("only a function takes arguments; give options by keyword")
    if isinstance(program, str) and "\n" in program:
        return Source(_native.Program.of_text("<text>", program))
    if isinstance(program, str | os.PathLike):
        os.environ.setdefault("SHARDWRIGHT_PYTHON", sys.executable)
        opened = _native.Program.open(program)
        for warning in opened.warnings():
            warnings.warn(warning, stacklevel=3)
        return Source(opened)
    if hasattr(program, "lower") and not isinstance(program, bytes | bytearray):
        return of_traced(program, platform_of(cluster), grad)
    if hasattr(program, "compiler_ir"):
        return of_lowered(program, "lowered")
    if hasattr(program, "mlir_module"):
        if len(program.platforms) > 1:
            raise _native.Error("this export is for several platforms, and a plan is for one; export it for that one")
        native = _native.Program.of_text(program.fun_name, program.mlir_module())
        return Source(native, program.in_tree, program.out_tree, _numbers(program.in_tree, program.module_kept_var_idx))
    kind = type(program).__name__
    hint = "; save it with `output=FILE`, and give that" if kind == "Plan" else ""
    raise TypeError(f"a program is a function, a lowered or exported one, a path or a model's name, not a {kind}{hint}")


def is_function(program: Any) -> bool:
    """Returns whether a program has yet to be traced."""
    return callable(program) and not hasattr(program, "out_tree")


def of_traced(traced: Any, platform: str, grad: object = None) -> Source:
    """Lowers a traced function for a platform, which need not be present."""
    is_plain = grad is None or grad is False
    lowered = traced.lower(lowering_platforms=(platform,)) if is_plain else lower_for_grad(traced, platform)
    return of_lowered(lowered, traced.fun_name)


def of_lowered(lowered: Any, name: str) -> Source:
    """Returns the source of a `jax.stages.Lowered`."""
    # JAX has no public way to the closed-over arrays, the arguments that it kept, or the order of the devices.
    lowering = lowered._lowering
    kept, constants = sorted(lowering.compile_args["kept_var_idx"]), lowering.const_args
    return Source(
        _native.Program.of_text(name, lowered.as_text(debug_info=True)),
        lowered.in_tree,
        lowered.out_tree,
        _numbers(lowered.in_tree, kept, len(constants)),
        constants,
        tuple(lowering._device_list or ()),
    )


def platform_of(cluster: object) -> str:
    """Returns JAX's name for the platform of a cluster."""
    spec = str(cluster or "ideal").strip()
    kind = _native.chip_kind(spec if spec.lower().endswith(".toml") else f"{spec.partition(':')[0]}:1")
    return {"gpu": "cuda", "cpu": "cpu"}.get(kind, "tpu")


def _numbers(in_tree: Any, kept: Sequence[int], constants: int = 0) -> list[int | None]:
    """Numbers the leaves. `kept` counts the closed-over arrays too, which come first."""
    numbers = {index - constants: number for number, index in enumerate(kept)}
    return [numbers.get(leaf) for leaf in range(in_tree.num_leaves)]
