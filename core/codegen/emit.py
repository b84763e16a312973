"""From loops to LLVM IR.

A kernel is `void kernel(ptr buffers, ptr scratch, i64 tile, ptr sizes)`. `buffers` holds the address of the
workspace, then of each input and each output; `sizes` holds the tile size of each tiled axis.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from autotune.core.codegen import arithmetic, folds
from autotune.core.codegen.builder import Builder, Module, Value
from autotune.core.codegen.indices import materialise, narrowest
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
    Statement,
    Store,
    lane_of,
    walk,
    width,
)  # fmt: skip
from autotune.core.codegen.memory import Memory
from autotune.core.codegen.target import Target
from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.expr import INDICES, Buffer, Expr
from autotune.core.ir.types import DType

SYMBOL = "kernel"
I64 = DType.I64
_SUM_BLOCK = 64  # A float sum adds at most this many steps in a row, so that its error stays level.
_INLINED_MATHS = 1500  # Instructions of maths in a block, past which each function is defined once.
_EXACT = frozenset({"select", "negate", "abs", "sign", "maximum", "minimum", "convert", "bitcast_convert"})


def emit(kernel: Kernel, inputs: int, target: Target) -> str:
    """The module of one phase of a group that has `inputs` inputs."""
    module = Module(target)
    builder = Builder(module)
    pointers = {buffer: _pointer(builder, buffer, inputs) for buffer in kernel.buffers}
    sizes = [builder.load(builder.offset("%sizes", I64, k), I64) for k in range(len(kernel.tiled))]
    Emitter(builder, kernel, pointers, Value(builder, I64, 1, "%tile"), sizes).block(kernel.body)
    if kernel.stream:
        builder.do("fence seq_cst")
    builder.do("ret void")
    builder.define(SYMBOL, "ptr %buffers, ptr %scratch, i64 %tile, ptr %sizes")
    return str(module)


def _pointer(builder: Builder, buffer: Buffer, inputs: int) -> str:
    if buffer.space == "literal":
        return builder.module.table(builder.name("literal"), buffer.dtype, buffer.place)
    if buffer.space == "scratch":
        return builder.offset("%scratch", DType.U8, buffer.place)
    address = builder.assign(f"load ptr, ptr {builder.offset('%buffers', I64, slot(buffer, inputs))}")
    return builder.offset(address, DType.U8, buffer.place) if buffer.space == "work" else address


def slot(buffer: Buffer, inputs: int) -> int:
    """The position of a buffer's address among those that a kernel is given."""
    return 0 if buffer.space == "work" else 1 + buffer.place + inputs * (buffer.space == "out")


class Turns(NamedTuple):
    """A thread goes through a loop's body for range(start, stop), which is at most `most` long.
    If `written_out`, the range is just that long, and the body is repeated in place of a loop."""

    start: Value
    stop: Value
    most: int
    written_out: bool


