"""From a team's loops to LLVM IR for the NVPTX target.

A kernel's parameters are the addresses of the workspace, of each input and of each output.
"""

from __future__ import annotations

from autotune.core.codegen import folds
from autotune.core.codegen.builder import Builder, Module, Value
from autotune.core.codegen.emit import SYMBOL, Emitter, Turns, slot
from autotune.core.codegen.loops import Barrier, Item, Loop, Merge, State, Statement, Store, walk
from autotune.core.codegen.memory import Memory
from autotune.core.codegen.target import Target
from autotune.core.gpu.lower import Layout
from autotune.core.gpu.team import Team, register, shared
from autotune.core.ir.expr import Buffer, Expr
from autotune.core.ir.types import DType

I64 = DType.I64
ALIGNMENT = 16
_WRITTEN_TURNS, _WRITTEN_STATEMENTS = 8, 1200


def emit(layout: Layout, inputs: int, outputs: int, in_place: bool, target: Target) -> str:
    """`in_place` says that some output overwrites an input."""
    builder, kernel = Builder(Module(target)), layout.kernel
    thread, teams = register(builder, "tid.x"), layout.block // layout.team
    counted = DType.U32 if max(layout.tiles, *kernel.tiled, 1) < 2**30 else DType.U64
    tile = register(builder, "ctaid.x").to(counted) * teams + (thread / layout.team).to(counted)

    def pointer(buffer: Buffer) -> str:
        if buffer.space == "literal":
            return builder.module.table(builder.name("literal"), buffer.dtype, buffer.place)
        if buffer.space == "scratch":
            return builder.assign(f"alloca [{buffer.size * buffer.dtype.size} x i8], align {ALIGNMENT}")
        if buffer.space == "shared":
            tables = shared(builder, "tables", teams * layout.shared_bytes)
            return builder.offset(tables, DType.U8, thread / layout.team * layout.shared_bytes + buffer.place)
        return builder.offset(f"%p{slot(buffer, inputs)}", DType.U8, buffer.place * (buffer.space == "work"))

    pointers = {buffer: pointer(buffer) for buffer in kernel.buffers}
    with builder.when(tile < layout.tiles if teams > 1 else builder.const(DType.BOOL, 1)):
        _TeamEmitter(builder, layout, pointers, tile, Team(builder, layout.team, thread)).block(kernel.body)
    builder.do("ret void")
    # Not the workspace: LLVM would carry its contents past a barrier, at which other threads change them.
    apart = [""] + ["" if in_place else "noalias "] * (inputs + outputs)
    parameters = ", ".join(f"ptr {word}align {ALIGNMENT} %p{k}" for k, word in enumerate(apart))
    # Told that one block is enough for a multiprocessor, the assembler spills only when it must.
    bounds = f'"nvvm.maxntid"="{layout.block}" "nvvm.minctasm"="1"'
    builder.define(SYMBOL, parameters, "ptx_kernel void", f"convergent {bounds} ")
    return str(builder.module)


def most_turns(loop: Loop, layout: Layout) -> int:
    """How often a thread goes through a loop's body, at most."""
    steps = loop.counter.extent
    if loop.tile is not None:
        steps = min(steps, -(-layout.sizes[loop.tile] // loop.step))
    return -(-steps // layout.team) if loop.together else steps


def is_written_out(loop: Loop, layout: Layout) -> bool:
    """Short passes over a row are, so that the later ones find the row in registers."""
    turns = most_turns(loop, layout)
    short = turns <= _WRITTEN_TURNS and turns * sum(1 for _ in walk(loop.body)) <= _WRITTEN_STATEMENTS
    return loop.tile is None and (turns == 1 or (loop.together and short))


class _TeamEmitter(Emitter):
    """A thread that has no step left in a `together` loop repeats the last, and its results are ignored."""

    def __init__(
        self, builder: Builder, layout: Layout, pointers: dict[Buffer, str], tile: Value, team: Team
    ) -> None:
        super().__init__(builder, layout.kernel, pointers, tile, [tile.like(size) for size in layout.sizes])
        self.layout, self.team = layout, team
        self.varying: dict[Expr, tuple[Value, Value]] = {}  # The first thread's step; whether ours counts.
        self.partial: set[int] = set()  # The states of which each thread has only a part.

    def turns(self, loop: Loop) -> Turns:
        (start, stop, *_), most = super().turns(loop), most_turns(loop, self.layout)
        if loop.together:
            start, stop = start.like(0), (stop - start + (self.team.size - 1)) / self.team.size
        return Turns(start, stop.intrinsic("smin", start + most), most, is_written_out(loop, self.layout))

    def begin(self, loop: Loop, turn: Value) -> Value | None:
        if not loop.together:
            return super().begin(loop, turn)
        start, stop, *_ = super().turns(loop)
        first = start + turn * self.team.size
        own = first + self.team.rank.to(I64)
        whole = loop.tile is None and loop.counter.extent % self.team.size == 0
        counts = self.builder.const(DType.BOOL, 1) if whole else own < stop
        self.values[loop.counter] = counts.select(own, stop - 1)
        self.varying[loop.counter] = first, counts
        return counts

    def loop(self, loop: Loop) -> None:
        super().loop(loop)
        self.varying.pop(loop.counter, None)
        self.partial |= {state.serial for state, taken in loop.folds if loop.together or self._is_part(taken)}

    def _is_part(self, taken: list[Item] | State) -> bool:
        return isinstance(taken, State) and taken.serial in self.partial

    def statement(self, statement: Statement, memory: Memory, outline: bool) -> None:
        if isinstance(statement, Barrier):
            self.team.barrier()
        if isinstance(statement, Merge) and any(map(self._is_part, statement.parts)):
            self.partial.add(statement.state.serial)
            for part in (part for part in statement.parts if not self._is_part(part)):  # Count these once.
                pairs = zip(
                    self.states[part.serial], self.fold(part).start(self.builder, part.lanes), strict=True
                )
                self.states[part.serial] = [self.team.rank.eq(0).select(*pair) for pair in pairs]
        super().statement(statement, memory, outline)

    def whole(self, state: State, held: folds.Held) -> folds.Held:
        return self.team.reduce(self.fold(state), held) if self._is_part(state) else held

    def write(self, memory: Memory, stores: list[Store]) -> None:
        memory.write([store for store in stores if self._is_own(store)])
        writers: dict[Expr | None, list[Store]] = {}
        for store in (store for store in stores if not self._is_own(store)):
            writers.setdefault(self._varying_in(store.offset), []).append(store)
        for counter, some in writers.items():
            with self.builder.when(self.varying[counter][1] if counter else self.team.rank.eq(0)):
                Memory(self.builder, self.values, self.pointers, []).write(some)

    def _is_own(self, store: Store) -> bool:
        return self.team.size == 1 or store.buffer.space == "scratch"

    def _varying_in(self, index: Expr) -> Expr | None:
        return next((counter for counter in self.varying if counter in index.free), None)

    def shared_scan(self, fold: str, own: Value, position: Expr) -> tuple[Value, Value | None, Value]:
        if not (counter := self._varying_in(position)):
            return super().shared_scan(fold, own, position)
        (first, counts), ours, plain = (
            self.varying[counter],
            self.values[counter],
            folds.Fold(fold, [own.dtype]),
        )
        self.values[counter] = first
        starts = self.index(position).eq(0)
        self.values[counter] = ours
        return starts, *self.team.scan(plain, counts.select(own, *plain.start(self.builder, own.lanes)))
