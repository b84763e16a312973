"""The analytic cost model.

A phase is walked once for each loop order and choice of lanes, to count what is done in which loop. Width,
unrolling and tiles then only scale those counts.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.core.codegen.target import Target
from autotune.core.fusion.group import Group, Stage
from autotune.core.fusion.phase import Phase
from autotune.core.fusion.plan import aligned
from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.expr import BINDERS, INDICES, Buffer, Expr, postorder
from autotune.core.tiling import machine
from autotune.core.tiling.schedule import NEAR, Loops, enter, home, schedule
from autotune.core.tiling.tiling import Nest

_DIVIDED = ("divide", "sqrt")  # Their cost is mostly waiting for one unit, which other work can overlap.
_CALLED = {"sine", "cosine", "tan", "atan2", "power", "cbrt"}  # XLA calls a scalar library for these.
_STREAMS = 4  # Rows that a core reads and writes side by side at full speed.


def native_lanes(phase: Phase, target: Target) -> int:
    """The lanes of one vector, going by the element size that most of the work is in."""
    nodes = postorder([sink.value for sink in phase.sinks])
    data = [e for e in nodes if e.op not in INDICES and e.op != "const" and e.dtype.bits > 1 and e.free]
    sizes = Counter(e.dtype.computed.size for e in data) or Counter([4])
    return target.vector_bytes // max(sizes, key=lambda size: (sizes[size] * size, size))


def least_cycles(phase: Phase, native: int) -> float:
    """What no loop order can beat on one core: each value computed once, each buffer moved once."""
    nodes = postorder([sink.value for sink in phase.sinks])
    operations = sum(OPERATIONS[e.op].cost * forms.volume(e.free) for e in nodes if e.op in OPERATIONS)
    touched = {e.attr: min(e.attr.size, forms.volume(e.free)) for e in nodes if e.op == "load"}
    touched |= {sink.buffer: sink.buffer.size * 3 // 2 for sink in phase.sinks}
    moved = sum(count * buffer.dtype.size for buffer, count in touched.items())
    return _overlapped(
        operations / native / machine.OPERATIONS_PER_CYCLE, moved / machine.bandwidth(moved / 1.25)
    )


def _overlapped(arithmetic: float, memory: float) -> float:
    return max(arithmetic, memory) + 0.3 * min(arithmetic, memory)


class Place(NamedTuple):
    """Where work is done: in which loops, varying with which of them, with which in lanes."""

    loops: Loops
    varies: frozenset[Expr]
    lane: Expr | None


@dataclass
class Work:
    """For one vector: arithmetic, loads and stores, accumulators carried round the loop, and loads across
    the lanes by the axes that they run along."""

    operations: float = 0
    moves: float = 0
    carried: int = 0
    across: tuple[frozenset[Expr], ...] = ()


class Estimate(NamedTuple):
    """Cycles on one core, bytes of scratch and instructions of code."""

    cycles: float
    scratch: int
    code: float


class Profile:
    """What a phase does under one loop order and choice of lanes."""

    def __init__(self, phase: Phase, order: tuple[int, ...], lanes: int, target: Target, native: int) -> None:
        self.phase, self.native, self.registers = phase, native, target.registers
        self.vector_bytes = target.vector_bytes
        self.plan = plan = schedule(phase, order, lanes)
        self.work: dict[Place, Work] = defaultdict(Work)
        self.latency: dict[Loops, float] = defaultdict(float)
        self.tables: list[tuple[int, frozenset[Expr], bool]] = []
        self.streams: dict[tuple[Buffer, Place, tuple[int | None, ...]], None] = {}
        self.accesses = 0
        self._seen: set[tuple[Expr, Loops]] = set()
        self._walk([sink.value for sink in plan.sinks], plan.loops, plan.lane)
        neighbours = Counter(sink.buffer for sink in plan.sinks)
        for sink in plan.sinks:
            loops, lane = plan.loops[: len(sink.axes)], plan.lane if plan.lane in sink.axes else None
            stored = Place(
                home(sink.index, loops), sink.index.free, lane if lane in sink.index.free else None
            )
            for _ in range(2 if sink.fold else 1):
                self._access(sink.buffer, sink.index, stored, neighbours[sink.buffer], store=True)
            if sink.fold:
                self._fold(sink.fold, sink.value, Place(loops, sink.axes, lane), stored)

    def _walk(self, roots: Sequence[Expr], loops: Loops, lane: Expr | None) -> None:
        chain: dict[Expr, float] = {}
        for expr in postorder(roots, enter_binders=False):
            at = Place(home(expr, loops), expr.free, lane if lane in expr.free else None)
            if (expr, at.loops) in self._seen or expr.op in ("axis", "affine", "const"):
                continue
            self._seen.add((expr, at.loops))
            cost = 0.0
            if expr.op in BINDERS:
                cost = self._binder(expr, at, *enter(expr, loops, lane))
            elif expr.op in ("load", "lookup"):
                self._access(expr.attr, expr.args[-1], at, 1)
            elif expr.op == "running":
                cost = 10 if at.lane in expr.args[1].free else 2
                self.work[at].carried += 1
            elif expr.op == "cell":
                self.tables.append((expr.attr[1] * 8, expr.free, at.lane is not None))
            elif expr.op in OPERATIONS:
                size = max(expr.dtype.computed.size, expr.args[-1].dtype.computed.size)
                cost = OPERATIONS[expr.op].cost * max(
                    1, size * self.native / self.vector_bytes if at.lane else 1
                )
                cost *= 8 if expr.op in ("divide", "remainder") and not expr.dtype.is_float and at.lane else 1
                cost += 4 * (expr.dtype.is_half and expr.op != "select")
            else:
                cost = {"nonneg": 0.25, "clamp": 2}.get(expr.op, 4 if at.lane else 1)
            self.work[at].operations += cost
            earlier = (
                chain.get(arg, 0)
                for arg in expr.args
                if arg.free == expr.free or at.loops[-1:] == home(arg, loops)[-1:]
            )
            chain[expr] = max(earlier, default=0) + machine.LATENCY * (
                min(cost, 4) if expr.op in _DIVIDED else cost**0.9
            )
            self.latency[at.loops] = max(self.latency[at.loops], chain[expr])

    def _binder(self, expr: Expr, at: Place, loops: Loops, lane: Expr | None) -> float:
        self._walk(expr.args, loops, lane)
        inside = Place(loops, expr.free.union(expr.axes), lane)
        if expr.op == "table":
            self.work[inside].moves += 2
            self.tables.append(
                (forms.volume(expr.axes) * expr.dtype.computed.size, expr.free, at.lane is not None)
            )
            return 0
        return self._fold(expr.fold, expr.args[0], inside, at)

    def _fold(self, fold: str, value: Expr, inside: Place, result: Place) -> float:
        """Count the steps, and give the cost of ending."""
        each = 5 if fold in forms.ORDERED_FOLDS else 4 if fold in ("maximum", "minimum") else 1
        self.work[inside].operations += 0 if value.op == "product" else each
        self.work[inside].carried += inside.loops != result.loops
        return (8 + 2 * each) if inside.lane and not result.lane else 1

    def _access(
        self, buffer: Buffer | None, index: Expr, at: Place, family: int, store: bool = False
    ) -> None:
        work, step = self.work[at], ix.stride(index, at.lane) if at.lane else 0
        work.moves += 2 if store else 1
        if step is None:
            work.moves += self.native * (2 if any(e.op == "clamp" for e in postorder([index])) else 1)
        elif step not in (0, 1) and (abs(step) <= family if store else abs(step) <= NEAR):
            work.operations += abs(step)
        elif store and step != 1:
            work.moves += 3 * self.native * bool(step)
        elif step not in (0, 1):
            work.across += (frozenset(a for a in index.free if ix.stride(index, a) == 1),)
        if buffer and buffer.size * buffer.dtype.size > machine.L1:
            self.accesses += not store
            self.streams[buffer, at, tuple(ix.stride(index, a) if a else 0 for a in at.loops)] = None

    def gains_by_unrolling(self, loop: Expr) -> bool:
        """Whether steps of an outer loop would share loads, fill in one another's waits, or turn blocks."""
        inside = [(place, work) for place, work in self.work.items() if loop in place.loops]
        shifted = (
            len({(buffer, strides) for buffer, _, strides in self.streams if buffer.space == "in"})
            < self.accesses
        )
        return any(
            any(loop in along for along in work.across)
            or (place.loops[-1] is not loop and (loop not in place.varies or work.carried or shifted))
            for place, work in inside
        )

    def estimate(self, nest: Nest, parts: Sequence[int]) -> Estimate:
        unroll = dict(zip(self.phase.axes, nest.unroll, strict=True))
        cuts = dict(zip(self.phase.axes, parts, strict=True))
        owners = {place.loops: place.lane for place in self.work if place.lane}

        def lanes(lane: Expr) -> int:
            return min(self.native * nest.width, -(-lane.extent // self.native) * self.native)

        def step(loop: Expr | None, lane: Expr | None) -> int:
            return (
                lanes(loop) if loop and loop in (lane, self.plan.lane) else unroll.get(loop, 1) if loop else 1
            )

        def copies(place: Place) -> int:
            wide = lanes(place.lane) // self.native if place.lane else 1
            return wide * math.prod(unroll.get(a, 1) for a in place.varies)

        totals: dict[Loops, Work] = defaultdict(Work)
        for place, work in self.work.items():
            total, count = totals[place.loops], copies(place)
            turned = [max((unroll.get(a, 8) for a in along), default=1) for along in work.across]
            total.operations += count * (work.operations + sum(self.native / u + 3 for u in turned))
            total.moves += count * (work.moves + sum(self.native / u for u in turned))
            total.carried += count * work.carried
        arithmetic = code = 0.0
        for loops, total in totals.items():
            lane = owners.get(loops)
            steps = math.prod(
                _steps(a, step(a, lane), self.native if a in (lane, self.plan.lane) else 1)
                for a in loops
                if a
            )
            steps *= math.prod(count for a, count in cuts.items() if a not in loops)
            size = total.operations + total.moves
            cycles = max(
                total.operations / machine.OPERATIONS_PER_CYCLE, total.moves / machine.LOADS_PER_CYCLE
            )
            waiting = self.latency[loops] * min(1, size / machine.WINDOW)
            cycles = math.hypot(
                cycles + 0.05 * size + 0.5, max(waiting, machine.LATENCY * bool(total.carried))
            )
            widest = max(copies(place) for place in self.work if place.loops == loops)
            spilled = total.carried + widest * min(3, size / widest / 6) + 4 - self.registers
            arithmetic += (
                steps * (cycles + max(0, spilled) * min(1 + size / widest / 20, 3)) * (1 + size / 20_000)
            )
            code += size
        memory = self._traffic(step, cuts)
        scratch = sum(
            aligned(
                size
                * (
                    2 * lanes(self.plan.lane)
                    if wide and self.plan.lane
                    else self.native * nest.width
                    if wide
                    else 1
                )
            )
            * math.prod(unroll.get(a, 1) for a in free)
            for size, free, wide in self.tables
        )
        slow = 1 + 0.1 * (scratch > 2 * machine.L1) + 0.5 * (scratch > machine.L2)
        return Estimate(_overlapped(arithmetic, memory) * slow, scratch, code)

    def _traffic(self, step: Callable[[Expr, Expr | None], int], cuts: dict[Expr, int]) -> float:
        """Cycles for moving data that is not in the first-level cache."""
        footprint = sum(b.size * b.dtype.size for b in {buffer for buffer, _, _ in self.streams})
        passes: dict[tuple[Buffer, Loops], float] = {}
        rows: dict[Buffer, float] = {}
        for buffer, place, strides in self.streams:
            walk = [
                Walk(stride, -(-a.extent // cuts.get(a, 1)), cuts.get(a, 1), step(a, place.lane))
                for a, stride in zip(place.loops, strides, strict=True)
                if a
            ]
            apart = [w.step for w in walk[:-1] if abs(w.stride or 0) * buffer.dtype.size >= 1024]
            rows[buffer] = max(rows.get(buffer, 0), math.prod(apart) * (1 if buffer.space == "in" else 2))
            outermost = tuple(a for a in place.loops if a in cuts)[
                :1
            ]  # Loops inside it find the data cached.
            passes[buffer, outermost] = max(
                passes.get((buffer, outermost), 0), _moving(buffer, walk, footprint)
            )
        crowd = 1 + 0.06 * max(0, sum(rows.values()) - _STREAMS) * (footprint > machine.L2)
        return sum(passes.values()) * min(crowd, 2.5)


class Walk(NamedTuple):
    """How one loop moves through a buffer: by `stride` elements a position, over a tile's `extent`."""

    stride: int | None
    extent: int
    tiles: int
    step: int


def _moving(buffer: Buffer, loops: list[Walk], footprint: int) -> float:
    size = buffer.dtype.size
    run = max([1, *(abs(w.stride) * w.step for w in loops if w.stride and abs(w.stride) <= NEAR)])
    gap = 0
    for walk in reversed(loops):  # How far it goes on in a straight line, and how far it then jumps.
        if walk.stride is None or abs(walk.stride) > run:
            gap = abs(walk.stride or 1) * size
            break
        run = max(run, abs(walk.stride) * walk.extent)
    scattered = 1 + bool(gap) * (384 if gap % 4096 == 0 else 192) / (run * size)
    whole = size * min(buffer.size, math.prod(w.extent * w.tiles for w in loops if w.stride != 0))
    cycles = whole / machine.bandwidth(footprint) * (1 if buffer.space == "in" else 1.5)
    sweeps = 1
    for k, walk in enumerate(loops):
        if walk.stride == 0:  # What the inner loops touch is read again at each step, from where it fits.
            touched = size * math.prod(
                w.extent if j > k else w.step for j, w in enumerate(loops) if w.stride != 0
            )
            steps = -(-walk.extent // walk.step) * walk.tiles
            if touched > machine.L1:
                cycles += sweeps * (steps - 1) * whole / machine.bandwidth(touched)
            sweeps *= steps
    return cycles * scattered


def _steps(loop: Expr, step: int, least: int) -> float:
    """Steps of a loop, counting a shorter last one by its share."""
    whole, rest = divmod(loop.extent, step)
    return whole + (-(-rest // least) * least / step + 0.15) * bool(rest)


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


def default_us(group: Group, cores: int, native: int) -> float:
    """XLA's time for a group. It fuses elementwise work, but mostly not into or across reductions."""
    stages = group.stages
    moved = sum(array.nbytes for array in (*group.inputs, *group.outputs))
    cycles, launches = 0.0, len(group.outputs)
    for stage in stages:
        kinds = {expr.op for expr in stage.nodes}
        sources = [stages[k] for k in stage.reads]
        if kinds.isdisjoint(BINDERS):
            scalar = (
                20 * bool(kinds & _CALLED) + bool(kinds & {"nonneg", "mod", "clamp"}) + 0.5 * _turns(stage)
            )
            cycles += stage.work / native + scalar * stage.type.size * bool(stage.reads)
            continue
        launches += 1
        moved += sum(s.type.nbytes * (1 + bool(s.expr)) for s in sources if s.type.size >= stage.type.size)
        windowed = any(
            index.op == "affine" and index.args for e in stage.nodes if e.op == "ref" for index in e.args
        )
        if len(sources) == 2 and not windowed:  # Its library multiplies matrices well.
            cycles += stage.work / native / 3
            moved += 2 * stage.type.nbytes
        else:
            by_element = windowed or stage.fan_in < 2 * native or "convert" in kinds
            cycles += stage.work / (1 if by_element else native / 2)
    serial = (cycles + moved / machine.bandwidth(moved)) / machine.CYCLES_PER_US + 0.7 * launches
    return min(serial, serial / cores + 10 + 2 * launches * launch_us(cores))


def _turns(stage: Stage) -> bool:
    """Whether a stage is a view that reads its operand across the rows."""
    expr = stage.expr
    return bool(
        expr and expr.op == "ref" and stage.at and stage.at[-1] in expr.args[:-1] and expr.args[-1].free
    )
