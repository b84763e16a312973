"""The legal ways to run one phase on a GPU."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from autotune.core.codegen.target import Target
from autotune.core.fusion import phase as phases
from autotune.core.fusion.phase import Phase
from autotune.core.gpu import cost, tiles
from autotune.core.gpu.lower import WARP, layout, plan_of
from autotune.core.ir import index as ix
from autotune.core.ir.expr import postorder
from autotune.core.tiling import orders
from autotune.core.tiling.orders import put
from autotune.core.tiling.pool import Options
from autotune.core.tiling.schedule import NEAR, accesses, is_legal, schedule
from autotune.core.tiling.tiling import Grid

TEAMS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
BLOCKS = TEAMS[5:]
VECTORS = (1, 2, 4, 8, 16)
CHUNKS = (8, 16, 32, 64, 128, 256)
_MOST_ELEMENTS = 32  # That a thread takes at a step.
_MOST_PRIVATE_BYTES = 512
_ORDERS, _POOL = 3, 24


class GridSpace(Options[Grid]):
    """`in_place` says that some output overwrites an input, so that nothing may be stored twice."""

    def __init__(self, phase: Phase, target: Target, in_place: bool) -> None:
        self.phase, self.target, self.in_place = phase, target, in_place
        self.rank, self.shapes = len(phase.axes), orders.shapes(phase)
        self.layout = functools.cache(functools.partial(layout, phase))
        self._us = functools.cache(lambda grid: cost.kernel_us(self.layout(grid), target))
        loads = [expr.attr for expr in postorder(phases.roots(phase.sinks)) if expr.op == "load"]
        self._buffers = {*loads, *(sink.buffer for sink in phase.sinks)}

    def predict(self, grid: Grid, cores: int = 1) -> float:
        return self._us(grid)

    def least_us(self, cores: int) -> float:
        return cost.LAUNCH_US + cost.copy_us(self._buffers, self.target)

    def best(self, cores: int) -> Grid | None:
        return next(iter(self._ranked), None)

    def promising(self, cores: int) -> list[Grid]:
        firsts = {(g.order, g.across, g.team > 1, g.threads): g for g in reversed(self._ranked)}
        return [*self._ranked[:_POOL], *firsts.values()]

    @functools.cached_property
    def _ranked(self) -> list[Grid]:
        found = self._sorted([*self._plain(), *self.tiled()])
        return self._sorted([*found, *(other for grid in found[:1] for other in self.neighbours(grid))])

    def _sorted(self, grids: Iterable[Grid]) -> list[Grid]:
        return sorted(filter(self.admits, dict.fromkeys(grids)), key=self.predict)

    def _plain(self) -> Iterator[Grid]:
        """Threads alone and in teams, with single elements and 16-byte vectors."""
        phase, ones, has_binders = self.phase, (1,) * self.rank, bool(orders.binders(self.phase))
        bulk = max(self._buffers, key=lambda buffer: (buffer.size * buffer.dtype.size, -buffer.dtype.size))
        wide = min(8, 16 // bulk.dtype.size)
        likely = sorted(dict.fromkeys(order for order, _ in self.shapes), key=self._strided)[:_ORDERS]
        for order, lanes in (shape for shape in self.shapes if shape[0] in likely):
            free = [phase.axes.index(a) for a in schedule(phase, order, lanes, hoist=False).tiled]
            inner = order[-1:] if has_binders or free != list(order) or phase.split else ()
            teams = [(-1, 1), *itertools.product([*inner, *[-1] * has_binders], (8, 32, 128, 256))]
            for vector, (across, team) in itertools.product((wide, 1), teams):
                spread = free.index(across) if across in free else len(free)
                yield self.normal(Grid(order, lanes, vector, ones, spread, across, team, 128))

    def _strided(self, order: tuple[int, ...]) -> int:
        """The accesses that jump far at each step of the innermost loop."""
        sinks, last = self.phase.sinks, [self.phase.axes[k] for k in order[-1:]]
        indices = [(i, a) for a in last for i in accesses([sink.value for sink in sinks], a)]
        indices += [(sink.offset, a) for a in last for sink in sinks]
        return sum(abs(ix.stride(index, a) or 0) > NEAR for index, a in indices)

    def tiled(self) -> Iterator[Grid]:
        """Tiles in shared memory, over the last axis and at most one other."""
        if not self.rank or not tiles.can_tile(self.phase):
            return
        ones, last = (1,) * self.rank, self.rank - 1

        def grid(threads: tuple[int, ...], each: tuple[int, ...], chunk: int) -> Grid:
            team = math.prod(threads)
            return Grid(tuple(range(self.rank)), -1, 1, each, 0, -1, team, team, threads, chunk)

        shapes = [((8, 32), (4, 1)), ((8, 32), (8, 2))] if self._strided(tuple(range(self.rank))) else []
        if orders.binders(self.phase):
            shapes = [((16, 16), (4, 4)), ((16, 16), (2, 2)), ((8, 8), (2, 2))]
            yield from (grid(put(ones, last, 64), put(ones, last, each), 128) for each in (1, 4))
        for k, ((down, along), (rows, columns)) in itertools.product(range(last), shapes):
            yield grid(put(put(ones, k, down), last, along), put(put(ones, k, rows), last, columns), 32)

    def normal(self, grid: Grid) -> Grid:
        """The same grid as any other that runs alike."""
        if grid.threads:
            return grid
        axes, lanes = self.phase.axes, grid.lanes if grid.vector > 1 else -1
        return grid._replace(
            lanes=lanes,
            unroll=tuple(1 if k == lanes else min(n, axes[k].extent) for k, n in enumerate(grid.unroll)),
            spread=0 if self.phase.split else grid.spread,
            across=grid.across if grid.team > 1 else -1,
            block=grid.team if grid.team > WARP else grid.block,
        )

    def _is_well_formed(self, grid: Grid) -> bool:
        counts = (*grid.unroll, *grid.threads, 1)
        return (
            sorted(grid.order) == list(range(self.rank))
            and len(grid.unroll) == self.rank
            and len(grid.threads) in (0, self.rank)
            and min(counts) >= 1
            and grid.vector * math.prod(grid.unroll) <= _MOST_ELEMENTS
            and (grid.vector in VECTORS and grid.team in TEAMS and grid.block in BLOCKS)
            and all(-1 <= k < self.rank for k in (grid.lanes, grid.across))
            and 0 <= grid.spread <= self.rank
        )

    def _is_legal(self, grid: Grid) -> bool:
        phase = self.phase
        if grid.threads:
            pairs = list(zip(phase.axes, tiles.tile_sizes(grid), strict=True))
            fit = all(a.extent >= size and not (self.in_place and a.extent % size) for a, size in pairs)
            whole = grid.team == grid.block == math.prod(grid.threads)
            return fit and whole and grid.chunk in CHUNKS and tiles.can_tile(phase)
        if not all(is_legal(phase, grid.order, k) for k in (grid.lanes, grid.across)):
            return False
        plan, across = plan_of(phase, grid), phase.axes[grid.across] if grid.across >= 0 else None
        scanned = any(scan.args[1] is across for scan in plan.scans)  # Threads must hold consecutive steps.
        return not (scanned and grid.unroll[grid.across] > 1) and (
            across is phase.split or across not in plan.tiled
        )

    def admits(self, grid: Grid) -> bool:
        """Whether a well-formed grid is legal and within the limits of a launch."""
        if not self._is_legal(grid):
            return False
        made = self.layout(grid)
        tables = made.shared_bytes * (grid.block // grid.team)
        useful = bool(tables) or not grid.threads
        fits = tables <= cost.SHARED_BYTES and made.private_bytes <= _MOST_PRIVATE_BYTES
        return useful and fits and made.blocks < 2**31

    def fitted(self, grid: Grid) -> Grid | None:
        normal = self.normal(grid) if self._is_well_formed(grid) else None
        return normal if normal and self.admits(normal) else None

    def neighbours(self, grid: Grid, cores: int = 1) -> list[Grid]:
        def around(count: int) -> tuple[int, int]:
            return count // 2, count * 2

        found = [
            grid._replace(unroll=put(grid.unroll, k, n)) for k, u in enumerate(grid.unroll) for n in around(u)
        ]
        if grid.threads:
            found += [grid._replace(chunk=n) for n in around(grid.chunk) if orders.binders(self.phase)]
        else:
            found += [grid._replace(vector=n) for n in around(grid.vector)]
            found += [grid._replace(team=n) for n in around(grid.team)]
            found += [grid._replace(block=n) for n in around(grid.block)]
            found.append(grid._replace(spread=grid.spread - 1))
        return [other for other in dict.fromkeys(map(self.fitted, found)) if other and other != grid]

    def features(self, grid: Grid) -> dict[str, float | str]:
        found: dict[str, float | str] = {"loops": f"{grid.order} {grid.lanes} {grid.across} {grid.threads}"}
        counts = {"vector": grid.vector, "team": grid.team, "block": grid.block, "chunk": grid.chunk or 1}
        counts |= {f"unroll{k}": count for k, count in enumerate(grid.unroll)}
        return found | {"spread": grid.spread} | {name: math.log2(count) for name, count in counts.items()}

    def words(self, grid: Grid) -> str:
        told = [f"{self.layout(grid).blocks} blocks of {grid.block} threads"]
        if grid.threads:
            sizes = "x".join(map(str, tiles.tile_sizes(grid)))
            return f"{told[0]}, tiles of {sizes} in shared memory, {math.prod(grid.unroll)} for each thread"
        if grid.team > 1:
            team = (
                "a block" if grid.team > WARP else "a warp" if grid.team == WARP else f"{grid.team} threads"
            )
            told.append(f"{team} along {orders.name(grid.across)}")
        return ", ".join(told + orders.words(self.phase, grid.order, grid.lanes, grid.vector, grid.unroll))
