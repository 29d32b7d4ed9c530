"""The commands.

A program is a JAX function followed by its arguments, which may be abstract; a traced, lowered or exported one; a path;
a built-in model's name; or StableHLO text.
"""

from __future__ import annotations

import builtins
import importlib
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _native
from ._answers import Answer, Diff, Quantization, Sweep
from ._options import Narrowing, Options, Path, QuantizeOptions, ServingOptions, Settings, Workload, settings, spell
from ._plan import Plan
from ._source import Source, is_function, load

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ELEMENTS = {
    "bool": "i1",
    "bfloat16": "bf16",
    "float8_e4m3fn": "f8E4M3FN",
    "float8_e5m2": "f8E5M2",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": f"{sign}i{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)},
}


def plan(program: Any, /, *args: Any, output: Path | None = None, **options: Unpack[Options]) -> Plan:
    """Optimizes, shards, partitions and simulates a program. `output` saves the plan."""
    source = load(program, args, options.get("cluster"), options.get("grad"))
    return Plan(source.program.plan(settings(options), output), source)


def compile(program: Any, /, *args: Any, emit: str, **options: Unpack[Options]) -> str:
    """Returns the text of a program at the stage `emit`."""
    text, shortfall = load(program, args, options.get("cluster"), options.get("grad")).program.compile(
        emit, settings(options)
    )
    if shortfall:
        warnings.warn(shortfall, stacklevel=2)
    return text


def verify(program: Any, /, *args: Any, **options: Unpack[Options]) -> Answer:
    """Shows that the partitioned program equals the original: it does if `unchecked` is zero."""
    return Answer(load(program, args, options.get("cluster"), options.get("grad")).program.verify(settings(options)))


def explain(
    program: Any,
    /,
    *args: Any,
    value: str | int | None = None,
    peak: bool = False,
    top: int | None = None,
    **options: Unpack[Options],
) -> Answer:
    """Says why each collective is there; or how a `value` is split; or what fills the memory at its `peak`."""
    question = settings({"value": value, "peak": peak, "top": top})
    return Answer(
        load(program, args, options.get("cluster"), options.get("grad")).program.explain(question, settings(options))
    )


def serve(model: Path, /, **options: Unpack[ServingOptions]) -> Answer:
    """Plans prefill and decoding of a model as a service: its latency, its throughput and its largest batch."""
    return Answer(load(model, (), None).program.serve(*_apart(options)))


def sweep(
    program: Any,
    /,
    *args: Any,
    vary: Mapping[str, object],
    serve: bool = False,
    progress: Callable[[int, int], object] | None = None,
    **options: Unpack[ServingOptions],
) -> Sweep:
    """Plans every combination of the values in `vary`, whose keys are options or keys of the cluster's file.

    With `serve`, or any option of serving, each point is a service.
    `progress` is told the points that are done and their total. By default a terminal shows them.
    """
    values = {name: [spell(name, value) for value in _each(given)] for name, given in vary.items()}
    cluster = options.get("cluster") or next(iter(values.get("cluster", ())), None)
    source = load(program, args, cluster, options.get("grad", values.get("grad")))
    workload, others = _apart(options)
    requests = workload if serve or workload else None
    return Sweep(source.program.sweep([*values.items()], requests, others, progress or _show_progress))


def diff(
    before: Any,
    after: Any,
    *,
    max_slowdown: float | None = None,
    allow_uncosted: Sequence[str] = (),
    **options: Unpack[Options],
) -> Diff:
    """Compares two plans, line by line. With `max_slowdown`, in percent, `budget` has the verdict.

    A side may also be a program that needs no arguments, which is planned with the `options`.
    """
    if options and (isinstance(before, Plan) or isinstance(after, Plan)):
        raise TypeError(f"`{next(iter(options))}` cannot change a Plan; give it to `plan`")
    before, after = (side if isinstance(side, Plan) else plan(side, **options) for side in (before, after))
    tolerance = settings({"max_slowdown": max_slowdown, "allow_uncosted": allow_uncosted})
    return Diff(*before._native.diff(after._native, tolerance))


