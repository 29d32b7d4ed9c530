"""Times each Python call beside its command, and a sweep's rate. It needs the package installed, and no JAX.

python benches/calls.py target/release/shardwright
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import shardwright

STEP = str(Path(__file__).parent.parent / "examples" / "qwen3_train.mlir.gz")
STRATEGIES = [f"dp={dp},fsdp={256 // dp // tp},tp={tp}" for dp in (1, 2, 4, 8) for tp in (1, 2, 4, 8)]
BATCHES = [256, 512, 1024, 2048]


def median(call: Callable[[], object], runs: int = 5) -> float:
    """Returns the median seconds of a call."""

    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(runs))


def main(binary: str) -> None:
    """Prints one row for each call."""
    on: shardwright.Options = {"cluster": "tpu-v5e:8"}
    step = f"{STEP} --cluster tpu-v5e:8"
    vary = " ".join([*(f"parallel={it}" for it in STRATEGIES), *(f"batch={it}" for it in BATCHES)])
    calls: dict[str, Callable[[], object]] = {
        f"plan {step}": lambda: shardwright.plan(STEP, **on).step_seconds,
        f"compile {step} --emit partitioned": lambda: shardwright.compile(STEP, emit="partitioned", **on),
        f"verify {step}": lambda: shardwright.verify(STEP, **on),
        f"explain {step}": lambda: shardwright.explain(STEP, **on),
        f"diff {STEP} {step}": lambda: shardwright.diff(shardwright.plan(STEP, **on), shardwright.plan(STEP, **on)),
        "plan llama3.1-70b --cluster tpu-v5p:256": lambda: shardwright.plan("llama3.1-70b", cluster="tpu-v5p:256"),
        f"sweep llama3.1-70b --cluster tpu-v5p:256 --vary {vary}": lambda: shardwright.sweep(
            "llama3.1-70b", cluster="tpu-v5p:256", vary={"parallel": STRATEGIES, "batch": BATCHES}
        ),
    }
    for line, call in calls.items():
        words = [binary, *line.split()]
        command = median(lambda: subprocess.run(words, capture_output=True, check=True))  # noqa: B023
        rate = f"  {len(STRATEGIES) * len(BATCHES) / command:.0f} points a second" if words[1] == "sweep" else ""
        print(f"{words[1]:8}{Path(words[2]).name:22}{command * 1e3:7.0f} ms  Python {median(call) * 1e3:7.0f} ms{rate}")


if __name__ == "__main__":
    main(sys.argv[1])
