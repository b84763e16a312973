"""Tiles in shared memory, as a rewrite of the phase.

A block takes a tile of the outputs, and each thread a few of its elements, a block's width apart. Two kinds
of value become tables, which the block fills together in the order of memory: loads that run across the
tile's rows (a transpose), and what a reduction reads alike for a whole row or column (an all-pairs sum).
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from autotune.core.fusion import phase as phases
from autotune.core.fusion.phase import Phase
from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.expr import BINDERS, Expr, axis, postorder
from autotune.core.ir.types import DType
from autotune.core.tiling.orders import binders
from autotune.core.tiling.schedule import accesses
from autotune.core.tiling.tiling import Grid


def can_tile(phase: Phase) -> bool:
    whole = all(len(sink.axes) == len(phase.axes) for sink in phase.sinks)
    return whole and not phase.slices and all(binder.op == "reduce" for binder in binders(phase))


def tile_sizes(grid: Grid) -> list[int]:
    return [threads * each for threads, each in zip(grid.threads, grid.unroll, strict=True)]


@functools.lru_cache(maxsize=256)
def tiled(phase: Phase, grid: Grid) -> tuple[Phase, Grid]:
    """A phase over the tiles and then the threads of one, and the grid that runs it."""
    thread, outer, moved = axis("thread", grid.team), [], {}
    inner: dict[Expr, int] = {}
    for k, (a, size) in enumerate(zip(phase.axes, tile_sizes(grid), strict=True)):
        tile, within = axis(f"tile{k}", -(-a.extent // size)), axis(f"within{k}", size)
        start = ix.shift(tile, 0, size)
        if a.extent % size:  # The last tile overlaps the one before, and stores the same values again.
            start = ix.clamp(forms.apply("convert", DType.I64, start), 0, a.extent - size)
        moved[a] = ix.affine([(start, 1), (within, 1)])
        outer += [tile] * (tile.extent > 1)
        inner |= {within: k} if size > 1 else {}
    roots = _staged(forms.substitute(phases.roots(phase.sinks), moved), list(inner), grid.chunk)
    axes, place, sinks = (*outer, thread), ix.unflatten(thread, grid.threads), []
    for turn in itertools.product(*map(range, grid.unroll)):
        own = {within: ix.shift(place[k], turn[k] * grid.threads[k]) for within, k in inner.items()}
        copies = phases.with_roots(phase.sinks, forms.substitute(roots, own))
        sinks += [sink._replace(axes=frozenset(axes)) for sink in copies]
    plain = Grid(
        tuple(range(len(axes))), -1, 1, (1,) * len(axes), len(outer), len(outer), grid.team, grid.team
    )
    return Phase(axes, tuple(sinks)), plain


def _staged(roots: Sequence[Expr], inner: list[Expr], chunk: int) -> list[Expr]:
    def stage(expr: Expr) -> Expr | None:
        if expr.op == "reduce":
            plain = len(expr.axes) == 1 and expr.fold not in forms.ORDERED_FOLDS
            return _chunked(expr, inner, chunk) if plain and not expr.free.isdisjoint(inner) else expr
        if expr.op == "load" and len(inner) == 2:
            down, along = (ix.stride(expr.args[0], a) for a in inner)
            return _table(expr, inner) if down == 1 and along not in (0, 1) else None
        return None

    return _replace(roots, stage)


def _chunked(total: Expr, inner: list[Expr], chunk: int) -> Expr:
    (whole,), wide = total.axes, total.dtype.computed
    size = min(chunk, whole.extent)
    part, step = axis("chunk", -(-whole.extent // size)), axis("step", size)
    position = ix.affine([(part, size), (step, 1)])

    def stage(expr: Expr) -> Expr | None:
        is_value = expr.op in BINDERS or expr.op == "load" or expr.op in OPERATIONS
        if step not in expr.free or not is_value:
            return expr
        common = not expr.free.issuperset(inner) and expr.dtype is not DType.BOOL
        if common and accesses([expr], step):
            return _table(expr, [*(a for a in inner if a in expr.free), step])
        return expr if expr.op in BINDERS else None

    (value,) = _replace(forms.substitute(total.args, {whole: position}), stage)
    idle = forms.const(value.dtype, forms.identity(total.fold, value.dtype))
    value = forms.guard(forms.within(position, whole.extent), value, idle)
    if part.extent == 1:
        return forms.bind("reduce", total.dtype, total.fold, [step], value)
    return forms.bind(
        "reduce", total.dtype, total.fold, [part], forms.bind("reduce", wide, total.fold, [step], value)
    )


def _table(value: Expr, axes: Sequence[Expr]) -> Expr:
    """`value` read back from a table. Rows have an odd length, so that a column lies in all the banks."""
    axes = sorted(axes, key=lambda a: sum(ix.stride(index, a) == 1 for index in accesses([value], a)))
    shape = [a.extent for a in axes]
    shape[-1] |= len(axes) > 1
    cell = axis("cell", math.prod(shape))
    (filled,) = forms.substitute([value], dict(zip(axes, ix.unflatten(cell, shape), strict=True)))
    return forms.lookup(forms.bind("table", value.dtype, None, [cell], filled), ix.flatten(axes, shape))


def _replace(roots: Sequence[Expr], rule: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Put what `rule` gives in place of the outermost nodes for which it gives anything."""
    done: dict[Expr, Expr] = {}

    def replaced(expr: Expr) -> bool:
        if new := rule(expr):
            done[expr] = new
        return expr in done

    for expr in postorder(roots, replaced):
        args = tuple(done[arg] for arg in expr.args)
        done[expr] = expr if args == expr.args else forms.rebuild(expr, args)
    return [done[root] for root in roots]
