"""The cost model's account of memory: cycles for moving data that is not in the first-level cache."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from autotune.core.ir.expr import Buffer, Expr
from autotune.core.tiling import machine
from autotune.core.tiling.census import Stream
from autotune.core.tiling.schedule import NEAR

_ROWS = 4  # Rows that a core reads and writes side by side at full speed.


class Walk(NamedTuple):
    """How one loop moves through a buffer: by `stride` elements a position, over a tile's `extent`."""

    stride: int | None
    extent: int
    tiles: int
    step: int


def footprint(streams: Collection[Stream]) -> int:
    return sum(buffer.size * buffer.dtype.size for buffer in {stream.buffer for stream in streams})


def traffic(
    streams: Collection[Stream], step: Callable[[Expr, Expr | None], int], parts: Mapping[Expr, int]
) -> float:
    """`step` gives the positions that a loop takes at once, and `parts` the tiles of each phase axis."""
    total = footprint(streams)
    sweeps: dict[Buffer, dict[object, tuple[float, float]]] = defaultdict(dict)
    rows: dict[Buffer, int] = defaultdict(int)
    for buffer, place, strides, sweep in streams:
        size, loops = buffer.dtype.size, [(a, s) for a, s in zip(place.loops, strides, strict=True) if a]
        walks = [
            Walk(s, -(-a.extent // parts.get(a, 1)), parts.get(a, 1), step(a, place.lane)) for a, s in loops
        ]
        apart = math.prod(walk.step for walk in walks[:-1] if abs(walk.stride or 0) * size >= 1024)
        rows[buffer] = max(rows[buffer], apart * (1 if buffer.space == "in" else 2))
        # A later sweep finds the data wherever one step of the outermost loop fits.
        between = _touched(walks, 0 if loops and loops[0][0] in parts else -1) * size
        again = _moving(buffer, walks, between) if between > machine.L1 else 0
        which = (sweep, place.loops)
        sweeps[buffer][which] = max(sweeps[buffer].get(which, (0, 0)), (_moving(buffer, walks, total), again))
    cycles = 0.0
    for costs in sweeps.values():
        first, *later = sorted(costs.values(), reverse=True)
        cycles += first[0] + sum(again for _, again in later)
    return cycles * min(2.5, 1 + 0.04 * max(0, sum(rows.values()) - _ROWS) * (total > machine.L2))


def _touched(walks: list[Walk], outer: int) -> int:
    """The elements read in one step of loop number `outer`."""
    return math.prod(w.extent if k > outer else w.step for k, w in enumerate(walks) if w.stride != 0)


def _moving(buffer: Buffer, walks: list[Walk], among: int) -> float:
    """Cycles for one sweep over a buffer that shares the caches with `among` bytes in all."""
    size = buffer.dtype.size
    run, gap = max([1, *(abs(w.stride) * w.step for w in walks if w.stride and abs(w.stride) <= NEAR)]), 0
    for walk in reversed(walks):  # How far it goes on in a straight line, and how far it then jumps.
        if walk.stride is None or abs(walk.stride) > run:
            gap = abs(walk.stride or 1) * size
            break
        run = max(run, abs(walk.stride) * walk.extent)
    whole = size * min(buffer.size, math.prod(w.extent * w.tiles for w in walks if w.stride != 0))
    cycles, repeats = whole / machine.bandwidth(among) * (1 if buffer.space == "in" else 1.3), 1
    for k, walk in enumerate(walks):
        if walk.stride == 0:  # What the inner loops touch is read again at each step, from where it fits.
            touched, steps = size * _touched(walks, k), -(-walk.extent // walk.step) * walk.tiles
            cycles += repeats * (steps - 1) * whole / machine.bandwidth(touched) * (touched > machine.L1)
            repeats *= steps
    paged = gap >= 4096 and buffer.size * size > machine.TRANSLATED  # Each run starts with a page walk.
    return cycles * (1 + bool(gap) * (192 + 576 * (gap % 4096 == 0) + 512 * paged) / (run * size))
