"""The time of a kernel on a GPU: the longest of its instructions', its memory's and its latencies'.

The figures are round ones from NVIDIA's data sheets. They order a search, and decide nothing alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.core.codegen.loops import (
    Barrier,
    Finish,
    Let,
    Load,
    Loop,
    Scan,
    Statement,
    Store,
    lane_of,
    width,
)
from autotune.core.codegen.target import Target
from autotune.core.fusion.group import Group
from autotune.core.gpu.emit import is_written_out, most_turns
from autotune.core.gpu.lower import WARP, Layout
from autotune.core.ir import index as ix
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.expr import BINDERS, Buffer, Expr

LAUNCH_US = 2.0
SHARED_BYTES = 40 << 10  # For a block's tables; exchanges take a little, and 48 KiB is the limit.

_CYCLES_PER_US = 1600
_SCHEDULERS, _THREADS, _BLOCKS, _ALL_SHARED = 4, 2048, 32, 160 << 10  # Of one multiprocessor.
_LINE, _SECTOR, _L1 = 128, 32, 64 << 10
_L2_GAIN = 2  # Its bandwidth over that of memory.
_LOAD_CYCLES, _STEP_CYCLES, _SHUFFLE_CYCLES = 600, 2, 25
_IN_FLIGHT = 4  # Turns of a loop whose loads overlap, once the assembler has unrolled it.


class Card(NamedTuple):
    multiprocessors: int
    bytes_per_us: float


def card(target: Target) -> Card:
    """An H100 or an A100."""
    return Card(132, 3e6) if target.cpu == "sm_90" else Card(108, 1.5e6)


def copy_us(buffers: Iterable[Buffer], target: Target) -> float:
    return sum(b.size * b.dtype.size for b in buffers if _is_global(b)) / card(target).bytes_per_us


def _is_global(buffer: Buffer) -> bool:
    return buffer.space in ("in", "out", "work")


@dataclass
class _Work:
    """What the average thread does. `passes` and `fetched` are its warp's, through L1 and from L2."""

    layout: Layout
    instructions: float = 40
    passes: float = 0
    fetched: float = 0
    waiting: float = 0

    def walk(self, block: Sequence[Statement], runs: float, waits: float, apart: Expr | None) -> None:
        """`block` runs so often, and `waits` times for its loads. Neighbouring threads differ in `apart`."""
        layout = self.layout
        exchanges = math.log2(layout.team) + 4 * (layout.team > WARP)
        self.waiting += (
            waits * _LOAD_CYCLES * any(isinstance(s, Load) and _is_global(s.buffer) for s in block)
        )
        for statement in block:
            match statement:
                case Let(value):
                    each = (
                        OPERATIONS[value.op].cost * max(1, value.dtype.size / 4)
                        if value.op in OPERATIONS
                        else 3
                    )
                    self.instructions += runs * each * width(lane_of(value))
                case Load() | Store():
                    self.access(statement.buffer, statement.offset, runs, apart)
                case Barrier():
                    self.waiting += runs * _SHUFFLE_CYCLES
                case Finish(value) | Scan(value) if apart not in value.free or isinstance(statement, Scan):
                    self.instructions += runs * (3 * exchanges + 1) * width(lane_of(value))
                    self.waiting += runs * exchanges * _SHUFFLE_CYCLES
                case Loop(counter, _, _, _, tile, body, folds, together):
                    turns: float = most_turns(statement, layout)
                    if tile is not None:  # Not every tile has a step of this piece of the loop.
                        turns *= min(1, counter.extent * layout.sizes[tile] / layout.kernel.tiled[tile])
                    taken = sum(state.lanes * len(items) for state, items in folds if isinstance(items, list))
                    self.instructions += runs * turns * (3 + taken)
                    rounds = (
                        1 if is_written_out(statement, layout) else max(min(turns, 1), turns / _IN_FLIGHT)
                    )
                    beside = together or (layout.team == 1 and tile == len(layout.sizes) - 1)
                    self.walk(body, runs * turns, runs * rounds, counter if beside else apart)

    def access(self, buffer: Buffer, index: Expr, runs: float, apart: Expr | None) -> None:
        lane, size = lane_of(index), buffer.dtype.size
        lanes = width(lane)
        whole = lane is None or ix.stride(index, lane) == 1
        count, each = (-(-lanes * size // 16), min(16, lanes * size)) if whole else (lanes, size)
        distance = each if buffer.space == "scratch" else _distance(index, apart) * size
        if buffer.space == "shared" and distance % 8:  # An odd number of words apart: all in other banks.
            distance = each
        teams = max(1, WARP // self.layout.team) if self.layout.team > 1 else 1
        self.instructions += runs * (count + 1)
        self.passes += runs * count * max(teams, min(WARP, WARP * distance / _LINE))
        if _is_global(buffer) and buffer.size * size > _L1:
            self.fetched += runs * count * max(_SECTOR, WARP * min(distance, max(each, _SECTOR)))


def _distance(index: Expr, apart: Expr | None) -> float:
    """The elements between the places at which neighbouring threads are."""
    terms = {term: abs(c) for term, c in ix.parts(index)[0].items() if apart in term.free}
    if any(term.op == "clamp" for term in terms):
        return _LINE
    return min((c / term.attr if term.op == "div" else c for term, c in terms.items()), default=0)


def kernel_us(layout: Layout, target: Target) -> float:
    (multiprocessors, bandwidth), work = card(target), _Work(layout)
    work.walk(layout.kernel.body, 1, 1, None)
    warps = layout.block // WARP
    each = -(-layout.blocks // multiprocessors)  # Blocks on the busiest multiprocessor.
    tables = layout.shared_bytes * layout.block // layout.team
    at_once = min(_BLOCKS, _THREADS // layout.block, _ALL_SHARED // (tables + 1))
    issuing = each * warps * max(work.instructions / _SCHEDULERS, work.passes)
    waiting = -(-each // max(at_once, 1)) * (work.waiting + _STEP_CYCLES * work.instructions)
    fetching = layout.blocks * warps * work.fetched / bandwidth / _L2_GAIN
    times = [
        issuing / _CYCLES_PER_US,
        waiting / _CYCLES_PER_US,
        fetching,
        copy_us(layout.kernel.buffers, target),
    ]
    return LAUNCH_US + math.hypot(*times)  # They never overlap entirely.


def default_us(group: Group, target: Target) -> float:
    """XLA's: a kernel for each reduction, which reads its sources again, and one for the rest."""
    (multiprocessors, bandwidth), stages = card(target), group.stages
    largest = max((array.nbytes for array in group.inputs), default=0)
    folds = [stage for stage in stages if any(expr.op in BINDERS for expr in stage.nodes)]
    moved = sum(array.nbytes for array in (*group.inputs, *group.outputs))
    moved += sum(min(largest, stage.type.nbytes * stage.fan_in) for stage in folds)
    cycles = sum(stage.work + 4 * stage.type.size * stage.fan_in * (stage in folds) for stage in stages)
    arithmetic = cycles / (multiprocessors * _SCHEDULERS * WARP * _CYCLES_PER_US)
    return LAUNCH_US * (1 + len(folds)) + 1.2 * math.hypot(moved / bandwidth, arithmetic)
