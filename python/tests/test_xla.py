import contextlib
import os
import runpy
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import shardwright

COMMAND = [sys.executable, "-m", "shardwright", "run"]
PATIENCE = 120
HOST_TIMEOUT = 20

# The state `w` comes in by rows and leaves by columns, `x` is donated without being state, and `u` splits unevenly.
STEP = """
sdy.mesh @mesh = <["d"=4], device_ids=[1, 0, 3, 2]>
func.func @main(
    %w: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>, tf.aliasing_output = 0 : i32},
    %x: tensor<4x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"d"}]>, jax.buffer_donor = true},
    %u: tensor<7xi64> {sdy.sharding = #sdy.sharding<@mesh, [{"d"}]>, tf.aliasing_output = 2 : i32}
) -> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"d"}]>}, tensor<8x8xf32>, tensor<7xi64>) {
  %g = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0]
      : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<8x8xf32>
  %next = stablehlo.add %w, %g : tensor<8x8xf32>
  %v = stablehlo.add %u, %u : tensor<7xi64>
  return %next, %g, %v : tensor<8x8xf32>, tensor<8x8xf32>, tensor<7xi64>
}
"""
W, X, U = np.arange(64, dtype="f4").reshape(8, 8), np.arange(32, dtype="f4").reshape(4, 8), np.arange(7) << 40

ELEMENTS = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    "f4E2M1FN": "float4_e2m1fn",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{sign}i{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)},
    **{
        f"f8{name}": f"float8_{name.lower()}"
        for name in ("E3M4", "E4M3", "E4M3FN", "E4M3FNUZ", "E4M3B11FNUZ", "E5M2", "E5M2FNUZ", "E8M0FNU")
    },
}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("step.mlir").write_text(STEP)
    np.savez("in.npz", W, X, U)


def run(*words):
    return subprocess.run([*COMMAND, "--backend=xla", *words], capture_output=True, text=True, check=False)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def hosts(line, **environment):
    """Starts two processes on loopback. Each finds its number in the place of `{}`."""
    group = f"--coordinator {free_address()} --processes 2 --host-timeout {HOST_TIMEOUT}"
    with contextlib.ExitStack() as stack:
        processes = []
        for at in range(2):
            words = f"--backend xla {group} --process {at} -o out{at}.npz {line.format(at)}".split()
            own = os.environ | {name: value.format(at) for name, value in environment.items()}
            processes.append(stack.enter_context(subprocess.Popen(COMMAND + words, stderr=subprocess.PIPE, env=own)))
            stack.callback(processes[-1].kill)
        yield processes


def ending(process):
    message = process.communicate(timeout=PATIENCE)[1].decode()
    return process.returncode, message


def check_steps(path, steps):
    with np.load(path) as outputs:
        np.testing.assert_equal(list(outputs.values()), [W + steps * X.T @ X, X.T @ X, U << steps])


def test_steps_carry_their_state_and_timed_runs_leave_the_results():
    done = run("step.mlir", "--inputs=in.npz", "--steps=3", "--time=2", "-o", "out.npz")
    assert done.returncode == 0, done.stderr
    assert "Compiled for 4 devices" in done.stdout
    check_steps("out.npz", 3)


def test_every_element_type_goes_there_and_back_on_one_host_and_on_two():
    types = [f"tensor<8x{element}>" for element in ELEMENTS]
    sharding = '{sdy.sharding = #sdy.sharding<@mesh, [{"d"}]>}'
    arguments = ", ".join(f"%a{at}: {ty} {sharding}" for at, ty in enumerate(types))
    values, results = ", ".join(f"%a{at}" for at in range(len(types))), ", ".join(types) + ", !stablehlo.token"
    Path("types.mlir").write_text(f"""
        sdy.mesh @mesh = <["d"=2]>
        func.func @main({arguments}, %token: !stablehlo.token) -> ({results}) {{
          return {values}, %token : {results}
        }}""")
    arrays = [np.array([1, -1, 0, 1, -2, 0, 1, 1]).astype(getattr(ml_dtypes, it, it)) for it in ELEMENTS.values()]
    np.savez("types.npz", *arrays)
    done = run("types.mlir", "--inputs=types.npz", "-o", "out.npz")
    assert done.returncode == 0, done.stderr
    with np.load("out.npz") as outputs:
        assert [it.tobytes() for it in outputs.values()] == [*(it.tobytes() for it in arrays), b""]
    with hosts("types.mlir --inputs types.npz") as processes:
        assert [ending(it) for it in processes] == [(0, "")] * 2
    assert Path("out0.npz").read_bytes() == Path("out.npz").read_bytes()


def test_the_package_runs_a_function():
    np.testing.assert_equal(shardwright.run(lambda w, x: x @ w, W, X, backend="xla"), X @ W)


def test_a_python_without_jax_gets_an_install_hint(monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    monkeypatch.setenv("SHARDWRIGHT_PYTHON", "bare/bin/python")
    assert "(No module named 'jax'); run `pip install jax`" in run("step.mlir").stderr


def test_too_few_devices_get_advice():
    choose = runpy.run_path(Path(__file__).parents[2] / "src/jax/worker.py")["choose_devices"]
    cards = [SimpleNamespace(id=at, process_index=at // 2, device_kind="H100") for at in range(4)]
    assert [card.id for card in choose(cards, 2, 1)] == [0, 2]
    with pytest.raises(ValueError, match=r"needs 4 devices in each process, but JAX has 2 \(H100\); plan for fewer"):
        choose(cards, 2, 4)


def test_two_hosts_need_only_their_own_shards():
    for at in range(2):
        is_own = np.arange(8) // 4 == at
        save = np.savez_compressed if at else np.savez
        save(f"in{at}.npz", np.where(is_own[:, None], W, np.nan), np.where(is_own, X, np.nan), U)
    with hosts("step.mlir --inputs in{}.npz --steps 3") as processes:
        assert [ending(it) for it in processes] == [(0, "")] * 2
    check_steps("out0.npz", 3)
    assert not Path("out1.npz").exists()


def test_a_host_that_never_joins_is_given_up():
    done = run("step.mlir", f"--coordinator={free_address()}", "--processes=2", "--process=0", "--host-timeout=2")
    assert done.returncode == 2
    assert "later than --host-timeout allows" in done.stderr


def test_hosts_with_different_work_both_refuse():
    with hosts("step.mlir --steps 1{}") as processes:
        for status, message in map(ending, processes):
            assert status == 2
            assert "different plans or options" in message


@pytest.mark.parametrize("victim", [0, 1])
def test_a_host_outlives_another_only_briefly_and_writes_nothing(victim):
    with hosts("step.mlir --inputs in.npz --steps 1000000000", XLA_FLAGS="--xla_dump_to=dump{}") as processes:
        # XLA compiles something more, to move the state, once the first step is done.
        deadline = time.monotonic() + PATIENCE
        while len(list(Path().glob("dump*/*cpu_after_optimizations.txt"))) < 4:
            assert time.monotonic() < deadline
            assert all(it.poll() is None for it in processes)
            time.sleep(0.1)
        processes[victim].kill()
        status, message = ending(processes[1 - victim])
    assert status == 2
    assert f"process {1 - victim} of 2 stopped" in message
    assert sorted(it.name for it in Path().iterdir()) == ["dump0", "dump1", "in.npz", "step.mlir"]
