"""A plan, and its shardings in JAX's and PyTorch's terms."""

from __future__ import annotations

import html
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from . import _native
from ._answers import Answer, BudgetExceeded
from ._options import Path, settings
from ._placements import placements
from ._source import Source

if TYPE_CHECKING:
    import jax

# Specs are worth a warning if propagation from them is slower than the plan by this factor.
_SLOWER = 1.05


class SlowSpecsWarning(UserWarning):
    """The specs alone give a slower program than the plan."""


class Plan(Answer):
    """What each device runs, and how long that takes. It has the keys of `plan --json`."""

    def __init__(self, native: _native.Plan, source: Source) -> None:
        super().__init__(native.summary())
        self._native, self._source = native, source

    @property
    def step_seconds(self) -> float:
        """The length of one step."""
        return float(self["step_seconds"])

    @property
    def peak_memory_bytes(self) -> int:
        """The most memory that a device uses."""
        return int(self["peak_memory_bytes"])

    @property
    def bytes_sent_per_device(self) -> int:
        """What a device sends in a step."""
        return int(self["bytes_sent_per_device"])

    @property
    def fits(self) -> bool:
        """Whether the peak is within a device's memory."""
        return bool(self["fits"])

    @property
    def mesh_shape(self) -> dict[str, int]:
        """The axes that the specs name, major first."""
        return dict(self._boundary["mesh"])

    @property
    def abstract_mesh(self) -> jax.sharding.AbstractMesh:
        """The mesh, without devices."""
        from jax.sharding import AbstractMesh, AxisType

        shape = self.mesh_shape
        return AbstractMesh(tuple(shape.values()), tuple(shape), (AxisType.Auto,) * len(shape))

    def mesh(self, devices: Sequence[Any] | None = None) -> jax.sharding.Mesh:
        """Returns the mesh on `devices`: by default those of the program's own mesh, or else JAX's first."""
        import jax
        import numpy as np
        from jax.experimental import mesh_utils

        ids, abstract = self._boundary["device_ids"], self.abstract_mesh
        if devices is None and len(self._source.devices) == len(ids):
            devices = self._source.devices
        available = jax.devices()[: len(ids)] if devices is None else list(devices)
        if len(available) != len(ids):
            raise _native.Error(
                f"the plan is for {len(ids)} devices, but there are {len(available)}; change the cluster or, on a CPU, "
                f"start with jax.config.update('jax_num_cpu_devices', {len(ids)})"
            )
        if devices is None and len(ids) > 1:
            available = list(mesh_utils.create_device_mesh(abstract.axis_sizes, available).flat)
        grid = np.array([available[at] for at in ids]).reshape(abstract.axis_sizes)
        return jax.sharding.Mesh(grid, abstract.axis_names, abstract.axis_types)

    @property
    def in_specs(self) -> Any:
        """A `PartitionSpec` for each argument, in the pytree of the positional arguments."""
        self._warn_if_specs_are_slow()
        return self._arguments(_spec)

    @property
    def out_specs(self) -> Any:
        """A `PartitionSpec` for each result, in their pytree."""
        return self._results(_spec)

    def shardings(self, devices: Sequence[Any] | None = None) -> dict[str, Any]:
        """Returns `in_shardings` and `out_shardings`, as in `jax.jit(f, **plan.shardings())`."""
        self._warn_if_specs_are_slow()
        named = _named(self.mesh(devices))
        return {"in_shardings": self._arguments(named), "out_shardings": self._results(named)}

    @property
    def placements(self) -> dict[str, Any]:
        """The DTensor placements of each argument, under its name, for a `DeviceMesh` of `mesh_shape`."""
        return {
            port["name"] or f"arg{number}": placements(self.mesh_shape, port["axes"])
            for number, port in enumerate(self._boundary["arguments"])
        }

    @cached_property
    def propagated_step_seconds(self) -> float | None:
        """The step if only the specs are given, and propagation does the rest. A model has none."""
        return self._native.propagated_seconds()

    def partitioned(self) -> str:
        """Returns the per-device StableHLO, which XLA runs as it is."""
        return self._native.partitioned()

    def check(
        self,
        budget: Path | None = None,
        *,
        max_time: float | str | None = None,
        max_memory: int | str | None = None,
        max_bytes: int | str | None = None,
        max_collectives: Mapping[str, int | str] | None = None,
        allow_uncosted: Sequence[str] = (),
    ) -> None:
        """Raises `BudgetExceeded` unless the plan fits, and keeps to these limits and to those of a TOML file."""
        __tracebackhide__ = True
        limits = {
            "max_time": max_time,
            "max_memory": max_memory,
            "max_bytes": max_bytes,
            "max_collectives": max_collectives,
            "allow_uncosted": allow_uncosted,
        }
        verdict = Answer(self._native.check(settings(limits), budget))
        if not verdict["holds"]:
            raise BudgetExceeded(str(verdict))

    def write_report(self, path: Path) -> None:
        """Writes one page that any browser opens offline."""
        self._native.write_report(path)

    def write_trace(self, path: Path) -> None:
        """Writes the step's timeline, for Perfetto."""
        self._native.write_trace(path)

    def _repr_html_(self) -> str:
        page = html.escape(self._native.report())
        return (
            f'<iframe sandbox="allow-scripts" style="width: 100%; height: 720px; border: 0" srcdoc="{page}"></iframe>'
        )

    @cached_property
    def _boundary(self) -> dict[str, Any]:
        return dict(json.loads(self._native.boundary()))

    def _arguments(self, convert: Callable[[Mapping[str, Any]], Any]) -> Any:
        ports, source = self._boundary["arguments"], self._source
        if source.in_tree is None:
            return tuple(map(convert, ports))
        unused: dict[str, Any] = {"axes": [], "memory_kind": None}
        args, kwargs = source.in_tree.unflatten(convert(unused if at is None else ports[at]) for at in source.arguments)
        return (args, kwargs) if kwargs else args

    def _results(self, convert: Callable[[Mapping[str, Any]], Any]) -> Any:
        ports, tree = self._boundary["results"], self._source.out_tree
        return tuple(map(convert, ports)) if tree is None else tree.unflatten(map(convert, ports))

    def _warn_if_specs_are_slow(self) -> None:
        seconds = self.propagated_step_seconds
        if seconds is not None and seconds > _SLOWER * self.step_seconds:
            warnings.warn(
                f"specs carry only the arguments and results: propagation from them gives a step of {seconds:.3g} s, "
                f"against the plan's {self.step_seconds:.3g} s; use shardwright.jit to run the whole plan",
                SlowSpecsWarning,
                stacklevel=3,
            )


def _spec(port: Mapping[str, Any]) -> jax.sharding.PartitionSpec:
    from jax.sharding import PartitionSpec

    entries = [tuple(axes) if len(axes) > 1 else next(iter(axes), None) for axes in port["axes"]]
    # A typed key has fewer dimensions than its data.
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


def _named(mesh: jax.sharding.Mesh) -> Callable[[Mapping[str, Any]], jax.sharding.NamedSharding]:
    from jax.sharding import NamedSharding

    return lambda port: NamedSharding(mesh, _spec(port), memory_kind=port["memory_kind"])
