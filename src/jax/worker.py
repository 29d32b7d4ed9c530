"""Runs an exported program on JAX's devices, for the process that started this one.

It receives the job and the program's text, and asks for its blocks of the arguments. It receives those, and sends the
whole results, if it is the first process, and then the time of a run.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import queue
import re
import signal
import statistics
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

# The exit statuses that the caller knows. With both, the last line of standard error is the cause.
MISSING_PACKAGE = 3
EXPLAINED = 4

LENGTH_BYTES = 8
TOKEN = "!stablehlo.token"
NARROW = re.compile("(u?i|f)[246](?![0-9])")
LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")

# Where a block starts, and its shape.
Block = tuple[tuple[int, ...], tuple[int, ...]]


class Caller:
    """Messages to and from the process that started this one. When that one goes, so does this."""

    def __init__(self) -> None:
        # XLA's libraries print to standard output.
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.receive = self._messages.get
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: Any) -> None:
        """Sends a flat buffer of bytes."""
        self._output.write(len(message).to_bytes(LENGTH_BYTES, "little"))
        self._output.write(message)
        self._output.flush()

    def _listen(self) -> None:
        while length := sys.stdin.buffer.read(LENGTH_BYTES):
            self._messages.put(sys.stdin.buffer.read(int.from_bytes(length, "little")))
        os._exit(1)


@dataclass(frozen=True)
class Port:
    """An argument or a result, as XLA has laid it out on the devices."""

    element: str
    shape: tuple[int, ...]
    memory_kind: str | None
    donated: bool
    devices: tuple[Any, ...]
    layout: Any

    @functools.cached_property
    def sharding(self) -> Any:
        """The layout as JAX takes it."""
        from jax.extend.sharding import GSPMDSharding

        return GSPMDSharding(self.devices, self.layout, memory_kind=self.memory_kind)

    def blocks(self) -> dict[Any, Block]:
        """Returns the block that each device of this process holds."""

        def block(index: Sequence[slice]) -> Block:
            spans = [range(size)[part] for size, part in zip(self.shape, index, strict=True)]
            return tuple(span.start for span in spans), tuple(map(len, spans))

        return {at: block(index) for at, index in self.sharding.addressable_devices_indices_map(self.shape).items()}

    def wanted(self) -> list[Block]:
        """Returns the distinct blocks that have elements."""
        return sorted({(start, shape) for start, shape in self.blocks().values() if all(shape)})

    def place(self, data: dict[Block, bytes]) -> Any:
        """Returns the array on the devices, given the bytes of the wanted blocks."""
        import numpy as np

        def part(block: Block) -> Any:
            elements = np.frombuffer(data.get(block, b""), numpy_name(self.element)).reshape(block[1])
            # A CPU device may use the array's own memory, and a later run needs what a donation overwrites.
            return elements.copy() if self.donated else elements

        return self._put({device: part(block) for device, block in self.blocks().items()})

    def take(self, array: Any, source: Port) -> Any:
        """Returns the `array` of `source` in this layout and this memory."""
        if (source.layout, source.memory_kind) == (self.layout, self.memory_kind):
            return array
        if NARROW.match(self.element):
            # XLA's CPU collectives garble some packed types, so all of them travel as bytes.
            wide = replace(source, element="ui8")
            moved = replace(self, element="ui8").take(wide._put(array_parts(array, "uint8")), wide)
            return self._put(array_parts(moved, array.dtype))
        if source.memory_kind:
            array = replace(source, memory_kind=None)._put(array_parts(array, array.dtype))
        # JAX's own transfers between hosts do not take every layout, so XLA compiles one.
        ty = "tensor<" + "x".join([*map(str, self.shape), self.element]) + ">"
        text = f"""func.func @main(%x: {ty} {{mhlo.sharding = "{source.layout}"}})
            -> ({ty} {{mhlo.sharding = "{self.layout}"}}) {{ return %x : {ty} }}"""
        [parts] = execute(compiled(text, self.devices), [array])
        return self._put({part.device: part for part in parts})

    def _put(self, parts: dict[Any, Any]) -> Any:
        import jax

        within = functools.partial(jax.sharding.make_single_device_sharding, memory_kind=self.sharding.memory_kind)
        return self.join([jax.device_put(part, within(device)) for device, part in parts.items()])

    def join(self, parts: Sequence[Any]) -> Any:
        """Returns the array of which this process's devices hold `parts`."""
        import jax

        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, parts)


