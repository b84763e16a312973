"""What the threads of a team do together: barriers, reductions and scans.

A team is an aligned part of a warp, which talks by shuffles, or a whole block, whose warps also talk
through shared memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from autotune.core.codegen.builder import Builder, Value, join
from autotune.core.codegen.folds import Fold, Held
from autotune.core.gpu.lower import WARP
from autotune.core.ir.types import DType

U32 = DType.U32


def register(builder: Builder, name: str) -> Value:
    return builder.call(f"llvm.nvvm.read.ptx.sreg.{name}", U32, 1)


def shared(builder: Builder, name: str, size: int) -> str:
    """Define so many bytes of the block's shared memory, and return a pointer to them."""
    builder.module.definitions[name] = f"@{name} = internal addrspace(3) global [{size} x i8] undef, align 16"
    return builder.assign(f"addrspacecast ptr addrspace(3) @{name} to ptr")


class Team:
    """`rank` is this thread's number in the team."""

    def __init__(self, builder: Builder, size: int, thread: Value) -> None:
        self.builder, self.size, self.warps = builder, size, size // WARP
        self.width = min(size, WARP)
        self.rank, self.lane = thread % size, thread % WARP
        self.members = thread.like((1 << self.width) - 1) << (self.lane & -self.width)

    def barrier(self) -> None:
        if self.size > WARP:
            text = self.builder.call_text("llvm.nvvm.barrier.cta.sync.aligned.all", "void", "i32 0")
        else:
            text = self.builder.call_text("llvm.nvvm.bar.warp.sync", "void", self.members)
        self.builder.do(text)

    def reduce(self, fold: Fold, held: Held) -> Held:
        """Every thread gets the merged state of all."""

        def butterfly(held: Held, count: int) -> Held:
            for bit in range(count.bit_length() - 1):
                held = fold.merge(held, self._from(held, self.lane ^ 1 << bit))
            return held

        held = butterfly(held, self.width)
        return butterfly(self._of_warps(held), self.warps) if self.warps > 1 else held

    def scan(self, fold: Fold, own: Value) -> tuple[Value, Value]:
        """The values of the threads before this one folded together, and those of all."""
        earlier, total = self._scan(fold, own, self.width, self.lane)
        if self.warps > 1:
            before, total = self._scan(fold, self._of_warps([total])[0], self.warps, self.rank / WARP)
            (earlier,) = fold.merge([before], [earlier])
        return earlier, total

    def _scan(self, fold: Fold, own: Value, count: int, wanted: Value) -> tuple[Value, Value]:
        """Among `count` neighbouring lanes: the fold of those before the lane `wanted`, and of all."""

        def back(held: Held, lane: Value, distance: int) -> Held:
            there = lane % count >= distance
            (found,) = self._from(held, there.select(lane - distance, lane))
            return [there.select(found, *fold.start(self.builder, own.lanes))]

        held = [own]
        for bit in range(count.bit_length() - 1):
            held = fold.merge(back(held, self.lane, 1 << bit), held)
        return back(held, wanted, 1)[0], self._from(held, self.lane | count - 1)[0]

    def _from(self, held: Held, lane: Value) -> Held:
        """The values that another lane of this warp holds."""
        name = "llvm.nvvm.shfl.sync.idx.i32"
        moved = (self.builder.call(name, U32, 1, self.members, w, lane, "i32 31") for w in _words(held))
        return _values(moved, held)

    def _of_warps(self, held: Held) -> Held:
        """Given values that are alike within each warp, those of warp k in every `warps`-th lane from k."""
        builder, words = self.builder, list(_words(held))
        slots = [shared(builder, f"exchange{k}", 4 * self.warps) for k in range(len(words))]
        self.barrier()
        with builder.when(self.lane.eq(0)):
            for slot, word in zip(slots, words, strict=True):
                builder.store(builder.offset(slot, U32, self.rank / WARP), word)
        self.barrier()
        return _values(
            (builder.load(builder.offset(s, U32, self.lane % self.warps), U32) for s in slots), held
        )


def _bits(dtype: DType) -> DType:
    return dtype if dtype is DType.BOOL else dtype.unsigned


def _words(held: Held) -> Iterator[Value]:
    for value in held:
        for bits in value.bitcast(_bits(value.dtype)).split(1):
            yield bits.to(U32)
            if bits.dtype.bits == 64:
                yield (bits >> 32).to(U32)


def _values(words: Iterator[Value], like: Held) -> Held:
    def scalar(dtype: DType) -> Value:
        low, *high = (word.to(_bits(dtype)) for word in itertools.islice(words, 1 + (dtype.bits == 64)))
        return (low | high[0] << 32 if high else low).bitcast(dtype)

    return [join([scalar(value.dtype) for _ in range(value.lanes)]) for value in like]
