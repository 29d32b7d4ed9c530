"""Times every command as its input grows tenfold, and prints how much faster than the input its cost grows.

python benches/scaling.py target/release/shardwright [PATTERN]

PATTERN is a regular expression over the rows. Times are CPU seconds of the whole process, on all threads.
Memory is never less than this script's own, with which each command starts.
"""

import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

X, W = "tensor<64x32xf32>", "tensor<32x32xf32>"
TIMEOUT = 60


def layer(at: int, x: str, w: str) -> str:
    """Returns ten ops that read `x` and `w` and give `%y{at}`: a product, an activation, a norm and a residual."""
    return f"""
    %a{at} = stablehlo.dot_general {x}, {w}, contracting_dims = [1] x [0] : ({X}, {W}) -> {X}
    %b{at} = stablehlo.tanh %a{at} : {X}
    %c{at} = stablehlo.multiply %b{at}, %b{at} : {X}
    %d{at} = stablehlo.reduce(%c{at} init: %one) applies stablehlo.add across dimensions = [1]
        : ({X}, tensor<f32>) -> tensor<64xf32>
    %e{at} = stablehlo.rsqrt %d{at} : tensor<64xf32>
    %f{at} = stablehlo.broadcast_in_dim %e{at}, dims = [0] : (tensor<64xf32>) -> {X}
    %g{at} = stablehlo.multiply %b{at}, %f{at} : {X}
    %h{at} = stablehlo.transpose {w}, dims = [1, 0] : ({W}) -> {W}
    %i{at} = stablehlo.dot_general %g{at}, %h{at}, contracting_dims = [1] x [0] : ({X}, {W}) -> {X}
    %y{at} = stablehlo.add {x}, %i{at} : {X}"""


def module(weights: int, body: list[str], results: list[str]) -> str:
    """Returns a program on a mesh of eight, with a split batch and split weights. Its first result is a loss."""
    split = '{sdy.sharding = #sdy.sharding<@mesh, [{"%s"}, {}]>}'
    arguments = ", ".join([f"%x: {X} {split % 'data'}", *(f"%w{at}: {W} {split % 'model'}" for at in range(weights))])
    types = ", ".join(["tensor<f32>", *[X] * (len(results) - 1)])
    return f"""module {{
  sdy.mesh @mesh = <["data"=4, "model"=2]>
  func.func @main({arguments}) -> ({types}) {{
    %one = stablehlo.constant dense<1.0> : tensor<f32>{"".join(body)}
    %loss = stablehlo.reduce({results[0]} init: %one) applies stablehlo.add across dimensions = [0, 1]
        : ({X}, tensor<f32>) -> tensor<f32>
    return {", ".join(["%loss", *results[1:]])} : {types}
  }}
}}"""


def deep(ops: int) -> str:
    """Returns layers in a row, each with a weight of its own."""
    count = ops // 10
    return module(
        count, [layer(at, f"%y{at - 1}" if at else "%x", f"%w{at}") for at in range(count)], [f"%y{count - 1}"]
    )


def tied(ops: int) -> str:
    """Returns layers in a row that all read one weight."""
    count = ops // 10
    return module(1, [layer(at, f"%y{at - 1}" if at else "%x", "%w0") for at in range(count)], [f"%y{count - 1}"])


def wide(ops: int) -> str:
    """Returns layers side by side, which all read one input and are all returned."""
    count = ops // 10
    return module(count, [layer(at, "%x", f"%w{at}") for at in range(count)], [f"%y{at}" for at in range(count)])


def loops(ops: int) -> str:
    """Returns counted loops in a row, each of one layer."""
    count, index = ops // 16, "tensor<i32>"
    body = [f"\n    %k{value} = stablehlo.constant dense<{value}> : {index}" for value in (0, 1, 2)]
    for at in range(count):
        body.append(f"""
    %l{at}:2 = stablehlo.while(%n{at} = %k0, %v{at} = {f"%l{at - 1}#1" if at else "%x"}) : {index}, {X}
    cond {{
      %p{at} = stablehlo.compare LT, %n{at}, %k2 : ({index}, {index}) -> tensor<i1>
      stablehlo.return %p{at} : tensor<i1>
    }} do {{{layer(at, f"%v{at}", f"%w{at}")}
      %m{at} = stablehlo.add %n{at}, %k1 : {index}
      stablehlo.return %m{at}, %y{at} : {index}, {X}
    }}""")
    return module(count, body, [f"%l{count - 1}#1"])


