"""What follows from a loop order: which scans stream, and what moves out of loops into scratch.

Streaming brings two more kinds of node. A `running` (value, position, cell, index) with a fold as its
attr is the scan so far; it keeps its state at `index` of a `cell`, which is scratch that lives as long as
the loops over the cell's arguments stand still.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from autotune.core.codegen.launcher import MAX_TILED
from autotune.core.fusion import phase as phases
from autotune.core.fusion.phase import Phase, Sink
from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.expr import BINDERS, Expr, node, postorder
from autotune.core.ir.types import DType

NEAR = 8  # Lanes at most this far apart are loaded whole and shuffled.
TURNED = 8  # A reduction that reads across the lanes takes this many steps at once.
_REUSE = 8
_WORTH_KEEPING = 4
_TABLE_ELEMENTS = 1 << 17

Loops = tuple[Expr | None, ...]  # Enclosing loops, outermost first; None for one whose name is shadowed.


class Schedule(NamedTuple):
    """A phase under a loop order. `scans` are evaluated at every step; only `tiled` axes may be cut."""

    loops: tuple[Expr, ...]
    lane: Expr | None
    sinks: tuple[Sink, ...]
    scans: tuple[Expr, ...]
    tiled: tuple[Expr, ...]


def is_legal(phase: Phase, order: Sequence[int], lanes: int) -> bool:
    loops = [phase.axes[k] for k in order]
    for sink in phase.sinks:
        if sink.axes != set(loops[: len(sink.axes)]):
            return False
        folded = sink.fold and lanes >= 0 and phase.axes[lanes] in sink.axes - sink.offset.free
        if folded and not sink.offset.free.isdisjoint(loops[order.index(lanes) :]):
            return False  # The lanes would be folded together once for each element.
    return True


@functools.lru_cache(maxsize=512)
def schedule(phase: Phase, order: tuple[int, ...], lanes: int, hoist: bool = True) -> Schedule:
    loops, lane = tuple(phase.axes[k] for k in order), phase.axes[lanes] if lanes >= 0 else None
    streamed: dict[Expr, Expr] = {}

    def stream(expr: Expr) -> Expr | None:
        if expr.op != "lookup" or not expr.args[0].fold:
            return None
        table, place = expr.args
        (step,) = table.axes
        inner = [a for a in home(expr, loops)[loops.index(place) + 1 :] if a] if place in loops else []
        in_order = place in loops and place is not phase.split and place.extent == step.extent
        if in_order and place not in table.free and table.free <= set(loops) and table.free.issuperset(inner):
            (value,) = forms.substitute(table.args, {step: place})
            running = _running(
                table, value, place, [a for a in loops if a in table.free], inner, len(streamed)
            )
            streamed[running] = place
            return running
        running = _running(table, table.args[0], step, sorted(table.free, key=lambda a: a.rank), [], -1)
        return forms.lookup(node("table", table.dtype, (running,), (None, table.axes)), place)

    exprs = forms.rewrite(phases.roots(phase.sinks), stream)
    exprs = _hoist(exprs, loops, lane) if hoist else exprs
    scans = tuple(
        expr for expr in postorder(exprs, enter_binders=True) if expr.op == "running" and _streams(expr)
    )
    shared = [a for a in loops if all(a in sink.axes for sink in phase.sinks) and a not in streamed.values()]
    tiled = (phase.split,) if phase.split else tuple(shared[:MAX_TILED])
    return Schedule(loops, lane, tuple(phases.with_roots(phase.sinks, exprs)), scans, tiled)


def _streams(running: Expr) -> bool:
    return running.args[2].attr[0] >= 0


def _running(table: Expr, value: Expr, place: Expr, free: list[Expr], inner: list[Expr], serial: int) -> Expr:
    # A long f32 sum is carried in f64, so that its error does not grow with its length.
    long = table.fold == "add" and table.dtype.computed is DType.F32 and place.extent > 256
    outer = tuple(a for a in free if a not in inner)
    label = (serial, forms.volume(inner), table.rank)
    cell = node("cell", DType.F64 if long else table.dtype.computed, outer, label)
    return node("running", table.dtype, (value, place, cell, ix.flatten(inner)), table.fold)


def home(expr: Expr, loops: Loops) -> Loops:
    """The loops that an expression is evaluated in: all up to the last that it depends on."""
    depth = len(loops)
    while depth and loops[depth - 1] not in expr.free:
        depth -= 1
    return loops[:depth]


def accesses(roots: Sequence[Expr], along: Expr) -> list[Expr]:
    """The flat indices of the memory read under `roots` that moves with an axis."""
    nodes = postorder(
        roots, lambda expr: along not in expr.free or (expr.op == "table" and expr not in roots)
    )
    return [e.args[-1] for e in nodes if e.op in ("load", "lookup") and along in e.args[-1].free]


def _awkwardness(roots: Sequence[Expr], lane: Expr) -> int:
    strides = [ix.stride(index, lane) for index in accesses(roots, lane)]
    return sum(0 if s == 1 else 1 if s is not None and abs(s) <= NEAR else 4 for s in strides)


def inner_loops(binders: Sequence[Expr], outer_lane: bool) -> tuple[tuple[Expr, ...], Expr | None]:
    """The order of the loops of reductions or tables with the same axes, and which goes into lanes."""
    axes, values = binders[0].axes, [value for binder in binders for value in binder.args]
    if outer_lane:
        return axes, None
    ordered = any(binder.op == "table" or binder.fold in forms.ORDERED_FOLDS for binder in binders)
    choices = axes[-1:] if ordered else axes[::-1]
    lane = min(choices, key=lambda a: _awkwardness(values, a) + 16 / a.extent)
    nested = [e for e in postorder(values, lambda expr: lane not in expr.free) if e.op in BINDERS]
    if any(forms.volume(binder.axes) >= 32 for binder in nested) and _awkwardness(nested, lane):
        return axes, None
    return (*(a for a in axes if a is not lane), lane), lane


def transposes(roots: Sequence[Expr], step: Expr, lane: Expr) -> bool:
    """Whether some load runs along `step` but across the lanes, so that unrolling lets blocks be turned."""
    return any(
        ix.stride(i, step) == 1 and ix.stride(i, lane) not in (0, 1, None) for i in accesses(roots, lane)
    )


def sliding(roots: Sequence[Expr], loop: Expr, bound: Collection[Expr]) -> list[list[Expr]]:
    """Runs of tables in which each is, at the next step of `loop`, what the following one is now.

    These are the rows of a stencil: a step need fill only the last, and finds the others in scratch.
    """
    nodes = postorder(roots, lambda expr: loop not in expr.free)
    tables = [e for e in nodes if e.op == "table" and all(a is loop or a in bound for a in e.free)]
    if len(tables) < 2:
        return []
    later = forms.substitute(tables, {loop: ix.shift(loop, 1)})
    before = {then: now for now, then in zip(tables, later, strict=True) if then in tables}
    following = {now: then for then, now in before.items()}  # A row is in one run only.
    runs = [[table] for table in following if table not in before]
    for run in runs:
        while run[-1] in following:
            run.append(following[run[-1]])
    return runs


def enter(binder: Expr, loops: Loops, lane: Expr | None) -> tuple[Loops, Expr | None]:
    """The loops around a binder's values, and their axis in lanes."""
    outer_lane = lane in binder.free
    axes, own = inner_loops([binder], outer_lane)
    return (*(None if a in axes else a for a in home(binder, loops)), *axes), lane if outer_lane else own


