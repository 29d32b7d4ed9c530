"""Checks the cuda backend: `python tests/cuda/check_cuda.py target/debug/shardwright [--gpu]`.

It needs JAX. Without a GPU, it also needs nvidia-cuda-nvrtc-cu12 and a C++ compiler, and every program is run with a
mock of NVIDIA's driver. With the real NVRTC, its kernels must compile. With a mock of that too, they run on the host, and
must give the reference's results. With `--gpu`, they must give those results on this machine's GPUs.
"""

import argparse
import importlib.metadata
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

HERE = Path(__file__).resolve().parent
MODEL = HERE.parents[1] / "examples" / "tiny_llama_train.mlir.gz"


@dataclass(frozen=True)
class Program:
    """The arguments of `run`. `dtypes` are those of the outputs, if they are exact."""

    name: str
    arguments: list[Any]
    dtypes: list[Any]
    devices: int

    def run(self, binary: str, folder: Path, backend: str, *options: str, **settings: object) -> list[Any]:
        """Returns the outputs, with `settings` in the environment."""
        command = [binary, "run", *self.arguments, *options, "--backend", backend, "-o", folder / "outputs.npz"]
        environment = os.environ | {name: str(value) for name, value in settings.items()}
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        with np.load(folder / "outputs.npz") as arrays:
            outputs = [arrays[f"out{number}"] for number in range(len(arrays))]
        return [x.view(dtype) for x, dtype in zip(outputs, self.dtypes, strict=True)] if self.dtypes else outputs

    def check(self, got: list[Any], expected: list[Any], where: str) -> None:
        """Floats may differ by some roundings in f32 or f64, and a model's by 1e-5. Narrower types must be equal."""
        for number, (x, wanted) in enumerate(zip(got, expected, strict=True)):
            name = f"output {number} of {self.name} on {where}"
            if wanted.dtype.kind in "biu":
                np.testing.assert_array_equal(x, wanted, name)
            else:
                relative, slack = {8: 1e-13, 4: 1e-5}.get(wanted.itemsize, 0), 1e-300 if self.dtypes else 1e-5
                np.testing.assert_allclose(x.astype(float), wanted.astype(float), relative, slack, err_msg=name)


def programs(folder: Path) -> Iterator[Program]:
    """Writes each program to `folder` in turn."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 4)
    from programs import cases

    for name, function, inputs in cases():
        lowered = jax.jit(function, keep_unused=True).lower(*inputs)
        (folder / "program.mlir").write_text(lowered.as_text())
        arrays: dict[str, Any] = {f"arg{number}": x for number, x in enumerate(inputs)}
        np.savez(folder / "inputs.npz", **arrays)
        dtypes = [output.dtype for output in jax.tree.leaves(lowered.out_info)]
        arguments = [folder / "program.mlir", "--inputs", folder / "inputs.npz"]
        yield Program(name, arguments, dtypes, 4 if name == "collectives" else 1)
    yield Program(MODEL.name, [MODEL, "--cluster", "h100:8"], [], 8)


def build_mocks(folder: Path) -> None:
    """Fills `folder/driver` and `folder/nvrtc`, with the names that CUDA 13's libraries have without links."""
    for name, library in [("driver", "libcuda.so"), ("nvrtc", "libnvrtc.so.13")]:
        (folder / name).mkdir()
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", f'-DTHREADS_HEADER="{HERE / "threads.h"}"']
        subprocess.run(["c++", *flags, HERE / f"mock_{name}.cpp", "-o", folder / name / library], check=True)
    for library in ["libcublas.so.13", "libnccl.so.2"]:
        (folder / "driver" / library).symlink_to("libcuda.so")


def check_with_mocks(program: Program, binary: str, folder: Path, expected: list[Any]) -> None:
    """Compiles a program for two kinds of GPU, and runs it on one mock GPU and on one for each device."""

    def run(nvrtc: object, *options: str, **settings: object) -> list[Any]:
        settings |= {"LD_LIBRARY_PATH": f"{folder / 'driver'}:{nvrtc}", "MOCK_FOLDER": folder}
        return program.run(binary, folder, "cuda", *options, **settings)

    real = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")
    for capability in (80, 90):
        run(real, MOCK_SM=capability)
    for count in sorted({1, program.devices}):
        program.check(run(folder / "nvrtc", MOCK_GPUS=count), expected, f"{count} mock GPUs")
    program.check(run(folder / "nvrtc", "--time", "1"), expected, "a mock GPU, the second time")


def main() -> None:
    """Checks every program."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--gpu", action="store_true", help="use this machine's GPUs, and no mock")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not options.gpu:
            build_mocks(folder)
        for program in programs(folder):
            print(program.name, flush=True)
            expected = program.run(options.binary, folder, "reference")
            if options.gpu:
                for runs in ("0", "1"):
                    got = program.run(options.binary, folder, "cuda", "--time", runs)
                    program.check(got, expected, f"the GPU, with --time {runs}")
            else:
                check_with_mocks(program, options.binary, folder, expected)


if __name__ == "__main__":
    main()