class _Values(dict[Expr, Value]):
    """What each node has been computed as. Constants need no statement."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def __missing__(self, expr: Expr) -> Value:
        assert expr.op == "const", f"{expr} is used before it is computed"
        return self.builder.const(expr.dtype.computed, expr.attr)


class Emitter:
    """`sizes` has the tile size of each tiled axis, in the integer type of `tile`."""

    def __init__(
        self, builder: Builder, kernel: Kernel, pointers: dict[Buffer, str], tile: Value, sizes: list[Value]
    ) -> None:
        self.builder, self.stream, self.pointers = builder, kernel.stream, pointers
        self.values: dict[Expr, Value] = _Values(builder)
        self.states: dict[int, folds.Held] = {}
        self.starts: dict[Expr, Value] = {}
        self.bounds: dict[str, float] = {}
        if kernel.slice:
            self.values[kernel.slice] = tile.to(I64)
        limits = {}
        for k, (extent, size) in reversed(list(enumerate(zip(kernel.tiled, sizes, strict=True)))):
            count = (size + (extent - 1)) / size
            first = (tile % count if k else tile).to(I64) * size.to(I64)
            limits[k], tile = (first, first + size.to(I64)), tile / count
        self.ranges = {
            id(loop): [self.steps_before(loop, limit) for limit in limits[loop.tile]]
            for loop in walk(kernel.body)
            if isinstance(loop, Loop) and loop.tile is not None
        }

    def steps_before(self, loop: Loop, position: Value) -> Value:
        """A step belongs to the tile that it starts in, so any tile size is legal."""
        steps = (position + (loop.step - 1 - loop.start)).intrinsic("smax", 0).bitcast(DType.U64) / loop.step
        return steps.bitcast(I64).intrinsic("smin", loop.counter.extent)

    def block(self, block: Sequence[Statement]) -> None:
        memory = Memory(self.builder, self.values, self.pointers, [s for s in block if isinstance(s, Load)])
        costs = [(self.cost(s.value), s.value) for s in block if isinstance(s, Let)]
        maths = sum(cost * max(1, width(lane_of(value)) // 16) for cost, value in costs if cost > 10)
        for _, run in itertools.groupby(block, lambda statement: isinstance(statement, Store)):
            statements = list(run)
            self.write(memory, [s for s in statements if isinstance(s, Store)])
            for statement in statements:
                self.statement(statement, memory, outline=maths > _INLINED_MATHS)

    def write(self, memory: Memory, stores: list[Store]) -> None:
        memory.write(stores, self.stream)

    def cost(self, expr: Expr) -> float:
        return OPERATIONS[expr.op].cost if expr.op in OPERATIONS else 0

    def statement(self, statement: Statement, memory: Memory, outline: bool) -> None:
        match statement:
            case Let(expr):
                self.values[expr] = self.compute(expr, outline)
            case Load(expr, buffer, index):
                self.values[expr] = memory.read(buffer, index).spread(width(lane_of(expr)))
            case Scan():
                self.scan(statement, memory)
            case Loop():
                self.loop(statement)
            case AtFirst(counter, body):
                with self.builder.when(self.values[counter].eq(self.starts[counter])):
                    self.block(body)
            case Merge(state, parts):
                fold = self.fold(state)
                merged, *others = (fold.resize(self.states[part.serial], state.lanes) for part in parts)
                for other in others:
                    merged = fold.merge(merged, other)
                self.states[state.serial] = merged
            case Finish(expr, state):
                fold = self.fold(state)
                own = fold.resize(self.states[state.serial], width(lane_of(expr)))
                result = fold.result(self.whole(state, own))
                self.values[expr] = arithmetic.convert(expr.dtype, result.dtype, result)

    def whole(self, state: State, held: folds.Held) -> folds.Held:
        """A fold's state over all threads, given this one's."""
        return held

    def index(self, index: Expr, dtype: DType | None = None) -> Value:
        return materialise(self.builder, self.values, index, dtype or narrowest(index))

    def compute(self, expr: Expr, outline: bool) -> Value:
        first = expr.args[0]
        if expr.op in ("div", "mod"):
            x = self.index(first)
            x = x.bitcast(x.dtype.unsigned)
            return (x / expr.attr if expr.op == "div" else x % expr.attr).bitcast(x.dtype.signed)
        if expr.op == "nonneg":
            return self.index(first) >= 0
        if expr.op == "clamp":
            x = self.values[first]
            x = x.intrinsic("umin", min(expr.hi, x.dtype.limits[1])) if x.dtype.kind == "u" else x
            x = x.to(I64 if x.dtype.bits == 64 else narrowest(expr))
            return x.intrinsic("smax", expr.lo).intrinsic("smin", expr.hi).to(narrowest(expr))
        if first.op in INDICES:
            exact = expr.dtype.kind in "iu"
            return arithmetic.convert(expr.dtype, I64, self.index(first, expr.dtype if exact else None))
        row, args = OPERATIONS[expr.op], [self.values[arg] for arg in expr.args]
        if row.typed:
            return row.emit(expr.dtype, first.dtype, *args)
        lanes = max(arg.lanes for arg in args)
        args = [arg.spread(lanes) for arg in args]
        result = self.call(expr.op, args) if outline and row.cost > 10 else row.emit(*args)
        if expr.dtype.is_half and expr.op not in _EXACT:
            return arithmetic.round_half(result, expr.dtype, payloads=row.cost > 10)
        return result

    def call(self, op: str, args: list[Value]) -> Value:
        """Maths through a shared function, keeping what is known of the argument's and the result's size."""
        bound = args[0].bound
        name = f"{op}.{args[0].dtype}.{bound}"

        def body(first: Value, *rest: Value) -> Value:
            result = OPERATIONS[op].emit(first.within(bound), *rest)
            self.bounds[name] = result.bound
            return result

        return self.builder.outlined(name, body, *args).within(self.bounds[name])

    def fold(self, state: State) -> folds.Fold:
        return folds.fold_for(state.fold, [expr.dtype for expr in state.sample], self.builder.target)

    def take(self, state: State, held: folds.Held, taken: list[Item] | State) -> folds.Held:
        fold = self.fold(state)
        if isinstance(taken, State):
            return fold.merge(held, self.states[taken.serial])
        for item in taken:
            if item[0].op == "product" and state.fold == "add":
                held = [self.values[item[0].args[0]].fma(self.values[item[0].args[1]], held[0])]
            else:
                held = fold.step(held, [self.values[expr].spread(state.lanes) for expr in item])
        return held

    def turns(self, loop: Loop) -> Turns:
        extent = loop.counter.extent
        start, stop = self.ranges.get(id(loop)) or (self.builder.const(I64, end) for end in (0, extent))
        return Turns(start, stop, extent, loop.tile is None and extent == 1)

    def begin(self, loop: Loop, turn: Value) -> Value | None:
        """Set the counter for a turn. Gives whether the turn counts, where it may not."""
        self.values[loop.counter] = turn
        return None

    def loop(self, loop: Loop) -> None:
        builder, kinds = self.builder, [self.fold(state) for state, _ in loop.folds]
        initial = [
            fold.start(builder, state.lanes) for fold, (state, _) in zip(kinds, loop.folds, strict=True)
        ]

        def grouped(flat: Sequence[Value]) -> list[folds.Held]:
            values = iter(flat)
            return [[next(values) for _ in held] for held in initial]

        def step(turn: Value, carried: list[Value]) -> list[Value]:
            counts = self.begin(loop, turn)
            self.block(loop.body)
            result = []
            for (state, taken), held in zip(loop.folds, grouped(carried), strict=True):
                after = self.take(state, held, taken)
                if loop.lane and loop.lane.extent < state.lanes:
                    active = builder.vector(DType.BOOL, [k < loop.lane.extent for k in range(state.lanes)])
                    after = [active.select(new, old) for new, old in zip(after, held, strict=True)]
                if counts:
                    after = [counts.select(new, old) for new, old in zip(after, held, strict=True)]
                result += after
            return result

        def run(start: Value, stop: Value, span: int) -> list[Value]:
            """The steps from `start` to `stop`, in blocks of `span`."""

            def blocks(first: Value, carried: list[Value]) -> list[Value]:
                inner = grouped(run(first, (first + span).intrinsic("smin", stop), span // _SUM_BLOCK))
                return [
                    v for f, a, b in zip(kinds, grouped(carried), inner, strict=True) for v in f.merge(a, b)
                ]

            return builder.loop(
                start, stop, step if span == 1 else blocks, list(itertools.chain(*initial)), span
            )

        turns, span, final = self.turns(loop), 1, list(itertools.chain(*initial))
        if any(fold.name == "add" and fold.dtypes[0].is_float for fold in kinds):
            while 2 * span * _SUM_BLOCK < turns.most:
                span *= _SUM_BLOCK
        self.starts[loop.counter] = turns.start
        if turns.written_out:
            for turn in range(turns.most):
                final = step(builder.const(I64, turn), final)
        else:
            final = run(turns.start, turns.stop, span)
        self.states.update(
            {state.serial: held for (state, _), held in zip(loop.folds, grouped(final), strict=True)}
        )

    def scan(self, statement: Scan, memory: Memory) -> None:
        expr, buffer, index = statement
        value, position = self.values[expr.args[0]].spread(width(lane_of(expr))), expr.args[1]
        combine, lane = OPERATIONS[expr.attr].emit, lane_of(position)
        if lane:
            value = folds.prefix(
                expr.attr, value, self.builder.target.vector_bytes // max(4, value.dtype.size)
            )
            (position,) = forms.substitute([position], {lane: ix.constant(0)})
        own = value.lane(lane.extent - 1) if lane else value
        first, earlier, total = self.shared_scan(expr.attr, own, position)
        before = first.select(forms.identity(expr.attr, buffer.dtype), memory.read(buffer, index))
        self.values[expr] = after = combine(before.spread(own.lanes), total.to(buffer.dtype))
        if lane or earlier:
            before = combine(before.spread(own.lanes), earlier.to(buffer.dtype)) if earlier else before
            result = combine(before.to(value.dtype).spread(value.lanes), value)
        else:
            result = after.to(value.dtype)
        memory.write([Store(buffer, index, expr)])
        self.values[expr] = arithmetic.convert(expr.dtype, result.dtype, result)

    def shared_scan(self, fold: str, own: Value, position: Expr) -> tuple[Value, Value | None, Value]:
        """For a scan's step: whether it is the first, what earlier threads add to it, and what all do."""
        return self.index(position).eq(0), None, own
