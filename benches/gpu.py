"""Times products and whole steps with XLA on this machine's GPU, beside what `plan` predicts. It needs JAX.

python benches/gpu.py target/release/shardwright h100
"""

import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import backend
from jax.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir

SHAPES = 24
# Products in one program, each of its own operands, so that neither the cache nor Python's dispatch sets the time.
PRODUCTS = 8
ROWS = [16, 48, 200, 640, 1500, 3072, 6000, 12288]
WIDTHS = [1280, 2304, 3584, 5120, 6912, 11008]
STEPS = [
    "gpt2 --batch 16 --seq 1024 --remat none",
    "qwen3-0.6b --batch 4 --seq 2048 --remat full",
    "llama3.1-8b --step forward --batch 2 --seq 2048",
    "llama3.1-8b --step decode --batch 32 --seq 2048",
]
DTYPES = {"bf16": jnp.bfloat16, "f32": jnp.float32, "i32": jnp.int32}


def shardwright(command: str, text: str = "") -> str:
    """Returns what a command prints for one chip."""
    words = [sys.argv[1], *command.split(), "--cluster", f"{sys.argv[2]}:1"]
    return subprocess.run(words, input=text, text=True, stdout=subprocess.PIPE, check=True).stdout


def draw(number: int, shape: tuple[int, ...], dtype: Any) -> Any:
    """Returns normal floats, or integers that are valid as tokens and positions."""
    key = jax.random.key(number, impl="rbg")
    if dtype == jnp.int32:
        return jax.random.randint(key, shape, 0, 2048)
    return 0.02 * jax.random.normal(key, shape, dtype)


def seconds(call: Callable[[], Any], calls: int) -> float:
    """Returns the time of one of `calls` that are queued together."""
    start = time.perf_counter()
    for _ in range(calls):
        results = call()
    jax.block_until_ready(results)
    return (time.perf_counter() - start) / calls


def product(rows: int, depth: int, columns: int) -> tuple[float, float]:
    """Returns the measured and the predicted time of one product."""
    pairs = [(draw(n, (rows, depth), jnp.bfloat16), draw(~n, (depth, columns), jnp.bfloat16)) for n in range(PRODUCTS)]
    lowered = jax.jit(lambda pairs: [x @ w for x, w in pairs]).lower(pairs)
    compiled = lowered.compile()
    warm = min(seconds(lambda: compiled(pairs), 3) for _ in range(2))
    measured = statistics.median(seconds(lambda: compiled(pairs), 1 + int(0.1 / warm)) for _ in range(5))
    return measured / PRODUCTS, json.loads(shardwright("plan - --json", lowered.as_text()))["step_seconds"] / PRODUCTS


def step(model: str) -> tuple[float, float]:
    """Returns the measured and the predicted time of a model's step. XLA has no kernel for our flash attention."""
    text = shardwright(f"compile {model} --attention unfused --emit partitioned")
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        types = [
            (tuple(ty.shape), DTYPES[str(ty.element_type)])
            for ty in ir.SymbolTable(module.operation)["main"].type.inputs
        ]
    device = jax.devices()[0]
    loaded = device.client.compile_and_load(text, xla_client.DeviceList((device,)), backend.get_compile_options(1, 1))

    def once() -> float:
        # A step uses up what is donated to it.
        arguments = jax.block_until_ready([draw(number, *ty) for number, ty in enumerate(types)])
        return seconds(lambda: loaded.execute_sharded(arguments).disassemble_into_single_device_arrays(), 1)

    measured = statistics.median([once() for _ in range(8)][1:])
    return measured, json.loads(shardwright(f"plan {model} --attention unfused --json"))["step_seconds"]


def rows() -> Iterator[tuple[str, tuple[float, float]]]:
    """Yields each case's name and times."""
    choose = random.Random(0).choice
    for shape in [(count, choose(WIDTHS), choose(WIDTHS)) for count in ROWS for _ in range(SHAPES // len(ROWS))]:
        yield " x ".join(map(str, shape)), product(*shape)
    for model in STEPS:
        yield model, step(model)


if __name__ == "__main__":
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for name, (measured, predicted) in rows():
        error = predicted / measured - 1
        print(f"| {name} | {measured * 1e3:.4f} ms | {predicted * 1e3:.4f} ms | {error:+.1%} |", flush=True)