def run(program: Any, /, *args: Any, backend: str = "cpu", **options: Unpack[Options]) -> Any:
    """Executes a program on this machine with one of the backends, and returns NumPy arrays.

    A function takes its own arguments. Any other program takes one array for each of its arguments. With `grad`, a
    function gives its results and a list of the gradients.
    """
    if backend == "xla":
        os.environ.setdefault("SHARDWRIGHT_PYTHON", sys.executable)
    source = load(program, args if is_function(program) else (), options.get("cluster") or "cpu:1", options.get("grad"))
    outputs = [_array(*output) for output in source.program.run(_inputs(source, args), backend, settings(options))]
    if source.out_tree is None:
        return outputs
    own, gradients = outputs[: source.out_tree.num_leaves], outputs[source.out_tree.num_leaves :]
    return (source.out_tree.unflatten(own), gradients) if gradients else source.out_tree.unflatten(own)


def quantize(
    program: Any, samples: Iterable[Any], /, *, narrow_weights: bool = False, **options: Unpack[QuantizeOptions]
) -> Quantization:
    """Makes dots and convolutions narrow, as far as the `samples`, taken one at a time, show that to be harmless.

    A sample is a tuple of the arguments that `run` takes, a lone argument, or the path of a file of inputs.
    """
    stream = (x if isinstance(x, tuple | str | os.PathLike) else (x,) for x in samples)
    first = next(stream, None)
    if first is None:
        raise _native.Error("there are no samples to calibrate with")
    if is_function(program) and not isinstance(first, tuple):
        raise TypeError("a function is traced with its first sample, which must hold arrays")
    source = load(
        program, first if isinstance(first, tuple) and is_function(program) else (), "cpu:1", options.get("grad")
    )
    inputs = (_inputs(source, x) if isinstance(x, tuple) else x for x in itertools.chain([first], stream))
    asked, others = _apart(options, Narrowing)
    answer, text, weights = source.program.quantize(inputs, asked, narrow_weights, others)
    return Quantization(answer, text, {name: _array(*weight) for name, weight in weights})


def list(topic: str | None = None) -> Answer:
    """Lists the built-in `models`, `chips`, `schedules`, `rules`, `stages` or `backends`."""
    return Answer(_native.listing(topic))


def _each(given: object) -> Iterable[object]:
    """Returns the values in a list, or the lone one. A dict is one value, as in `{"fsdp": 8}`."""
    return given if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]


def _apart(options: Mapping[str, object], kind: type = Workload) -> tuple[Settings, Settings]:
    """Returns the options of one kind, and the others."""
    pairs, names = settings(options), kind.__annotations__
    return [pair for pair in pairs if pair[0] in names], [pair for pair in pairs if pair[0] not in names]


def _inputs(source: Source, args: Sequence[Any]) -> builtins.list[tuple[str, builtins.list[int], bytes]]:
    """Returns the element type, the shape and the bytes of each argument of the program."""
    if source.in_tree is not None:
        import jax

        leaves = zip(jax.tree.leaves(args), source.arguments, strict=True)
        arrays = [jax.numpy.asarray(leaf) for leaf in (*source.constants, *(x for x, at in leaves if at is not None))]
        args = tuple(
            jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in arrays
        )
    return [(_ELEMENTS.get(x.dtype.name, x.dtype.name), [*x.shape], x.tobytes()) for x in map(_native_order, args)]


def _array(element: str, shape: Sequence[int], data: bytes) -> Any:
    import numpy as np

    dtype = next((name for name, known in _ELEMENTS.items() if known == element), element)
    # NumPy knows the narrow types by name only once this is imported.
    if dtype.startswith(("bfloat", "float8", "int4", "uint4")):
        importlib.import_module("ml_dtypes")
    return np.frombuffer(data, dtype).reshape(shape)


def _native_order(value: Any) -> Any:
    import numpy as np

    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty() and total:
        print(f"\r{done} of {total} points", end="\r\033[K" if done == total else "", file=sys.stderr)
