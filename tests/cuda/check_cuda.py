"""Checks the cuda backend without a GPU: `python tests/cuda/check_cuda.py target/debug/shardwright`.

It needs JAX, nvidia-cuda-nvrtc-cu12 and a C++ compiler. Every program is run with a mock of NVIDIA's driver. With the
real NVRTC, its kernels must compile. With a mock of that too, they run on the host, and must give the reference's results.
"""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

HERE = Path(__file__).resolve().parent
MODEL = HERE.parents[1] / "examples" / "tiny_llama_train.mlir.gz"


def build_mocks(folder: Path) -> None:
    """Fills `folder/driver` and `folder/nvrtc`."""
    for name, library in [("driver", "libcuda.so"), ("nvrtc", "libnvrtc.so")]:
        (folder / name).mkdir()
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", f'-DTHREADS_HEADER="{HERE / "threads.h"}"']
        subprocess.run(["c++", *flags, HERE / f"mock_{name}.cpp", "-o", folder / name / library], check=True)
    for library in ["libcublas.so", "libnccl.so"]:
        (folder / "driver" / library).symlink_to("libcuda.so")


def check(binary: str, folder: Path, arguments: list[Any], dtypes: list[Any], gpus: list[int]) -> None:
    """Runs one program in every way."""

    def run(backend: str, nvrtc: object = folder / "nvrtc", **settings: object) -> list[Any]:
        settings |= {"LD_LIBRARY_PATH": f"{folder / 'driver'}:{nvrtc}", "MOCK_FOLDER": folder}
        command = [binary, "run", *arguments, "--backend", backend, "-o", folder / "outputs.npz"]
        environment = os.environ | {name: str(value) for name, value in settings.items()}
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        with np.load(folder / "outputs.npz") as arrays:
            outputs = [arrays[f"out{number}"] for number in range(len(arrays))]
        return [x.view(dtype) for x, dtype in zip(outputs, dtypes, strict=True)] if dtypes else outputs

    real = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")
    for capability in (80, 90):
        run("cuda", real, MOCK_SM=capability)
    expected = run("reference")
    for count in gpus:
        for number, (got, wanted) in enumerate(zip(run("cuda", MOCK_GPUS=count), expected, strict=True)):
            compare(got, wanted, f"output {number} on {count} GPUs", 0 if dtypes else 1e-5)


def compare(got: Any, wanted: Any, name: str, slack: float) -> None:
    """Floats may differ by some roundings in f32 or f64, and by `slack`. Narrower types must be equal."""
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(got, wanted, name)
    else:
        relative = {8: 1e-13, 4: 1e-5}.get(wanted.itemsize, 0)
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), relative, slack + 1e-300, err_msg=name)


def main(binary: str) -> None:
    """Checks every program."""
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 4)
    from programs import cases

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        build_mocks(folder)
        for name, function, inputs in cases():
            print(name, flush=True)
            lowered = jax.jit(function, keep_unused=True).lower(*inputs)
            (folder / "program.mlir").write_text(lowered.as_text())
            arrays: dict[str, Any] = {f"arg{number}": x for number, x in enumerate(inputs)}
            np.savez(folder / "inputs.npz", **arrays)
            dtypes = [output.dtype for output in jax.tree.leaves(lowered.out_info)]
            arguments = [folder / "program.mlir", "--inputs", folder / "inputs.npz"]
            check(binary, folder, arguments, dtypes, [1, 4] if name == "collectives" else [1])
        print(MODEL.name, flush=True)
        check(binary, folder, [MODEL, "--cluster", "h100:8"], [], [1, 8])


if __name__ == "__main__":
    main(sys.argv[1])