SHAPES: list[Callable[[int], str]] = [deep, tied, wide, loops]
OPS = [3_000, 30_000, 300_000]
KEPT = "--cluster tpu-v5e:8 --strategy propagate"
ON_PROGRAMS = [
    "plan {} --cluster tpu-v5e:8 --ignore-annotations",
    f"plan {{0}} {KEPT} -o {{0}}.plan --report out.html --trace out.json --chakra out",
    "plan {}.plan",
    "plan {} --cluster h100:8",
    f"plan {{}} {KEPT} --grad",
    f"plan {{}} {KEPT} --microbatch 4 --batch-arguments 0",
    f"plan {{}} {KEPT} --explain-rewrites",
    "plan {} --cluster tpu-v5e:32 --strategy propagate --parallel pp=4 --microbatch 4 --batch-arguments 0",
    f"compile {{}} {KEPT} --emit partitioned",
    f"compile {{}} {KEPT} --emit annotated",
    f"compile {{}} {KEPT} --emit tpu",
    "compile {} --cluster h100:8 --strategy propagate --emit cuda",
    f"verify {{}} {KEPT}",
    f"explain {{}} {KEPT}",
    f"diff {{0}} {{0}} {KEPT}",
    "run {} --strategy propagate",
    "run {} --backend reference",
]
DEVICES = [1_024, 10_240, 102_400]
ON_CLUSTERS = [
    "plan llama3.1-405b --cluster tpu-v5p:{0} --slices {1}",
    "plan llama3.1-405b --cluster h100:{0}",
    "plan llama3.1-8b --cluster tpu-v5p:{0} --slices {1} --parallel dp={1},fsdp=1024 --report out.html --trace out.json",
    "plan llama3.1-8b --cluster h100:{0} --parallel dp={1},fsdp=128,pp=8",
    "plan llama3.1-8b --cluster tpu-v5p:{0} --slices {1} --parallel dp={1},fsdp=1024 --slow chip:5=0.5,link:0-1=0.25",
    "compile mixtral-8x7b --cluster h100:{0} --parallel dp={1},fsdp=128,ep=8 --emit partitioned",
    "explain llama3.1-8b --cluster h100:{0} --parallel dp={1},fsdp=256,tp=4",
]
MICROBATCHES = [16, 160, 1_600]
ON_BATCHES = [
    "plan gpt3-175b --cluster a100-80g:64 --parallel pp=8,tp=8 --seq 2048 --microbatch 1 --remat full --batch {}",
    "plan llama3.1-8b --cluster tpu-v5p:16 --parallel pp=4,fsdp=4 --microbatch 1 --batch {}0 --trace out.json",
    "plan llama3.1-8b --cluster tpu-v5p:16 --parallel fsdp=16 --microbatch 1 --batch {}00",
]


def measure(words: list[str], folder: str) -> tuple[float, float, str]:
    """Returns the CPU seconds and peak MiB of a command, and its error if it fails."""
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(words, cwd=folder, stdout=subprocess.DEVNULL, stderr=errors)
        timer = threading.Timer(TIMEOUT, process.kill)
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        timer.cancel()
        errors.seek(0)
        failed = os.waitstatus_to_exitcode(status) not in (0, 1)
        error = (errors.readline().decode().strip() or "stopped") if failed else ""
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, error


def rows(folder: str) -> Iterator[tuple[str, list[str]]]:
    """Yields the name of each row, and its command at each size."""
    for shape in SHAPES:
        names = [f"{shape.__name__}_{ops}.mlir" for ops in OPS]
        for name, ops in zip(names, OPS):
            Path(folder, name).write_text(shape(ops))
        for line in ON_PROGRAMS:
            yield "ops: " + line.format(shape.__name__), [line.format(name) for name in names]
    for line in ON_CLUSTERS:
        yield "devices: " + line.format("N", "N/1024"), [line.format(count, count // 1024) for count in DEVICES]
    for line in ON_BATCHES:
        yield "microbatches: " + line.format("N"), [line.format(count) for count in MICROBATCHES]


def main(binary: str, pattern: str = "") -> None:
    """Prints one row for each command: its cost at each size, and the growth over the last tenfold step."""
    with tempfile.TemporaryDirectory() as folder:
        for name, lines in rows(folder):
            if not re.search(pattern, name):
                continue
            costs: list[tuple[float, float]] = []
            for line in lines:
                seconds, memory, error = measure([str(Path(binary).resolve()), *line.split()], folder)
                costs.append((seconds, memory))
                # What is slow already would only time out at the next size.
                if error or seconds * 10 > TIMEOUT:
                    break
            cells = "".join(f"{seconds:7.2f} s{memory:6.0f} MiB" for seconds, memory in costs)
            growth = "".join(f"{last / first:6.1f}x" for first, last in zip(*costs[-2:])) if len(costs) > 1 else ""
            print(f"{cells:57}{growth:14}  {name}  {error}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
