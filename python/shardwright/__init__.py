"""A cluster-aware partitioning compiler for StableHLO programs.

Each function is the command of the same name, and takes its options as keyword arguments:

    plan = shardwright.plan(train_step, params, batch, cluster="tpu-v5p:64")
"""

from ._answers import Answer, BudgetExceeded, Diff, Quantization, Sweep
from ._commands import compile, diff, explain, list, plan, quantize, run, serve, sweep, verify
from ._jit import Jitted, jit
from ._native import Error, __version__
from ._options import Options
from ._placements import Replicate, Shard
from ._plan import Plan, SlowSpecsWarning

__all__ = [
    "Answer",
    "BudgetExceeded",
    "Diff",
    "Error",
    "Jitted",
    "Options",
    "Plan",
    "Quantization",
    "Replicate",
    "Shard",
    "SlowSpecsWarning",
    "Sweep",
    "__version__",
    "compile",
    "diff",
    "explain",
    "jit",
    "list",
    "plan",
    "quantize",
    "run",
    "serve",
    "sweep",
    "verify",
]
