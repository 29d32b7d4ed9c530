"""Times each family of ops on the cpu backend beside XLA:CPU, on small and large shapes.

Usage: python benches/ops.py BINARY [FILTER]
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

RUNS = 15
Shape = tuple[int, ...]
Case = tuple[str, Callable[..., Any], list[Shape]]


def cases(n: int) -> Iterator[Case]:
    """Each family on matrices of side `n`."""
    square, image = (n, n), (1, n // 16, n // 16, 64)
    rows = np.arange(n) * 7 % n
    yield "add", lambda x, y: x * y + x, [square, square]
    yield "gelu", jax.nn.gelu, [square]
    yield "row sum", lambda x: x.sum(1), [square]
    yield "column sum", lambda x: x.sum(0), [square]
    yield "softmax", jax.nn.softmax, [square]
    yield "transpose", lambda x: x.T, [square]
    yield "matmul", jnp.matmul, [square, square]
    yield "matvec", jnp.matmul, [(1, n), square]
    yield "batched matmul", lambda x, y: jnp.einsum("bqd,bkd->bqk", x, y), [(8, n // 4, 64)] * 2
    numbers = ("NHWC", "HWIO", "NHWC")
    convolve = lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers)
    yield "convolution", convolve, [image, (3, 3, 64, 64)]
    yield "max pool", lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"), [image]
    yield "gather", lambda x: x[rows], [square]
    yield "scatter", lambda x, y: x.at[rows].add(y), [square, square]
    yield "concatenate", lambda x, y: jnp.concatenate([x, y], 1), [square, square]
    yield "argmax", lambda x: x.argmax(1), [square]
    yield "cumsum", lambda x: x.cumsum(1), [square]
    yield "sort", lambda x: jnp.sort(x, 1), [(n // 4, n)]
    yield "top-k", lambda x: lax.top_k(x, 8), [square]


def compare(binary: str, function: Callable[..., Any], shapes: list[Shape], dtype: Any) -> tuple[float, float]:
    """The median seconds of ours and of XLA's."""
    random = np.random.default_rng(0)
    # As `run` draws its own.
    arguments = [jnp.asarray(random.uniform(0, 0.1, shape), dtype) for shape in shapes]
    lowered = jax.jit(function).lower(*arguments)
    compiled, times = lowered.compile(), []
    for _ in range(RUNS + 1):
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        times.append(time.perf_counter() - start)
    command = [binary, "run", "-", "--time", str(RUNS), "--json"]
    ours = subprocess.run(command, input=lowered.as_text(), capture_output=True, text=True, check=True)
    return json.loads(ours.stdout)["run_seconds"], statistics.median(times[1:])


def main(binary: str, only: str = "") -> None:
    """Prints a Markdown table of our time, and how many times as fast as XLA that is."""
    columns = [(n, dtype) for dtype in (jnp.float32, jnp.bfloat16) for n in (256, 2048)]
    print("| Op |", " | ".join(f"{np.dtype(dtype).name}, {n}" for n, dtype in columns), "|\n" + "| --- " * 5 + "|")
    for row in zip(*(cases(n) for n, _ in columns), strict=True):
        if only in row[0][0]:
            pairs = [compare(binary, case[1], case[2], dtype) for case, (_, dtype) in zip(row, columns, strict=True)]
            print(f"| {row[0][0]} |", " | ".join(f"{a * 1e3:.3g} ms, {b / a:.1f}x" for a, b in pairs), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
