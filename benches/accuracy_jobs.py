"""Each published measurement as a program and the options that `plan` takes with it."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

Row = dict[str, str]

AS_WRITTEN = ("--strategy", "propagate", "--no-rewrite")
ELEMENT_BYTES = {"bf16": 2, "f16": 2, "f32": 4}
# MaxText's and Megatron's names for what they recompute.
REMAT = {
    "full": "full",
    "attention_only": "attention",
    "minimal": "layer_input,query,key,value,out_proj,mlp_in,mlp_out",
}
CONFIGS = Path(__file__).resolve().parent.parent / "models" / "configs"
# Models whose rows give no sizes: a built-in config, and where the model differs from it.
MIXTURES: dict[str, tuple[str, dict[str, int]]] = {
    "deepseek-v3": ("deepseek3-671b", {}),
    "qwen3-235b-a22b": (
        "qwen3-30b-a3b",
        {"num_hidden_layers": 94, "hidden_size": 4096, "num_attention_heads": 64, "moe_intermediate_size": 1536},
    ),
}


@dataclass(frozen=True)
class Job:
    """One call of `plan`."""

    file: str
    text: str
    options: tuple[str, ...]
    # For the baselines: the bytes of a kernel's arguments and result, and the steps of a collective on a ring.
    bytes: int = 0
    ring_steps: int = 0


class Function:
    """StableHLO for a function on tensors of one element type."""

    def __init__(self, element: str, *arguments: tuple[int, ...]) -> None:
        self.element, self.arguments = element, len(arguments)
        self.shapes, self.lines = list(arguments), list[str]()

    def type(self, value: int) -> str:
        return tensor(self.shapes[value], self.element)

    def op(self, name: str, *operands: int, shape: tuple[int, ...] | None = None, form: str = "{}") -> int:
        """Adds an op, whose text is `form` around its operands. Its shape defaults to the first operand's."""
        result = len(self.shapes)
        self.shapes.append(self.shapes[operands[0]] if shape is None else shape)
        text = form.replace("{}", ", ".join(f"%v{operand}" for operand in operands))
        types = f"({', '.join(map(self.type, operands))}) -> {self.type(result)}"
        self.lines.append(f"%v{result} = stablehlo.{name} {text} : {types}")
        return result

    def dot(self, lhs: int, rhs: int) -> int:
        *batch, rows, _ = self.shapes[lhs]
        at = len(batch)
        form = f"{{}}, batching_dims = {[*range(at)]} x {[*range(at)]}, contracting_dims = [{at + 1}] x [{at}]"
        return self.op("dot_general", lhs, rhs, shape=(*batch, rows, self.shapes[rhs][-1]), form=form)

    def along_rows(self, combiner: str, value: int) -> int:
        """Combines each row, and repeats the answer along it."""
        shape, zero = self.shapes[value], len(self.shapes)
        self.shapes.append(())
        self.lines.append(f"%v{zero} = stablehlo.constant dense<0.0> : {self.type(zero)}")
        form = f"(%v{value} init: %v{zero}) applies stablehlo.{combiner} across dimensions = [{len(shape) - 1}]"
        reduced = self.op("reduce", value, zero, shape=shape[:-1], form=form)
        return self.op("broadcast_in_dim", reduced, shape=shape, form=f"{{}}, dims = {[*range(len(shape) - 1)]}")

    def softmax(self, value: int) -> int:
        powers = self.op("exponential", self.op("subtract", value, self.along_rows("maximum", value)))
        return self.op("divide", powers, self.along_rows("add", powers))

    def job(self, chip: str) -> Job:
        """The job that returns the last value."""
        last, parameters = len(self.shapes) - 1, (f"%v{at}: {self.type(at)}" for at in range(self.arguments))
        head = f"func.func @main({', '.join(parameters)}) -> {self.type(last)} {{"
        text = "\n".join([head, *self.lines, f"return %v{last} : {self.type(last)}", "}"])
        elements = sum(map(math.prod, [*self.shapes[: self.arguments], self.shapes[last]]))
        return Job("op.mlir", text, ("--cluster", f"{chip}:1", *AS_WRITTEN), elements * ELEMENT_BYTES[self.element])


