"""Counting what a phase does in which loop, under one loop order and choice of lanes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.core.codegen.target import Target
from autotune.core.fusion.phase import Phase
from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.expr import BINDERS, INDICES, Buffer, Expr, postorder
from autotune.core.tiling import machine
from autotune.core.tiling.schedule import NEAR, Loops, enter, home, schedule, sliding

_DIVIDED = ("divide", "sqrt")  # They take long to get through one unit, but not long to finish.


def native_lanes(phase: Phase, target: Target) -> int:
    """The lanes of one vector, going by the element size that most of the work is in."""
    nodes = postorder([sink.value for sink in phase.sinks])
    data = [e for e in nodes if e.op not in INDICES and e.op != "const" and e.dtype.bits > 1 and e.free]
    sizes = Counter(e.dtype.computed.size for e in data) or Counter([4])
    return target.vector_bytes // max(2, max(sizes, key=lambda size: (sizes[size] * size, size)))


class Place(NamedTuple):
    """Where work is done: in which loops, varying with which of them, with which in lanes."""

    loops: Loops
    varies: frozenset[Expr]
    lane: Expr | None


@dataclass
class Work:
    """For one vector: arithmetic, loads and stores, accumulators carried round the loop, and for each load
    across the lanes, the axes that it runs along."""

    operations: float = 0
    moves: float = 0
    carried: int = 0
    across: tuple[frozenset[Expr], ...] = ()


class Stream(NamedTuple):
    """A large buffer being gone through, with its stride in each loop. `sweep` tells apart the loops that
    must wait for one another."""

    buffer: Buffer
    place: Place
    strides: tuple[int | None, ...]
    sweep: int


class Table(NamedTuple):
    """Scratch: `size` bytes for each lane and each unrolled copy of `place`."""

    size: int
    place: Place


class Census:
    def __init__(self, phase: Phase, order: tuple[int, ...], lanes: int, target: Target, native: int) -> None:
        self.phase, self.target, self.native = phase, target, native
        self.plan = plan = schedule(phase, order, lanes)
        self.work: dict[Place, Work] = defaultdict(Work)
        self.latency: dict[Loops, float] = defaultdict(float)
        self.tables: list[Table] = []
        self.streams: Counter[Stream] = Counter()
        self._seen: set[tuple[Expr, Loops]] = set()
        values, scalar = [sink.value for sink in plan.sinks], [a for a in plan.loops if a is not plan.lane]
        runs = [run for a in scalar for run in sliding(values, a, plan.loops[: plan.loops.index(a)])]
        self._slid = {table for run in runs for table in run[:-1]}
        self._walk(values, plan.loops, plan.lane, 0)
        neighbours = Counter(sink.buffer for sink in plan.sinks)
        for sink in plan.sinks:
            loops, lane = plan.loops[: len(sink.axes)], plan.lane if plan.lane in sink.axes else None
            stored = Place(
                home(sink.offset, loops), sink.offset.free, lane if lane in sink.offset.free else None
            )
            self._store(sink.offset, stored, neighbours[sink.buffer])
            self._stream(sink.buffer, sink.offset, stored, 0)
            if sink.fold:
                self._load(sink.offset, stored)
                self._fold(sink.fold, sink.value, Place(loops, sink.axes, lane), stored)

    def gains_by_unrolling(self, loop: Expr) -> bool:
        """Whether steps of an outer loop would share loads, fill in one another's waits, or turn blocks."""
        shifted = any(count > 1 for stream, count in self.streams.items() if stream.buffer.space != "out")
        return any(
            any(loop in along for along in work.across)
            or (place.loops[-1] is not loop and (loop not in place.varies or work.carried or shifted))
            for place, work in self.work.items()
            if loop in place.loops
        )

    def _walk(self, roots: Sequence[Expr], loops: Loops, lane: Expr | None, sweep: int) -> None:
        chain: dict[Expr, float] = {}
        for expr in postorder(roots, enter_binders=False):
            at = Place(home(expr, loops), expr.free, lane if lane in expr.free else None)
            if (expr, at.loops) in self._seen or expr.op in ("axis", "affine", "const"):
                continue
            self._seen.add((expr, at.loops))
            cost = self._binder(expr, at, loops, lane) if expr.op in BINDERS else self._cost(expr, at, sweep)
            self.work[at].operations += cost
            earlier = (chain.get(arg, 0) for arg in expr.args if not at.loops or at.loops[-1] in arg.free)
            own = min(cost, 4) if expr.op in _DIVIDED else cost**0.9
            chain[expr] = max(earlier, default=0) + machine.LATENCY * own
            self.latency[at.loops] = max(self.latency[at.loops], chain[expr])

    def _cost(self, expr: Expr, at: Place, sweep: int) -> float:
        if expr.op in OPERATIONS:
            by_constant = expr.op in ("divide", "remainder") and expr.args[1].op == "const"
            cost = 4 if by_constant and not expr.dtype.is_float else OPERATIONS[expr.op].cost
            cost += 4 * (expr.dtype.is_half and expr.op != "select")
            if not at.lane:
                return cost
            size = max(expr.dtype.computed.size, expr.args[-1].dtype.computed.size)
            by_lane = (
                expr.op in ("divide", "remainder") and not expr.dtype.is_float and expr.args[1].op != "const"
            )
            return (
                cost
                * max(1, size * self.native / self.target.vector_bytes)
                * ((self.native / 2 if size == 8 else 4) if by_lane else 1)
            )
        if expr.op in ("load", "lookup"):
            self._load(expr.args[-1], at)
            if expr.op == "load":
                self._stream(expr.attr, expr.args[0], at, sweep)
        elif expr.op == "running":
            self.work[at].carried += 1
            return 10 if at.lane in expr.args[1].free else 2
        elif expr.op == "cell":
            self.tables.append(Table(expr.attr[1] * expr.dtype.size, at))
        return {"nonneg": 0.25, "clamp": 2, "div": 2, "mod": 2}.get(expr.op, 0)

    def _binder(self, expr: Expr, at: Place, outer: Loops, outer_lane: Expr | None) -> float:
        loops, lane = enter(expr, outer, outer_lane)
        if expr in self._slid:  # It is filled once for each tile, not at each step.
            loops = (*loops[: len(at.loops) - 1], None, *loops[len(at.loops) :])
        self._walk(expr.args, loops, lane, sum(inner.op == "reduce" for inner in postorder([expr])))
        inside = Place(loops, expr.free.union(expr.axes), lane)
        if expr.op == "reduce":
            return self._fold(expr.fold, expr.args[0], inside, at)
        self.work[inside].moves += 2
        self.tables.append(Table((forms.volume(expr.axes) + 2 * self.native) * expr.dtype.computed.size, at))
        return 0

    def _fold(self, fold: str, value: Expr, inside: Place, result: Place) -> float:
        """Count the steps, and give the cost of ending."""
        each = 5 if fold in forms.ORDERED_FOLDS else 4 if fold in ("maximum", "minimum") else 1
        self.work[inside].operations += 0 if value.op == "product" else each
        self.work[inside].carried += inside.loops != result.loops
        return (8 + 2 * each) if inside.lane and not result.lane else 1

    def _load(self, index: Expr, at: Place) -> None:
        work, step = self.work[at], ix.stride(index, at.lane) if at.lane else 0
        work.moves += 1
        if step is None:
            terms = [term for term in ix.parts(index)[0] if at.lane in term.free]
            wraps = all(term.op == "axis" or (term.op == "mod" and term.attr >= 64) for term in terms)
            work.moves += 0.5 if wraps else 2 * self.native  # An index that wraps is plain in the interior.
        elif abs(step) > NEAR:
            work.across += (frozenset(a for a in index.free if ix.stride(index, a) == 1),)
        elif step not in (0, 1):
            work.operations += abs(step)

    def _store(self, index: Expr, at: Place, neighbours: int) -> None:
        step = ix.stride(index, at.lane) if at.lane else 1
        interleaved = step is not None and step <= neighbours
        self.work[at].moves += 2 if interleaved else 3 * self.native
        self.work[at].operations += (step or 1) - 1 if interleaved else 0

    def _stream(self, buffer: Buffer, index: Expr, at: Place, sweep: int) -> None:
        if buffer.size * buffer.dtype.size > machine.L1:
            self.streams[
                Stream(buffer, at, tuple(_drift(index, a) if a else 0 for a in at.loops), sweep)
            ] += 1


def _drift(index: Expr, along: Expr) -> int | None:
    """How far an index moves on average for a step of an axis; None if data decides."""
    total = 0.0
    for term, coefficient in ix.parts(index)[0].items():
        if along in term.free and term is not along:
            inner = _drift(term.args[0], along) if term.op != "clamp" else None
            if inner is None:
                return None
            total += coefficient * inner / (term.attr if term.op == "div" else 1)
        elif term is along:
            total += coefficient
    return round(total) or int(total != 0)
