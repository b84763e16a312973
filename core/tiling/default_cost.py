"""A rough model of XLA's own code, to tell where a kernel should clearly gain."""

from __future__ import annotations

from autotune.core.fusion.group import Group, Stage
from autotune.core.ir.expr import BINDERS
from autotune.core.tiling import machine
from autotune.core.tiling.cost import launch_us

_CALLED = {"sine", "cosine", "tan", "atan2", "power", "cbrt"}  # XLA calls a scalar library for these.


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
        if (
            len(sources) == 2 and not windowed
        ):  # Its library multiplies matrices at most of the machine's speed.
            cycles += stage.work / native / 2.5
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
