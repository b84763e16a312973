"""The analytic cost model: width, unrolling and tiles scale a phase's census into cycles."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from autotune.core.fusion.phase import Phase
from autotune.core.fusion.plan import aligned
from autotune.core.ir import forms
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.expr import Expr, postorder
from autotune.core.tiling import machine
from autotune.core.tiling.census import Census, Place
from autotune.core.tiling.schedule import TURNED, Loops
from autotune.core.tiling.tiling import Nest
from autotune.core.tiling.traffic import traffic


class Estimate(NamedTuple):
    """Cycles on one core, bytes of scratch at most, and instructions of code."""

    cycles: float
    scratch: int
    code: float


def _overlapped(arithmetic: float, memory: float) -> float:
    return max(arithmetic, memory) + 0.3 * min(arithmetic, memory)


def least_cycles(phase: Phase, native: int) -> float:
    """What no loop order can beat on one core: each value computed once, each buffer moved once."""
    nodes = postorder([sink.value for sink in phase.sinks])
    operations = sum(OPERATIONS[e.op].cost * forms.volume(e.free) for e in nodes if e.op in OPERATIONS)
    touched = {e.attr: min(e.attr.size, forms.volume(e.free)) for e in nodes if e.op == "load"}
    touched |= {sink.buffer: sink.buffer.size for sink in phase.sinks}
    moved = sum(count * buffer.dtype.size for buffer, count in touched.items())
    return _overlapped(operations / native / machine.OPERATIONS_PER_CYCLE, moved / machine.bandwidth(moved))


def estimate(census: Census, nest: Nest, parts: Sequence[int]) -> Estimate:
    model = _Model(census, nest, parts)
    bodies: dict[Loops, list[Place]] = defaultdict(list)
    for place in census.work:
        bodies[place.loops].append(place)
    arithmetic, code = map(
        sum, zip(*(model.loop(loops, places) for loops, places in bodies.items()), strict=True)
    )
    memory = traffic(census.streams, model.step, model.parts)
    # Streaming spares reading the outputs first, but on some processors it is several times slower unless
    # whole lines are written in a row. So only a measurement may choose it.
    memory *= 1.05 if nest.stream else 1
    # A tail's lanes are rounded up to a power of two.
    scratch = sum(
        aligned(t.size * (2 * census.native if t.place.lane else 1)) * model.copies(t.place)
        for t in census.tables
    )
    slow = 1 + 0.05 * (scratch > 2 * machine.L1) + 0.5 * (scratch > 2 * machine.L2)
    return Estimate(_overlapped(arithmetic, memory) * slow, scratch, code)


class _Model:
    def __init__(self, census: Census, nest: Nest, parts: Sequence[int]) -> None:
        self.census, self.native, self.width = census, census.native, nest.width
        self.unroll = dict(zip(census.phase.axes, nest.unroll, strict=True))
        self.parts = dict(zip(census.phase.axes, parts, strict=True))

    def vectors(self, lane: Expr) -> int:
        return min(self.width, -(-lane.extent // self.native))

    def step(self, loop: Expr, lane: Expr | None) -> int:
        in_lanes = loop is lane or loop is self.census.plan.lane
        return self.vectors(loop) * self.native if in_lanes else self.unroll.get(loop, 1)

    def copies(self, place: Place) -> int:
        """How many instructions each operation at a place becomes."""
        return (self.vectors(place.lane) if place.lane else 1) * math.prod(
            self.unroll.get(a, 1) for a in place.varies
        )

    def steps(self, loop: Expr, lane: Expr | None) -> float:
        """A shorter last step counts by its share."""
        step = self.step(loop, lane)
        least = self.native if loop is lane or loop is self.census.plan.lane else 1
        whole, rest = divmod(loop.extent, step)
        return whole + (-(-rest // least) * least / step + 0.15) * bool(rest)

    def loop(self, loops: Loops, places: list[Place]) -> tuple[float, float]:
        """The cycles spent directly inside some loops, and the instructions there."""
        operations = moves = 0.0
        carried, turning = 0, 1
        for place in places:
            work, count = self.census.work[place], self.copies(place)
            blocks = [max((self.unroll.get(a, TURNED) for a in along), default=1) for along in work.across]
            operations += count * (work.operations + sum(self.native / size + 3 for size in blocks))
            moves += count * (work.moves + sum(self.native / size for size in blocks))
            carried += count * work.carried
            turning = TURNED if any(along - self.unroll.keys() for along in work.across) else turning
        size, widest = operations + moves, max(map(self.copies, places))
        busy = (
            max(operations / machine.OPERATIONS_PER_CYCLE, moves / machine.LOADS_PER_CYCLE)
            + 0.05 * size
            + 0.5
        )
        waiting = max(
            self.census.latency[loops] * min(1, size / machine.WINDOW), machine.LATENCY * bool(carried)
        )
        live = carried + widest * min(3, size / widest / 6) * turning**0.5 + 4
        spills = max(0, live - self.census.target.registers) * min(1 + size / widest / 20, 3)
        lane = next((place.lane for place in places if place.lane), None)
        steps = math.prod(self.steps(a, lane) for a in loops if a)
        steps *= math.prod(count for a, count in self.parts.items() if a not in loops)
        return steps * (math.hypot(busy, waiting) + spills) * (1 + size * turning / 20_000), size * turning


def parallel_us(cycles: float, tiles: int, cores: int) -> float:
    """The time of a phase whose tiles are shared among cores that are already awake."""
    busy = min(cores, tiles)
    idle = 0.5 * (busy - 1) / tiles  # On average, half a tile is left when the first core runs out.
    return (cycles + tiles * machine.TILE) / busy * (1 + idle) / machine.CYCLES_PER_US


def launch_us(cores: int) -> float:
    helpers = cores - 1
    return (
        machine.CALL + helpers**0.5 * machine.SUMMON + machine.WAKE * helpers / cores
    ) / machine.CYCLES_PER_US


def workspace_us(size: int) -> float:
    """XLA allocates the workspace at each call, and a large one often arrives as fresh pages."""
    return max(0, size - machine.L2) / machine.FRESH_BYTES_PER_CYCLE / machine.CYCLES_PER_US