class Executable:
    """The program, compiled for its devices."""

    def __init__(self, job: dict[str, Any], text: str, devices: tuple[Any, ...]) -> None:
        from jaxlib.xla_client import HloSharding

        def ports(abouts: Sequence[dict[str, Any]], protos: Sequence[Any] | None) -> list[Port]:
            is_split = abouts and len(devices) > 1
            layouts = map(HloSharding.from_proto, protos or ()) if is_split else [HloSharding.replicate()] * len(abouts)
            return [
                # JAX passes a token as an empty array.
                Port(
                    it["element"],
                    (0,) if it["element"] == TOKEN else tuple(it["shape"]),
                    it["memory_kind"],
                    it["donated"],
                    devices,
                    layout,
                )
                for it, layout in zip(abouts, layouts, strict=True)
            ]

        self._loaded = compiled(text, devices)
        # These are the plan's layouts, except that XLA splits an argument or a result only evenly.
        self.arguments = ports(job["arguments"], self._loaded.get_parameter_shardings())
        self.results = ports(job["results"], self._loaded.get_output_shardings())
        self._state, self._steps = job["state"], job["steps"]

    def run(self, data: Sequence[dict[Block, bytes]]) -> tuple[list[Any], float]:
        """Returns the last step's results, and the time of all steps once the arguments are on the devices."""
        import jax

        arguments = jax.block_until_ready([port.place(it) for port, it in zip(self.arguments, data, strict=True)])
        start = time.perf_counter()
        results = self._step(arguments)
        for _ in range(1, self._steps):
            for at, (port, result) in enumerate(zip(self.arguments, self._state, strict=True)):
                if result is not None:
                    arguments[at] = port.take(results[result], self.results[result])
                elif port.donated:
                    arguments[at] = port.place(data[at])
            results = self._step(arguments)
        return results, time.perf_counter() - start

    def _step(self, arguments: Sequence[Any]) -> list[Any]:
        import jax

        parts = execute(self._loaded, arguments)
        results = [port.join(it) for port, it in zip(self.results, parts, strict=True)]
        jax.block_until_ready([it for port, it in zip(self.results, results, strict=True) if port.element != TOKEN])
        return results


def numpy_name(element: str) -> str:
    """Returns the name that NumPy, with JAX's additions, has for an element type of StableHLO."""
    named = {"i1": "bool", TOKEN: "bool", "complex<f32>": "complex64", "complex<f64>": "complex128"}
    kinds = {"i": "int", "ui": "uint", "f": "float", "bf": "bfloat"}
    return named.get(element) or re.sub("^[a-z]+", lambda kind: kinds[kind[0]], element).replace("E", "_e").lower()


@functools.cache
def compiled(text: str, devices: tuple[Any, ...]) -> Any:
    """Returns XLA's executable for StableHLO `text`."""
    import numpy as np
    from jax.extend import backend
    from jaxlib import lapack, xla_client

    if "@lapack_" in text:
        # JAX does this as it lowers such a call.
        lapack._lapack.initialize()
    options = backend.get_compile_options(1, len(devices), np.array([devices]))
    options.executable_build_options.use_spmd_partitioning = len(devices) > 1
    options.executable_build_options.use_shardy_partitioner = "sdy." in text
    return devices[0].client.compile_and_load(text, xla_client.DeviceList(devices), options)


def array_parts(array: Any, dtype: Any) -> dict[Any, Any]:
    """Returns the bits that each device of this process holds of `array`, as NumPy's `dtype`."""
    import numpy as np

    return {shard.device: np.asarray(shard.data).view(dtype) for shard in array.addressable_shards}


