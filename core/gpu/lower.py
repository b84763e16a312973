"""From a phase and its grid to the loops that each thread of a team runs.

All threads of a team take the same path through the loops, so they can meet anywhere. In a `together`
loop each has a step of its own, and so values that depend on the counter differ between them. A reduction
or table that depends on no such counter is the whole team's work; any other is each thread's own.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autotune.core.codegen.loops import Barrier, Item, Kernel
from autotune.core.codegen.lower import Lowering
from autotune.core.codegen.pieces import Spec
from autotune.core.fusion.phase import Phase
from autotune.core.fusion.plan import aligned
from autotune.core.gpu.tiles import tiled
from autotune.core.ir.expr import Expr
from autotune.core.tiling.schedule import Schedule, schedule
from autotune.core.tiling.tiling import Grid

WARP = 32


class Layout(NamedTuple):
    """A kernel and its launch. `sizes` has the tile size of each tiled axis; a team takes one tile."""

    kernel: Kernel
    sizes: tuple[int, ...]
    tiles: int
    team: int
    block: int

    @property
    def blocks(self) -> int:
        return -(-self.tiles * self.team // self.block)

    @property
    def shared_bytes(self) -> int:
        """Of one team."""
        shared = (b for b in self.kernel.buffers if b.space == "shared")
        return max((b.place + aligned(b.size * b.dtype.size) for b in shared), default=0)

    @property
    def private_bytes(self) -> int:
        return sum(b.size * b.dtype.size for b in self.kernel.buffers if b.space == "scratch")


def layout(phase: Phase, grid: Grid) -> Layout:
    if grid.threads:
        phase, grid = tiled(phase, grid)
    plan = plan_of(phase, grid)
    steps = [grid.vector if a is plan.lane else grid.unroll[phase.axes.index(a)] for a in plan.tiled]
    if phase.split:
        sizes, tiles = [-(-phase.split.extent // (phase.slices * steps[0])) * steps[0]], phase.slices
    else:
        sizes, tiles = steps, math.prod(-(-a.extent // n) for a, n in zip(plan.tiled, steps, strict=True))
    kernel = _lower(phase, grid._replace(team=min(grid.team, 2), block=0))
    return Layout(kernel, tuple(sizes), tiles, grid.team, grid.block)


def plan_of(phase: Phase, grid: Grid) -> Schedule:
    plan = schedule(phase, grid.order, grid.lanes, hoist=False)
    return plan if phase.split else plan._replace(tiled=plan.tiled[: grid.spread])


@functools.lru_cache(maxsize=1024)
def _lower(phase: Phase, grid: Grid) -> Kernel:
    """The loops are the same for a team of any size above 1."""
    lowering = _TeamLowering(phase, grid)
    return lowering.kernel(phase, plan_of(phase, grid), [grid.unroll[k] for k in grid.order])


class _TeamLowering(Lowering):
    def __init__(self, phase: Phase, grid: Grid) -> None:
        super().__init__(grid.vector, 1)
        self.alone, self.folds = grid.team == 1, bool(phase.slices)
        self.across = phase.axes[grid.across] if grid.across >= 0 else None
        self.varying: frozenset[Expr] = frozenset()

    def is_private(self, binder: Expr) -> bool:
        return self.alone or not self.varying.isdisjoint(binder.free)

    def clear(self, plan: Schedule, which: Expr) -> None:
        super().clear(plan, which)
        self.block += [Barrier()] * (not self.alone)

    def outer(self, spec: Spec) -> Spec:
        if spec.axis is not self.across:
            return spec
        # A sum in memory must fall to the same thread every time.
        return spec._replace(together=True, uniform=spec.uniform or self.folds)

    def inner(self, batch: dict[Expr, Item], lane: Expr | None) -> list[Spec]:
        specs = [spec._replace(unroll=1) for spec in super().inner(batch, lane)]
        if self.is_private(next(iter(batch))):
            return specs
        shared = max(reversed(specs), key=lambda spec: min(spec.axis.extent, WARP))
        return [spec._replace(together=spec is shared) for spec in specs]

    def kind(self, binder: Expr) -> object:
        return super().kind(binder), self.is_private(binder)

    @contextlib.contextmanager
    def opening(self, spec: Spec, counter: Expr) -> Iterator[bool]:
        together, outside = spec.together and not self.alone and counter.extent > 1, self.varying
        self.varying = outside | {counter} if together else outside
        yield together
        self.varying = outside

    def slide(self, runs: list[list[Expr]], counter: Expr, roots: Sequence[Expr]) -> None:
        """A team takes too few steps for a ring of rows to pay."""

    def fold_together(self, batch: dict[Expr, Item]) -> None:
        # The first barrier lets slower threads finish reading what is about to be overwritten.
        shared = any(binder.op == "table" and not self.is_private(binder) for binder in batch)
        self.block += [Barrier()] * shared
        super().fold_together(batch)
        self.block += [Barrier()] * shared

    def allocate(self, array: Expr, elements: int) -> None:
        super().allocate(array, elements)
        if array.op == "table" and not self.is_private(array):
            self.storage[array] = self.storage[array]._replace(space="shared")
