"""Checks `plan.placements` against PyTorch's DTensor: `python python/tests/check_placements.py`. It needs torch.

Eight processes on this machine distribute a tensor under each sharding. Each must get the block that the plan gives it.
"""

import itertools
import os
import tempfile
from collections.abc import Iterator

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor

import shardwright

MESH = {"x": 2, "y": 2, "z": 2}
DEVICES = 8


def shardings() -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Yields every way to give some of the axes, in any order, to two dimensions."""
    for count in range(len(MESH) + 1):
        for axes in itertools.permutations(MESH, count):
            yield from ((axes[:cut], axes[cut:]) for cut in range(count + 1))


def check(rank: int, store: str) -> None:
    """Is one of the processes."""
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=DEVICES)
    mesh = init_device_mesh("cpu", tuple(MESH.values()), mesh_dim_names=tuple(MESH))
    whole, ty = torch.arange(16.0 * 24).reshape(16, 24), "tensor<16x24xf32>"
    text = f"func.func @main(%x: {ty}) -> {ty} {{\nreturn %x : {ty}\n}}"
    for dims in shardings():
        spec = ",".join("+".join(axes) or "_" for axes in dims)
        [placements] = shardwright.plan(text, mesh=MESH, shard={"0": spec}).placements.values()
        tensor = distribute_tensor(whole, mesh, [placement.to_torch() for placement in placements])
        block = whole
        for dim, axes in enumerate(dims):
            for axis in axes:
                block = block.chunk(MESH[axis], dim)[mesh.get_local_rank(axis)]
        assert torch.equal(tensor.to_local(), block), f"{spec} as {placements}: rank {rank} has another block"
        assert torch.equal(tensor.full_tensor(), whole), f"{spec} as {placements}: the blocks do not join"
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCH_LOGS": "-dtensor"}
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(check, (f"{folder}/store",), DEVICES)
    print(f"{len(list(shardings()))} shardings agree with torch {torch.__version__}")
