"""The loop orders worth trying for a phase."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from autotune.core.fusion.phase import Phase
from autotune.core.ir.expr import BINDERS, Expr, postorder
from autotune.core.tiling.schedule import is_legal

Shape = tuple[tuple[int, ...], int]  # A loop order, and the axis in lanes.


def binders(phase: Phase) -> list[Expr]:
    return [expr for expr in postorder([sink.value for sink in phase.sinks]) if expr.op in BINDERS]


def shapes(phase: Phase) -> list[Shape]:
    """The legal pairs of loop order and axis in lanes."""
    heavy = list(dict.fromkeys(binder.free for binder in binders(phase)))
    natural = tuple(range(len(phase.axes)))
    orders = list(itertools.permutations(natural)) if len(natural) <= 3 else [natural]
    for k in natural if len(natural) > 3 else ():
        rest = natural[:k] + natural[k + 1 :]
        orders += [(k, *rest), (*rest, k), (*rest[:-1], k, rest[-1])]
    for sets in (heavy, [sink.axes for sink in phase.sinks]):  # The most shared axes outermost.
        sharing = [sum(a in some for some in sets) for a in phase.axes]
        orders.append(tuple(sorted(natural, key=sharing.__getitem__, reverse=True)))
    found = []
    for order in dict.fromkeys(orders):
        # An outer axis belongs in lanes only if the loops inside it are those of reductions.
        lanes = [*order[:-3:-1], *(k for k in order if any(phase.axes[k] in free for free in heavy))]
        lanes += [-1] * (bool(heavy) or not order)
        found += [(order, k) for k in dict.fromkeys(lanes) if is_legal(phase, order, k)]
    return found or [(orders[-1], -1)]


def name(k: int) -> str:
    """Axis k, for a reader."""
    return "reductions" if k < 0 else "ijklmpqrstuvw"[k % 13]


def words(phase: Phase, order: Sequence[int], lanes: int, count: int, unroll: Sequence[int]) -> list[str]:
    """Loops with `count` lanes along the axis `lanes`, for a reader."""
    loops = " ".join(f"{name(k)}<{phase.axes[k].extent}" for k in order)
    told = [f"loops {loops}"] * bool(loops) + [f"{count} lanes along {name(lanes)}"] * (count > 1)
    told += [f"{name(k)} unrolled {times}x" for k, times in enumerate(unroll) if times > 1]
    return told + [f"two-phase in {phase.slices} slices"] * bool(phase.slices)


def put(values: tuple[int, ...], position: int, value: int) -> tuple[int, ...]:
    return (*values[:position], value, *values[position + 1 :])