def tensor(shape: tuple[int, ...], element: str) -> str:
    return f"tensor<{'x'.join([*map(str, shape), element])}>"


def kernel_job(row: Row) -> Job | None:
    element = row["dtype"] or "f32"
    match row["op"], [int(size) for size in re.findall(r"\d+", row["shape"] or "{m} {k} {n}".format(**row))]:
        case "matmul", [m, k, n]:
            code = Function(element, (m, k), (k, n))
            code.dot(0, 1)
        case "copy", [size]:
            code = Function(element, (size // 4096, 1024))
        case "gated_ffn", [tokens, model, hidden]:
            code = Function(element, (tokens, model), (model, 2 * hidden), (hidden, model))
            both = code.dot(0, 1)
            gate, up = (
                code.op("slice", both, shape=(tokens, hidden), form=f"{{}} [0:{tokens}, {start}:{start + hidden}]")
                for start in (0, hidden)
            )
            code.dot(code.op("multiply", code.op("multiply", gate, code.op("logistic", gate)), up), 2)
        case "softmax", [rows, columns]:
            code = Function(element, (rows, columns))
            code.softmax(0)
        case "layernorm", [rows, columns]:
            code = Function(element, (rows, columns))
            centred = code.op("subtract", 0, code.along_rows("add", 0))
            squares = code.along_rows("add", code.op("multiply", centred, centred))
            code.op("multiply", centred, code.op("rsqrt", squares))
        case "attention", [heads, seq, width]:
            code = Function(element, (heads, seq, width), (heads, width, seq), (heads, seq, width))
            code.dot(code.softmax(code.dot(0, 1)), 2)
        case "conv2d", [batch, height, width, inputs, outputs, 3, 1, 1]:
            code = Function(element, (batch, height, width, inputs), (3, 3, inputs, outputs))
            form = (
                "({}) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, 1], [1, 1]]}"
                " {batch_group_count = 1 : i64, feature_group_count = 1 : i64}"
            )
            code.op("convolution", 0, 1, shape=(batch, height, width, outputs), form=form)
        case _:
            return None
    return code.job(row["chip"])


def collective_job(row: Row) -> Job:
    op, ranks, element = row["op"], int(row["ranks"]), row["dtype"] or "f16"
    torus, nodes = re.match(r"(\S+) chips", row["topology"]), re.match(r"(\d+) nodes", row["topology"])
    # The two cores of a 7x chip are in different groups.
    cores = 2 if row["chip"] == "tpu-7x" else 1
    devices = cores * math.prod(map(int, torus[1].split("x"))) if torus else ranks
    # Nodes are slices, which the network joins.
    cluster = ("--cluster", f"{row['chip']}:{torus[1] if torus else ranks}", "--slices", nodes[1] if nodes else "1")
    firsts = [first for first in range(devices) if first // cores % ranks == 0]
    groups = [list(range(first, first + ranks * cores, cores)) for first in firsts]

    width = int(row["bytes"]) // ELEMENT_BYTES[element] // ranks
    heights = (1 if op == "all_gather" else ranks, 1 if op == "reduce_scatter" else ranks)
    (tile, new_tile), (whole, new_whole) = ([tensor((h * n, width), element) for h in heights] for n in (1, ranks))
    attributes = {
        "all_gather": "all_gather_dim = 0, use_global_device_ids",
        "all_reduce": "use_global_device_ids",
        "reduce_scatter": "scatter_dimension = 0, use_global_device_ids",
        "all_to_all": f"split_dimension = 0, concat_dimension = 0, split_count = {ranks}",
    }[op]
    scalar, split = tensor((), element), '<@mesh, [{"ring"}, {}]>'
    add = (
        f"({{ ^bb0(%p: {scalar}, %q: {scalar}): %s = stablehlo.add %p, %q : {scalar} stablehlo.return %s : {scalar} }})"
    )
    text = f"""sdy.mesh @mesh = <["rings"={devices // ranks // cores}, "ring"={ranks}, "core"={cores}]>
func.func @main(%a: {whole} {{sdy.sharding = #sdy.sharding{split}}})
    -> ({new_whole} {{sdy.sharding = #sdy.sharding{split}}}) {{
  %0 = sdy.manual_computation(%a) in_shardings=[{split}] out_shardings=[{split}]
      manual_axes={{"rings", "ring", "core"}} (%b: {tile}) {{
    %1 = "stablehlo.{op}"(%b) <{{{attributes}, replica_groups = dense<{groups}> : tensor<{len(groups)}x{ranks}xi64>,
        channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>}}> {add if "reduce" in op else ""}
        : ({tile}) -> {new_tile}
    sdy.return %1 : {new_tile}
  }} : ({whole}) -> {new_whole}
  return %0 : {new_whole}
}}"""
    ring_steps = (ranks - 1) * (2 if op == "all_reduce" else 1)
    return Job("op.mlir", text, (*cluster, *AS_WRITTEN), ring_steps=ring_steps)


def decode_job(row: Row, context: int | None) -> Job | None:
    """One token for each sequence, with `context` tokens in its cache, or else a full one."""
    if row["kind"] != "decode":
        return None
    formats = {"step": "decode", "dtype": "", "remat": "", "weight-dtype": row["dtype"], "cache-dtype": row["dtype"]}
    return model_job(row, config_of(row), formats | {"context": str(context or "")})


def fp8_job(row: Row) -> Job | None:
    """A training step with fp8 products."""
    if row["kind"] != "train" or row["dtype"] != "fp8":
        return None
    if row["mlp"]:
        return model_job(row, config_of(row), {})
    name, sizes = MIXTURES[row["model"]]
    return model_job(row, json.loads((CONFIGS / f"{name}.json").read_text()) | sizes, {})


def step_job(row: Row) -> Job | None:
    """A 16-bit training step. Where the source does not say, it has flash attention and recomputes nothing."""
    is_described = row["mlp"] and "sliding-window" not in row["notes"]
    if row["kind"] != "train" or row["dtype"] not in ("bf16", "f16") or row["chip"] == "h100-hbm2e" or not is_described:
        return None
    return model_job(row, config_of(row), {})


def config_of(row: Row) -> dict[str, object]:
    sizes = {
        "num_hidden_layers": row["layers"],
        "hidden_size": row["d_model"],
        "intermediate_size": row["d_ff"],
        "num_attention_heads": row["q_heads"],
        "num_key_value_heads": row["kv_heads"],
        "head_dim": row["head_dim"],
        "vocab_size": row["vocab"] or "51200",  # Megatron's
    }
    family = "llama" if row["mlp"] == "gated" else "nemotron"
    if row["experts"]:
        family = "mixtral"
        sizes |= {"num_local_experts": row["experts"], "num_experts_per_tok": row["top_k"]}
    return {"model_type": family, **{key: int(size) for key, size in sizes.items()}}


def model_job(row: Row, config: dict[str, object], changes: dict[str, str]) -> Job:
    """The step of `config` with the row's settings, but for `changes`. An empty option is left out."""
    kept = ",".join(sorted({"layer_input", *row["saved"].split(), *row["offloaded"].split()}))
    options = {
        "cluster": f"{row['chip']}:{row['topology'] or row['chips']}",
        "slices": row["slices"],
        "batch": row["global_batch"],
        "seq": row["seq_len"],
        "parallel": ",".join(f"{axis}={row[axis]}" for axis in ("dp", "fsdp", "tp", "pp", "cp", "ep")),
        "remat": REMAT.get(row["remat"], kept) if row["remat"] else "none",
        "offload": ",".join(row["offloaded"].split()),
    } | {name: row[name] for name in ("dtype", "attention", "microbatch", "interleave")}
    given = tuple(f"--{name}={value}" for name, value in (options | changes).items() if value)
    return Job("config.json", json.dumps(config), given)
