"""A rough model of XLA's own code, to tell where a kernel should clearly gain.

XLA fuses elementwise work, but mostly not into or across reductions.
"""

from __future__ import annotations

from autotune.core.fusion.group import Group, Stage
from autotune.core.ir import forms
from autotune.core.ir.expr import BINDERS, Expr
from autotune.core.tiling import machine
from autotune.core.tiling.cost import launch_us

_CALLED = {"sine", "cosine", "tan", "atan2", "power", "cbrt", "remainder"}  # One element at a time.
_GUARDED = {"nonneg", "mod", "div", "clamp"}


def default_us(group: Group, cores: int, native: int) -> float:
    stages = group.stages
    read = [0] * len(stages)  # A slice of a large input moves only its own bytes.
    moved = sum(array.nbytes for array in group.outputs)
    cycles, launches = 0.0, len(group.outputs)
    for stage in stages:
        for k in stage.reads:
            read[k] = max(read[k], min(stages[k].type.size, stage.type.size * stage.fan_in))
        if not any(expr.op in BINDERS for expr in stage.nodes):
            cycles += stage.work / native + _by_element(stage) * stage.type.size * bool(stage.reads)
            continue
        launches += 1
        cycles += stage.work / _folded_per_cycle(stage, native)
        sources = (stages[k] for k in stage.reads)
        moved += sum(s.type.nbytes * 2 for s in sources if s.work and s.type.size >= stage.type.size)
    moved += sum(count * array.dtype.size for count, array in zip(read, group.inputs, strict=False))
    serial = (cycles + 1.5 * moved / machine.bandwidth(moved)) / machine.CYCLES_PER_US + 0.7 * launches
    return min(serial, serial / cores + 10 + 2 * launches * launch_us(cores))


def _by_element(stage: Stage) -> float:
    """Cycles for each element, besides the vector arithmetic."""
    kinds = {expr.op for expr in stage.nodes}
    if kinds & _CALLED or ("divide" in kinds and not stage.type.dtype.is_float):
        return 10
    refs = [expr for expr in stage.nodes if expr.op == "ref" and expr.args]
    across = any(stage.at[-1:] and stage.at[-1] in ref.args[:-1] and ref.args[-1].free for ref in refs)
    return 0.5 * bool(kinds & _GUARDED) + 0.5 * across + 0.5 * (stage.type.dtype.is_half and bool(stage.work))


def _folded_per_cycle(stage: Stage, native: int) -> float:
    refs = [expr for expr in stage.nodes if expr.op == "ref"]
    own = frozenset(stage.at)
    if len(refs) == 2:  # Its library is good at products in which each operand is reused many times.
        reuse = (forms.volume(one.free & own - other.free) for one, other in (refs, refs[::-1]))
        return 2.5 * native if min(reuse) >= native else native / 4 if not _is_window(refs) else 1
    by_element = _is_window(refs) or stage.fan_in < 2 * native or any(e.op == "convert" for e in stage.nodes)
    return 1 if by_element else native / 2


def _is_window(refs: list[Expr]) -> bool:
    return any(len(index.free) > 1 for ref in refs for index in ref.args)
