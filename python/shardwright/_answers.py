"""What commands return."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from . import _native
from ._options import Path


class BudgetExceeded(AssertionError):
    """A plan is over its budget. The message names the lines that add most to it."""


class Answer(Mapping[str, Any]):
    """A command's answer. It has the keys of `--json`, and prints as the command's text."""

    def __init__(self, answer: tuple[str, str]) -> None:
        self._json, self._text = answer

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return dict(json.loads(self._json))

    def __getitem__(self, key: str) -> Any:
        return self._fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return self._text.rstrip()


class Quantization(Answer):
    """The report on a quantized program, with its StableHLO `text` and any narrow `weights` by their arguments."""

    def __init__(self, answer: tuple[str, str], text: str, weights: dict[str, Any]) -> None:
        super().__init__(answer)
        self.text, self.weights = text, weights


class Diff(Answer):
    """What changed between two plans."""

    def __init__(self, answer: tuple[str, str], markdown: str) -> None:
        super().__init__(answer)
        self.markdown = markdown

    def _repr_markdown_(self) -> str:
        return self.markdown


class Sweep(Answer):
    """One plan for each combination of values."""

    def __init__(self, native: _native.Sweep) -> None:
        super().__init__(native.answer())
        self._native = native

    @property
    def points(self) -> list[dict[str, Any]]:
        """Every point, with its `options` and its figures, or its `error`."""
        return list(self["points"])

    @property
    def best(self) -> dict[str, Any] | None:
        """The fastest point that fits."""
        return None if self["best"] is None else self.points[self["best"]]

    def write_csv(self, path: Path) -> None:
        """Writes one row for each point."""
        self._native.write_csv(path)

    def write_plot(self, path: Path) -> None:
        """Writes an SVG of time against memory."""
        self._native.write_plot(path)

    def _repr_svg_(self) -> str:
        return self._native.plot()