def execute(loaded: Any, arguments: Sequence[Any]) -> Any:
    """Starts an executable, and returns each result's parts on this process's devices."""
    return loaded.execute_sharded(arguments).disassemble_into_single_device_arrays()


def join_group(group: dict[str, Any], work: str) -> None:
    """Connects to the other processes, and checks that they were all given this `work`."""
    import jax
    from jax._src import distributed, xla_bridge
    from jax.extend import backend
    from jaxlib import _jax

    address, timeout = group["coordinator"], group["timeout"]
    # The service would keep SIGTERM from ending this process.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address,
        group["processes"],
        group["process"],
        # By default, JAX asks cloud metadata servers about the cluster, and listens on every interface.
        cluster_detection_method="deactivate",
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", address),
        initialization_timeout=timeout,
        heartbeat_timeout_seconds=timeout,
        shutdown_timeout_seconds=timeout,
    )
    client, host = distributed.global_state.client, address.rpartition(":")[0]
    if LOOPBACK.fullmatch(host):
        # CPU collectives otherwise listen at the address of this machine's name.
        collectives = _jax.make_gloo_tcp_collectives(client, hostname=host.strip("[]"))
        backend.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(collectives), fail_quietly=False)

    client.key_value_set(f"shardwright/work/{group['process']}", hashlib.sha256(work.encode()).hexdigest())
    client.wait_at_barrier("shardwright/work", 1000 * timeout)
    if len({digest for _, digest in client.key_value_dir_get("shardwright/work")}) > 1:
        # The others must read the digests before the first process takes them away.
        jax.distributed.shutdown()
        raise ValueError("the processes have different plans or options; give them all one file from `plan -o`")


def choose_devices(available: Sequence[Any], processes: int, each: int) -> list[Any]:
    """Returns the first devices of every process."""
    chosen = []
    for process in range(processes):
        own = [device for device in available if device.process_index == process]
        if len(own) < each:
            raise ValueError(
                f"the plan needs {each} devices in each process, but JAX has {len(own)} ({available[0].device_kind}); "
                "plan for fewer with --cluster, add hosts with --processes, or set JAX_PLATFORMS=cpu to run on the CPU"
            )
        chosen += own[:each]
    return chosen


def serve(caller: Caller) -> None:
    """Does the caller's job."""
    import jax
    import numpy as np
    from jaxlib.xla_client import HloSharding

    job, text = json.loads(caller.receive()), caller.receive().decode()
    group = job.pop("group")
    processes = group["processes"] if group else 1
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", job["devices"] // processes)
    if group:
        join_group(group, json.dumps(job) + text)
    devices = choose_devices(jax.devices(), processes, job["devices"] // processes)
    executable = Executable(job, text, tuple(devices))

    wanted = [port.wanted() for port in executable.arguments]
    caller.send(json.dumps([[{"start": a, "shape": b} for a, b in blocks] for blocks in wanted]).encode())
    data = [{block: caller.receive() for block in blocks} for blocks in wanted]
    results, seconds = executable.run(data)
    times = [executable.run(data)[1] for _ in range(job["time"])]

    for port in executable.results:
        # One at a time, so that no device holds more than one whole result.
        result = results.pop(0)
        if group and result.size:
            result = replace(port, layout=HloSharding.replicate()).take(result, port).block_until_ready()
        if not group or group["process"] == 0:
            caller.send(np.asarray(result).reshape(-1).view(np.uint8) if result.size else b"")
    if group:
        # This waits for all processes, and fails if any has.
        jax.distributed.shutdown()
    caller.send(json.dumps(statistics.median(times or [seconds])).encode())


def main() -> int:
    """Serves the caller, or says why not, and returns the exit status."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        serve(Caller())
    except Exception as error:  # noqa: BLE001 (jaxlib raises many kinds, and each is a message for the user)
        print("\n" + " ".join(str(error).split()), file=sys.stderr, flush=True)
        return MISSING_PACKAGE if isinstance(error, ImportError) else EXPLAINED
    return 0


if __name__ == "__main__":
    # At an ordinary exit, JAX would wait for the other processes.
    os._exit(main())
