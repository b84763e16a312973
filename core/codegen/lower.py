"""From a phase and its nest to loops.

Every value is computed in the outermost loop that has all its axes, and reductions that are ready
together over the same axes share one loop.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from autotune.core.codegen import loops
from autotune.core.codegen.loops import (
    AtFirst,
    Finish,
    Item,
    Kernel,
    Let,
    Load,
    Loop,
    Merge,
    Scan,
    State,
    Store,
)
from autotune.core.codegen.pieces import Piece, Spec, pieces
from autotune.core.fusion.phase import Phase, slice_axis
from autotune.core.fusion.plan import aligned
from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.expr import BINDERS, Buffer, Expr, axis, node, postorder
from autotune.core.tiling.schedule import TURNED, Schedule, home, inner_loops, schedule, sliding, transposes
from autotune.core.tiling.tiling import Nest

_ZERO = ix.constant(0)


class Job(NamedTuple):
    """What to do inside the next `depth` loops: store the items, fold them, fold them into memory, or with
    neither `buffer` nor `fold` just evaluate them."""

    depth: int
    items: list[Item]
    fold: str | None = None
    buffer: Buffer | None = None
    offset: Expr = _ZERO


def lower(phase: Phase, nest: Nest, native: int) -> Kernel:
    """`native` is the number of lanes in one vector."""
    plan = schedule(phase, nest.order, nest.lanes)
    kernel = Lowering(native, nest.width).kernel(phase, plan, [nest.unroll[k] for k in nest.order])
    return kernel._replace(stream=nest.stream)


def _position(axes: Sequence[Expr], wanted: Expr) -> int | None:
    return axes.index(wanted) if wanted in axes else None


def _exprs(jobs: Sequence[Job]) -> list[Expr]:
    return [expr for job in jobs for item in (*job.items, (job.offset,)) for expr in item]


def _substitute(jobs: Sequence[Job], mapping: dict[Expr, Expr]) -> list[Job]:
    moved = iter(forms.substitute(_exprs(jobs), mapping))
    return [
        job._replace(items=[tuple(next(moved) for _ in item) for item in job.items], offset=next(moved))
        for job in jobs
    ]


class Lowering:
    def __init__(self, native: int, width: int) -> None:
        self.native, self.width = native, width
        self.block: list[loops.Statement] = []
        self.bound: set[Expr] = set()
        self.known: set[Expr] = set()
        self.storage: dict[Expr, Buffer] = {}
        self.rows: dict[Expr, Expr] = {}  # Where in its ring a sliding table starts.
        self.scratch = self.most_scratch = self.depth = 0
        self.border = False
        self.serial = itertools.count()

    def kernel(self, phase: Phase, plan: Schedule, unrolls: Sequence[int]) -> Kernel:
        """`unrolls` has a count for each of the plan's loops."""
        which = slice_axis(phase.slices) if phase.slices else None
        if which:
            self.bound.add(which)
            self.clear(plan, which)
        # A core holds a scan's state for these axes.
        carried = {a for scan in plan.scans for a in scan.args[3].free}
        specs = [
            Spec(
                a,
                self.native * self.width if a is plan.lane else 1,
                n,
                _position(plan.tiled, a),
                a in carried,
            )
            for a, n in zip(plan.loops, unrolls, strict=True)
        ]
        jobs = [Job(len(home(scan, plan.loops)), [(scan,)]) for scan in plan.scans]
        jobs += [Job(len(s.axes), [(s.value,)], s.fold, s.buffer, s.offset) for s in plan.sinks]
        self.nest([self.outer(spec) for spec in specs], jobs, 1)
        return Kernel(self.block, tuple(a.extent for a in plan.tiled), which, self.most_scratch)

    def clear(self, plan: Schedule, which: Expr) -> None:
        """Start the slice `which` of each fold into memory."""
        for buffer, fold in dict.fromkeys((sink.buffer, sink.fold) for sink in plan.sinks if sink.fold):
            cell = axis("cell", buffer.size // which.extent)
            start = forms.const(buffer.dtype, forms.identity(fold, buffer.dtype))
            clear = Job(1, [(start,)], None, buffer, ix.affine([(which, cell.extent), (cell, 1)]))
            self.nest([Spec(cell, self.native, together=True)], [clear], 1)

    def outer(self, spec: Spec) -> Spec:
        """How one of the phase's own loops runs."""
        return spec

    def inner(self, batch: dict[Expr, Item], lane: Expr | None) -> list[Spec]:
        """The loops of binders that are evaluated together, under an outer `lane`, if any."""
        axes, own = inner_loops(list(batch), lane is not None)
        values = [value for item in batch.values() for value in item]
        # Unrolling an outer axis interleaves its positions, and the first of equals would not come first.
        free = axes[-1:] if any(binder.fold in forms.ORDERED_FOLDS for binder in batch) else axes
        specs, across = [], own or lane
        for a in axes:
            turned = across and a is not own and a in free and transposes(values, a, across)
            specs.append(Spec(a, self.native * self.width if a is own else 1, TURNED if turned else 1))
        return specs

    def kind(self, binder: Expr) -> object:
        """Equal for binders that can have the same loops."""
        return binder.axes, loops.lane_of(binder)

    def opening(self, spec: Spec, counter: Expr) -> AbstractContextManager[bool]:
        """Entered while a loop's body is lowered. Gives whether threads share its steps."""
        return nullcontext(False)

    def nest(self, specs: Sequence[Spec], jobs: Sequence[Job], lanes: int) -> list[list[Item] | State]:
        """Lower jobs under the loops `specs`, in a context `lanes` wide. Gives what each job has to fold."""
        self.settle(_exprs(jobs))
        inner = {}
        for k, job in enumerate(jobs):
            if job.depth:  # Once its place is fixed, a fold into memory is held in registers.
                held = job.fold and job.offset.free.isdisjoint(spec.axis for spec in specs)
                inner[k] = job._replace(buffer=None, offset=_ZERO) if held else job
        states = dict(zip(inner, self.loop(specs, list(inner.values()), lanes), strict=True)) if inner else {}
        stores = []
        for k, job in enumerate(jobs):
            if job.buffer and not (job.depth and inner[k].buffer):
                stores.append(Store(job.buffer, job.offset, self.stored(job, job.buffer, states.get(k))))
        self.block += stores  # After every load, since an output may overwrite an input.
        return [states.get(k) or job.items for k, job in enumerate(jobs)]

    def stored(self, job: Job, buffer: Buffer, state: State | None) -> Expr:
        values = [item[0] for item in job.items]
        if not job.fold:
            return values[0]
        before, total = (node("named", buffer.dtype, (job.offset,), next(self.serial)) for _ in range(2))
        self.known |= {before, total}
        self.block.append(Load(before, buffer, job.offset))
        if state:
            self.block.append(Finish(total, state))
        combine = functools.partial(forms.apply, job.fold, buffer.dtype)
        value = combine(before, total if state else functools.reduce(combine, values))
        self.settle([value])
        return value

    def loop(self, specs: Sequence[Spec], jobs: Sequence[Job], lanes: int) -> list[State | None]:
        done = [
            self.piece(specs, piece, jobs, lanes)
            for piece in pieces(specs[0], _exprs(jobs), self.native, self.border)
        ]
        merged: list[State | None] = []
        for k in range(len(jobs)):
            parts = [states[k] for states in done if k in states]
            if len(parts) > 1:
                wide = max(lanes, min(self.native, max(part.lanes for part in parts)))
                whole = parts[0]._replace(serial=next(self.serial), lanes=wide)
                self.block.append(Merge(whole, parts))
                parts = [whole]
            merged.append(parts[0] if parts else None)
        return merged

    def piece(self, specs: Sequence[Spec], piece: Piece, jobs: Sequence[Job], lanes: int) -> dict[int, State]:
        along, step = specs[0].axis, piece.lanes * piece.unroll
        counter = axis(f"step{self.depth}", piece.steps)
        lane = loops.lane_axis(self.depth, piece.lanes) if piece.lanes > 1 else None
        first = ix.affine([(counter, step), (lane or _ZERO, 1)], piece.start)
        copies = [_substitute(jobs, {along: ix.shift(first, k)}) for k in range(piece.unroll)]
        gathers = [job.fold is not None and along not in job.offset.free for job in jobs]
        inside = [
            copies[0][k]._replace(items=[item for copy in copies for item in copy[k].items])
            for k in range(len(jobs))
            if gathers[k]
        ]
        inside += [copy[k] for copy in copies for k in range(len(jobs)) if not gathers[k]]
        if piece.steps > 1:
            self.settle(_exprs(inside))
        outside = self.block, self.bound, self.known, self.rows, self.scratch, self.border, self.depth
        self.block, self.bound, self.known = [], self.bound | {counter, lane or counter}, set(self.known)
        self.rows, self.border, self.depth = dict(self.rows), self.border or piece.border, self.depth + 1
        lanes = max(lanes, loops.width(lane))
        if piece.steps > 1 and not lane:
            self.slide(sliding(_exprs(inside), counter, self.bound), counter, _exprs(inside))
        with self.opening(specs[0], counter) as together:
            taken = self.nest(specs[1:], [job._replace(depth=job.depth - 1) for job in inside], lanes)
        body = self.block
        self.block, self.bound, self.known, self.rows, self.scratch, self.border, self.depth = outside
        states, folds = {}, []
        for k, job, what in zip((k for k in range(len(jobs)) if gathers[k]), inside, taken, strict=False):
            if job.fold and not job.buffer:
                wide = max(lanes, what.lanes if isinstance(what, State) else 1)
                states[k] = State(next(self.serial), job.fold, job.items[0], wide)
                folds.append((states[k], what))
        self.block.append(Loop(counter, lane, piece.start, step, specs[0].tile, body, folds, together))
        return states

    def slide(self, runs: list[list[Expr]], counter: Expr, roots: Sequence[Expr]) -> None:
        """Keep each run of tables in a ring of rows, of which a step fills only the newest."""
        for run in runs:
            size = (
                -(-forms.volume(run[0].axes) // self.native) | 1
            ) * self.native  # Odd, to spread over the cache.
            self.allocate(run[0], len(run) * size)
            for k, table in enumerate(run):
                self.storage[table] = self.storage[run[0]]
                self.rows[table] = ix.shift(ix.mod(ix.shift(counter, k), len(run)), 0, size)
        older = {table for run in runs for table in run[:-1]}
        self.settle([self.rows[table] for run in runs for table in run])
        for table in (expr for expr in postorder(roots) if expr in older) if older else ():
            self.settle(table.args)
            block, known = self.block, self.known
            self.block, self.known = [], set(known)
            self.fold_together({table: table.args})
            block.append(AtFirst(counter, self.block))
            self.block, self.known = block, known | {table}

    def settle(self, roots: Sequence[Expr]) -> None:
        """Compute everything under `roots` whose axes are all bound."""
        nodes = postorder(roots, self.known.__contains__)
        waits: dict[Expr, frozenset[Expr]] = {}
        pending = [expr for expr in nodes if expr.op in BINDERS and expr.free <= self.bound]
        for expr in nodes if pending else ():
            below = [
                waits[arg] | {arg} if arg in pending else waits[arg] for arg in expr.args if arg in waits
            ]
            waits[expr] = frozenset().union(*below)
        for expr in nodes:
            if expr in self.known or not expr.free <= self.bound:
                continue
            if expr.op in BINDERS:
                self.fold_together(self.siblings(expr, pending, waits))
            else:
                self.compute(expr)

    def siblings(
        self, first: Expr, pending: list[Expr], waits: dict[Expr, frozenset[Expr]]
    ) -> dict[Expr, Item]:
        """The binders that can share `first`'s loops, each with its values there."""
        batch: dict[Expr, Item] = {}
        here = ix.flatten(first.axes)

        def forward(expr: Expr) -> Expr | None:  # A table being filled has this step's element at hand.
            current = expr.op == "lookup" and expr.args[0] in batch and expr.args[1] is here
            return batch[expr.args[0]][0] if current else None

        for other in [first, *pending]:
            if other in self.known or self.kind(other) != self.kind(first):
                continue
            unmet, values = waits[other] - self.known, list(other.args)
            if unmet and all(table in batch and table.op == "table" for table in unmet):
                values = forms.rewrite(values, forward)
                remaining = postorder(values, self.known.__contains__)
                unmet = frozenset(e for e in remaining if e.op in BINDERS and e.free <= self.bound)
            if not unmet and len(batch) < 32:
                batch.setdefault(other, tuple(values))
        return batch

    def fold_together(self, batch: dict[Expr, Item]) -> None:
        lane = loops.lane_of(next(iter(batch)))
        specs, jobs = self.inner(batch, lane), []
        for binder, item in batch.items():
            if binder.op == "table":
                if binder not in self.rows:
                    self.allocate(binder, forms.volume(binder.axes))
                place = self.place(binder, ix.flatten(binder.axes))
                jobs.append(Job(len(specs), [item], None, self.storage[binder], place))
            else:
                jobs.append(Job(len(specs), [item], binder.fold))
        for binder, state in zip(batch, self.nest(specs, jobs, loops.width(lane)), strict=True):
            if isinstance(state, State):
                self.block.append(Finish(binder, state))
        self.known.update(batch)

    def allocate(self, array: Expr, elements: int) -> None:
        dtype, size = array.dtype.computed, elements * loops.width(loops.lane_of(array))
        self.storage[array] = Buffer("scratch", self.scratch, dtype, size)
        self.scratch += aligned(size * dtype.size)
        self.most_scratch = max(self.most_scratch, self.scratch)

    def place(self, array: Expr, index: Expr) -> Expr:
        """Scratch that differs from lane to lane holds a whole vector for each element."""
        lane, row = loops.lane_of(array), self.rows.get(array, _ZERO)
        return ix.affine([(row, loops.width(lane)), (index, loops.width(lane)), (lane or _ZERO, 1)])

    def compute(self, expr: Expr) -> None:
        self.known.add(expr)
        if expr.op == "load":
            self.block.append(Load(expr, expr.attr, expr.args[0]))
        elif expr.op == "lookup":
            self.block.append(Load(expr, self.storage[expr.args[0]], self.place(*expr.args)))
        elif expr.op == "cell":
            self.allocate(expr, expr.attr[1])
        elif expr.op == "running":
            self.block.append(Scan(expr, self.storage[expr.args[2]], self.place(*expr.args[2:])))
        elif expr.op not in ("axis", "affine", "const"):
            self.block.append(Let(expr))
