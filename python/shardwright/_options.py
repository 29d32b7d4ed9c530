"""Keyword arguments as the command line's options."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Path = str | PathLike[str]
Settings = list[tuple[str, str]]

# An entry of these is one use of the option. Other options take all their entries at once.
_REPEATED = {"shard", "shape", "shared", "set", "include", "exclude"}


class Options(TypedDict, total=False):
    """The options of every command. `shardwright plan --help` describes them."""

    cluster: Path | None
    slices: int
    memory: int | str
    slow: str | Mapping[str, float]
    set: str | Mapping[str, object]
    all_chips: bool
    mesh: str | Mapping[str, int]
    devices: Sequence[int]
    shard: str | Sequence[str] | Mapping[str, Any]
    strategy: Literal["search", "propagate"]
    ignore_annotations: bool
    host_embeddings: bool | int | str
    no_placement: bool
    no_rewrite: bool
    fast_math: bool
    no_rule: str | Sequence[str]
    rules: Path
    explain_rewrites: bool
    kernels: Path
    trips: int | str | Mapping[str, int]
    imbalance: float
    dynamic_size: int
    shape: str | Mapping[str, Sequence[int]]
    grad: bool | str | Sequence[str]
    replicas: int
    shared: str | Sequence[str]
    batch_arguments: str | Sequence[str]
    step: Literal["train", "prefill", "decode", "forward"]
    batch: int
    seq: int
    dtype: str
    weight_dtype: str
    cache_dtype: str
    context: int
    parallel: str | Mapping[str, int]
    microbatch: int
    interleave: int
    schedule: Path
    remat: str | Sequence[str]
    offload: str | Sequence[str]
    attention: Literal["flash", "unfused"]


class Workload(TypedDict, total=False):
    """The requests of a service, and the limits on their latency. `shardwright serve --help` describes them."""

    prompt: int
    generate: int
    prefill_cluster: Path
    prefill_parallel: str | Mapping[str, int]
    max_token_time: float | str
    max_first_token: float | str


class ServingOptions(Options, Workload, total=False):
    """Both."""


class Narrowing(TypedDict, total=False):
    """What to quantize, and how. `shardwright quantize --help` describes them."""

    weights: Path
    scheme: Literal["static-int8", "dynamic-int8", "weight-int8", "weight-int4", "fp8"]
    block: int
    ranges: Literal["min-max", "mean", "percentile", "mse"]
    include: str | Sequence[str]
    exclude: str | Sequence[str]
    max_error: float


class QuantizeOptions(Options, Narrowing, total=False):
    """Those, with the options of every command."""


def settings(options: Mapping[str, object]) -> Settings:
    """Returns each option with its value as it is typed. `None` and `False` leave an option out."""
    pairs = []
    for name, value in options.items():
        if value is None or value is False:
            continue
        words = [""] if value is True else _entries(name, value)
        pairs += [(name, word) for word in words] if name in _REPEATED or not words else [(name, ",".join(words))]
    return pairs


def spell(name: str, value: object) -> str:
    """Returns one value of an option as it is typed."""
    return str(value).lower() if isinstance(value, bool) else ",".join(_entries(name, value))


def _entries(name: str, value: object) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{key}={_entry(name, item)}" for key, item in value.items()]
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [str(item) for item in value]
    return [str(value)]


def _entry(name: str, value: Any) -> str:
    if isinstance(value, str) or name not in ("shard", "shape"):
        return spell(name, value)
    return "x".join(map(str, value)) if name == "shape" else ",".join(map(_axes, value))


def _axes(entry: object) -> str:
    """Spells one entry of a `PartitionSpec`."""
    if entry is None or isinstance(entry, str):
        return entry or "_"
    return "+".join(entry) if isinstance(entry, tuple) else "?"
