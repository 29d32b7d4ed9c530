"""Measures the quality and the speed of `shardwright quantize` on the published GPT-2 and ResNet-50.

Usage: python benches/quantization.py BINARY (gpt2 TEXT_FILE | resnet PHOTO_FOLDER | matmul)

Needs jax, huggingface_hub, safetensors, tokenizers and pillow. Every program runs on the cpu backend.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

Weights = dict[str, Any]


def gpt2(w: Weights, tokens: Any) -> Any:
    """The logits."""

    def norm(x: Any, name: str) -> Any:
        return jax.nn.standardize(x, epsilon=1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x: Any, name: str) -> Any:
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{layer}" for layer in range(12)):
        heads = linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn").reshape(*tokens.shape, 36, 64)
        queries, keys, values = jnp.split(heads, 3, axis=2)
        mixed = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
        x += linear(mixed.reshape(x.shape), f"{block}.attn.c_proj")
        x += linear(jax.nn.gelu(linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")), f"{block}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def resnet(w: Weights, x: Any) -> Any:
    """The logits, from weights with their batch norms folded in."""

    def convolve(x: Any, name: str, stride: int = 1) -> Any:
        kernel = w[f"{name}.kernel"]
        padding, numbers = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=numbers)
        return y + w[f"{name}.bias"]

    x = jax.nn.relu(convolve(x, "embedder.embedder", 2))
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    for stage, depth in enumerate([3, 4, 6, 3]):
        for at in range(depth):
            name, stride = f"encoder.stages.{stage}.layers.{at}", 2 if stage and not at else 1
            y = jax.nn.relu(convolve(jax.nn.relu(convolve(x, f"{name}.layer.0")), f"{name}.layer.1", stride))
            x = jax.nn.relu(convolve(y, f"{name}.layer.2") + (x if at else convolve(x, f"{name}.shortcut", stride)))
    return x.mean((1, 2)) @ w["classifier.weight"].T + w["classifier.bias"]


def resnet_weights() -> Weights:
    """The checkpoint, with each batch norm folded into its convolution."""
    saved = load_file(hf_hub_download("microsoft/resnet-50", "model.safetensors"))
    weights = {f"classifier.{part}": saved[f"classifier.1.{part}"] for part in ("weight", "bias")}
    for key in (key for key in saved if key.endswith(".convolution.weight")):
        layer, parts = key.removesuffix(".convolution.weight"), ("weight", "bias", "running_mean", "running_var")
        gain, bias, mean, variance = (saved[f"{layer}.normalization.{part}"] for part in parts)
        scale, name = gain / np.sqrt(variance + 1e-5), layer.removeprefix("resnet.")
        weights[f"{name}.kernel"] = np.ascontiguousarray(saved[key].transpose(2, 3, 1, 0) * scale)
        weights[f"{name}.bias"] = bias - mean * scale
    return weights


def crops(photos: list[Path], batches: int) -> Iterator[Any]:
    """Batches of eight random square crops, from each of the photographs in turn."""
    random = np.random.default_rng(0)

    def crop(number: int) -> Any:
        image = Image.open(photos[number % len(photos)]).convert("RGB")
        side = int(min(image.size) * random.uniform(0.6, 1.0))
        left, top = (int(random.integers(size - side + 1)) for size in image.size)
        pixels = np.asarray(image.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side)))
        return ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)

    return (np.stack([crop(8 * batch + at) for at in range(8)]) for batch in range(batches))


@dataclass
class Bench:
    """A model's files in a folder."""

    binary: str
    folder: Path

    def call(self, *arguments: object) -> Any:
        """The JSON answer of a command."""
        command = [self.binary, *map(str, arguments), "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=self.folder).stdout)

    def write(self, model: Callable[..., Any], weights: Weights, samples: list[Any], tests: list[Any]) -> None:
        """Writes the program, its weights, the calibration samples, and the inputs of each test."""
        (self.folder / "float.mlir").write_text(jax.jit(model).lower(weights, samples[0]).as_text(debug_info=True))
        shared, own = {f"arg{at}": array for at, array in enumerate(jax.tree.leaves(weights))}, f"arg{len(weights)}"
        save_file(shared, self.folder / "weights.safetensors")
        (self.folder / "samples").mkdir()
        for at, sample in enumerate(samples):
            save_file({own: sample}, self.folder / f"samples/{at}.safetensors")
        for at, test in enumerate(tests):
            save_file({**shared, own: test}, self.folder / f"test{at}.safetensors")

    def outputs(self, program: str) -> Iterator[Any]:
        """The output for each test."""
        for test in sorted(self.folder.glob("test*"), key=lambda path: (len(path.name), path.name)):
            self.call("run", program, "--inputs", test, "-o", "out.safetensors")
            yield load_file(self.folder / "out.safetensors")["out0"]

    def step_seconds(self, program: str) -> float:
        """The time of one run."""
        return float(self.call("run", program, "--inputs", "test0.safetensors", "--time", 2)["run_seconds"])

    def report(self, variants: list[str], score: Callable[[Iterator[Any]], str]) -> None:
        """Prints the score of the program under each set of options, and what calibrating costs."""
        plain = self.step_seconds("float.mlir")
        print(f"float: {score(self.outputs('float.mlir'))}; {plain:.3f} s a run", flush=True)
        for options in variants:
            files = ["--calibration", "samples", "--weights", "weights.safetensors", "-o", "narrow.mlir"]
            answer = self.call("quantize", "float.mlir", *files, *options.split())
            kept = [layer["name"] for layer in answer["layers"] if not layer["quantized"]]
            cost = answer["calibration_seconds"] / (answer["samples"] * plain)
            print(f"{options}: {score(self.outputs('narrow.mlir'))}; calibration {cost:.2f}x plain runs", end="; ")
            print(f"{len(kept)} of {len(answer['layers'])} in float: {kept[-6:]}", flush=True)


def measure_gpt2(bench: Bench, text: str, *variants: str) -> None:
    """Perplexity on 2,048 tokens, after calibrating on 1,024 others."""
    saved = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    weights = {name: array for name, array in saved.items() if not name.endswith(".attn.bias")}
    tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    tokens = np.array(tokenizer.compile().encode(Path(text).read_text(encoding="utf-8")).ids[:3072], np.int32)
    windows = list(tokens.reshape(6, 1, 512))
    bench.write(gpt2, weights, windows[:2], windows[2:])

    def perplexity(outputs: Iterator[Any]) -> str:
        pairs = zip(outputs, windows[2:], strict=True)
        chances = [jax.nn.log_softmax(logits[0, :-1])[np.arange(511), window[0, 1:]] for logits, window in pairs]
        return f"perplexity {np.exp(-np.mean(chances)):.3f}"

    schemes = ["weight-int8", "weight-int4", "weight-int4 --block 32", "dynamic-int8", "static-int8", "fp8"]
    bench.report(list(variants) or [f"--scheme {scheme}" for scheme in schemes], perplexity)


def measure_resnet(bench: Bench, folder: str, *variants: str) -> None:
    """Top-1 agreement with float on 128 crops, after calibrating on 64 crops of other photographs."""
    photos = sorted(Path(folder).glob("*.jpg"))
    bench.write(resnet, resnet_weights(), list(crops(photos[::3], 8)), list(crops(photos[1::3] + photos[2::3], 16)))
    scored: list[Any] = []

    def agreement(outputs: Iterator[Any]) -> str:
        scored.append(np.concatenate([logits.argmax(1) for logits in outputs]))
        return f"{np.mean(scored[-1] == scored[0]):.1%} agreement"

    bench.report(list(variants) or ["--scheme static-int8", "--ranges mse"], agreement)


def measure_matmul(bench: Bench) -> None:
    """An int8 product beside an f32 one."""
    for side in (256, 2048):
        seconds = []
        for dtype, total in ((jnp.float32, jnp.float32), (jnp.int8, jnp.int32)):
            matrix = jax.ShapeDtypeStruct((side, side), dtype)
            product = jax.jit(jnp.matmul, static_argnames="preferred_element_type")
            (bench.folder / "dot.mlir").write_text(
                product.lower(matrix, matrix, preferred_element_type=total).as_text()
            )
            seconds.append(bench.call("run", "dot.mlir", "--time", 15)["run_seconds"])
        print(f"{side}: f32 {seconds[0] * 1e3:.3g} ms, int8 {seconds[1] * 1e3:.3g} ms, {seconds[0] / seconds[1]:.1f}x")


if __name__ == "__main__":
    measures: dict[str, Callable[..., None]] = {
        "gpt2": measure_gpt2,
        "resnet": measure_resnet,
        "matmul": measure_matmul,
    }
    with tempfile.TemporaryDirectory() as scratch:
        measures[sys.argv[2]](Bench(str(Path(sys.argv[1]).resolve()), Path(scratch)), *sys.argv[3:])
