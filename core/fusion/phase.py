"""A phase: one parallel loop nest, not yet ordered or tiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.core.ir import forms
from autotune.core.ir.expr import Buffer, Expr, axis


class Sink(NamedTuple):
    """`buffer[offset] = value` at each point of `axes`, or with `fold`, the value folded into it."""

    buffer: Buffer
    offset: Expr
    value: Expr
    axes: frozenset[Expr]
    fold: str | None = None


@dataclass(frozen=True)
class Phase:
    """Sinks that share loops. If any folds, the axis `split` is cut into `slices` tiles, and each tile
    folds into its own part of the buffer, chosen by `slice_axis(slices)`."""

    axes: tuple[Expr, ...]
    sinks: tuple[Sink, ...]
    split: Expr | None = None
    slices: int = 0


def slice_axis(slices: int) -> Expr:
    return axis("slice", slices)


def roots(sinks: Sequence[Sink]) -> list[Expr]:
    return [expr for sink in sinks for expr in (sink.offset, sink.value)]


def with_roots(sinks: Sequence[Sink], exprs: Sequence[Expr]) -> list[Sink]:
    return [sink._replace(offset=exprs[2 * k], value=exprs[2 * k + 1]) for k, sink in enumerate(sinks)]


def substitute(sinks: Sequence[Sink], mapping: Mapping[Expr, Expr]) -> list[Sink]:
    """The sinks over other axes."""
    moved = with_roots(sinks, forms.substitute(roots(sinks), mapping))
    return [s._replace(axes=frozenset().union(*(mapping.get(a, a).free for a in s.axes))) for s in moved]