def _is_scattered(expr: Expr, axes: Sequence[Expr], lane: Expr) -> bool:
    """Whether packing pays: the lanes are apart in memory, or the vectors are so far apart that they crowd
    into a few sets of the cache."""
    steps = [ix.stride(index, axes[-1]) or 0 for index in accesses([expr], axes[-1])]
    crowded = forms.volume(axes) >= 32 and any(abs(step) * expr.dtype.size >= 512 for step in steps)
    return crowded or bool(_awkwardness([expr], lane))


def _hoist(roots: Sequence[Expr], loops: Loops, lane: Expr | None) -> list[Expr]:
    """Keep in scratch what a loop would otherwise compute, or gather into lanes, again at each step."""
    done: dict[Expr, Expr] = {}

    @functools.cache
    def table_axes(free: frozenset[Expr]) -> list[Expr]:
        used = [k for k, a in enumerate(loops) if a in free]
        idle = [k for k in range(max(used, default=0)) if k not in used]
        reuse = forms.volume([a for k in idle if (a := loops[k])])
        axes = [a for k in used if (a := loops[k]) and idle and k > idle[0]]
        size = forms.volume(axes) * (16 if lane in free and lane not in axes else 1)
        return sorted(axes, key=lambda a: a is lane) if reuse >= _REUSE and size <= _TABLE_ELEMENTS else []

    def moved(expr: Expr) -> bool:
        axes = table_axes(expr.free) if expr.op in OPERATIONS or expr.op in ("load", "reduce") else []
        if not axes or expr.dtype is DType.BOOL:
            return False
        varying = postorder([expr], lambda inner: inner.free.isdisjoint(axes))
        if any(inner.op == "running" and _streams(inner) for inner in varying):
            return False
        cost = sum(OPERATIONS[e.op].cost if e.op in OPERATIONS else 8 * (e.op == "reduce") for e in varying)
        if cost < _WORTH_KEEPING and not (lane and lane in expr.free and _is_scattered(expr, axes, lane)):
            return False
        (table,) = _hoist([forms.bind("table", expr.dtype, None, axes, expr)], loops, lane)
        done[expr] = forms.lookup(table, ix.flatten(axes))
        return True

    for expr in postorder(roots, moved, enter_binders=False):
        if expr.op in BINDERS:
            args = tuple(_hoist(expr.args, *enter(expr, loops, lane)))
        else:
            args = tuple(done[arg] for arg in expr.args)
        done[expr] = expr if args == expr.args else forms.rebuild(expr, args)
    return [done[root] for root in roots]
