"""Cutting one loop into pieces: interior and borders, whole steps and the remainder."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autotune.core.ir import index as ix
from autotune.core.ir.expr import Expr, postorder


class Spec(NamedTuple):
    """A loop over `axis`, taking `lanes` or `unroll` positions at a step. `tile` numbers it if tiled.

    A `uniform` loop is cut alike wherever it stands, so that a position always falls to the same tile.
    """

    axis: Expr
    lanes: int = 1
    unroll: int = 1
    tile: int | None = None
    uniform: bool = False
    together: bool = False


class Piece(NamedTuple):
    """`steps` steps from `start`. Inside a `border` piece, little code matters more than speed."""

    start: int
    steps: int
    lanes: int
    unroll: int
    border: bool


def pieces(spec: Spec, roots: Sequence[Expr], native: int, border: bool) -> Iterator[Piece]:
    """`native` is the number of lanes in one of the machine's vectors."""
    extent = spec.axis.extent
    segments = [(0, extent, not spec.uniform)] if border or spec.uniform else _segments(spec, roots, native)
    for start, stop, small in segments:
        if spec.lanes == 1:
            unroll = 1 if small else min(spec.unroll, stop - start)
            steps, rest = divmod(stop - start, unroll)
            yield Piece(start, steps, 1, unroll, small)
            if rest:
                whole = spec.tile is None  # Reductions unroll to turn blocks, and the last is turned too.
                yield Piece(stop - rest, 1 if whole else rest, 1, rest if whole else 1, False)
            continue
        lanes = min(spec.lanes, native) if small else spec.lanes
        while start < stop:
            left = stop - start
            if left >= lanes:
                yield Piece(start, left // lanes, lanes, 1, small)
                start += left // lanes * lanes
            elif lanes > native and (2 * left <= lanes or lanes - left >= native):
                lanes = native if extent >= 16 * lanes else lanes // 2
            else:
                yield Piece(start, 1, left, 1, small)
                start = stop


def _segments(spec: Spec, roots: Sequence[Expr], native: int) -> list[tuple[int, int, bool]]:
    """(start, stop, is a border). In each long segment, guards and wrapping indices simplify away."""
    extent, unit = spec.axis.extent, min(native, spec.lanes)
    points = sorted({0, extent, *(p for p in _breaks(spec, roots) if 0 < p < extent)})
    result, done = [], 0
    for start, stop in itertools.pairwise(points):
        start, stop = -(-start // unit) * unit, stop if stop == extent else stop // unit * unit
        if stop - start >= max(1, extent // 16):
            result += [(done, start, True)] * (done < start) + [(start, stop, False)]
            done = stop
    return result + [(done, extent, True)] * (done < extent) if result else [(0, extent, False)]


def _breaks(spec: Spec, roots: Sequence[Expr]) -> Iterator[int]:
    along = spec.axis
    for expr in postorder(roots, lambda e: along not in e.free):
        if expr.op == "nonneg":
            edges = range(1)
        elif expr.op in ("div", "mod") and spec.lanes > 1:
            edges = range((expr.args[0].lo // expr.attr + 1) * expr.attr, expr.args[0].hi + 1, expr.attr)
        else:
            continue
        if (slope := ix.stride(expr.args[0], along)) and len(edges) <= 2:
            rest = ix.affine([(expr.args[0], 1), (along, -slope)])
            for edge, other in itertools.product(edges, (rest.lo, rest.hi)):
                yield -((other - edge) // slope) if slope > 0 else (other - edge) // -slope + 1
