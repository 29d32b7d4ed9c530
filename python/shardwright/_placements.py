"""Shardings as PyTorch's DTensor describes them: one placement for each axis of the mesh."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Replicate:
    """The axis does not split the tensor."""

    def to_torch(self) -> Any:
        """Returns PyTorch's own placement."""
        from torch.distributed.tensor import placement_types

        return placement_types.Replicate()


@dataclass(frozen=True)
class Shard:
    """The axis splits `dim`, within each of the `split_factor` parts that later axes of the mesh cut it into first."""

    dim: int
    split_factor: int = 1

    def to_torch(self) -> Any:
        """Returns PyTorch's own placement."""
        from torch.distributed.tensor import placement_types

        if self.split_factor == 1:
            return placement_types.Shard(self.dim)
        return placement_types._StridedShard(self.dim, split_factor=self.split_factor)


def placements(mesh: Mapping[str, int], dims: Sequence[Sequence[str]]) -> tuple[Shard | Replicate, ...]:
    """Returns the placements of a tensor whose dimensions are split over these axes, major first."""
    order = list(mesh)
    shards = {
        axis: Shard(dim, math.prod(mesh[major] for major in axes[:at] if order.index(major) > order.index(axis)))
        for dim, axes in enumerate(dims)
        for at, axis in enumerate(axes)
    }
    return tuple(shards.get(axis, Replicate()) for axis in order)
