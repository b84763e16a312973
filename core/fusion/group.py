"""A group: the stages that become one custom call."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass

from autotune.core.ir import forms, printing
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.expr import Expr, postorder
from autotune.core.ir.types import ArrayType


@dataclass(frozen=True)
class Stage:
    """`value[axes] = expr`, whose refs number earlier stages. An input has no `expr`.

    A stage with `partial` holds that many slices of a reduction, folded into memory: its first dimension
    counts the slices, and its `expr` is the whole reduction over the other dimensions.
    """

    type: ArrayType
    expr: Expr | None = None
    partial: int = 0

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return postorder([self.expr]) if self.expr else []

    @functools.cached_property
    def reads(self) -> list[int]:
        return list(dict.fromkeys(expr.attr for expr in self.nodes if expr.op == "ref"))

    @functools.cached_property
    def at(self) -> tuple[Expr, ...]:
        return forms.positions(self.type.shape[1:] if self.partial else self.type.shape)

    @functools.cached_property
    def fan_in(self) -> int:
        """How many values are folded into each element."""
        return max((forms.volume(expr.axes) for expr in self.nodes if expr.op == "reduce"), default=1)

    @functools.cached_property
    def work(self) -> float:
        """Roughly, the scalar operations needed for the whole stage."""
        each = sum(OPERATIONS[expr.op].cost for expr in self.nodes if expr.op in OPERATIONS)
        folds = sum(4 if expr.op == "table" else expr.op == "reduce" for expr in self.nodes)
        return (each + folds) * self.fan_in * forms.volume(self.at)


@dataclass(frozen=True)
class Group:
    """Inputs come first among `stages`; `results` numbers the stages that leave the group.

    `reusable` pairs an output with an input whose buffer it may take. `repeats` estimates the runs for
    each call of the program.
    """

    name: str
    stages: tuple[Stage, ...]
    results: tuple[int, ...]
    reusable: tuple[tuple[int, int], ...] = ()
    repeats: int = 1
    in_loop: bool = False

    @functools.cached_property
    def inputs(self) -> tuple[ArrayType, ...]:
        return tuple(stage.type for stage in self.stages if stage.expr is None)

    @functools.cached_property
    def outputs(self) -> tuple[ArrayType, ...]:
        return tuple(self.stages[k].type for k in self.results)

    @functools.cached_property
    def symbols(self) -> dict[int, str]:
        """A symbol for each extent above 1, in order of appearance."""
        extents = [extent for stage in self.stages for extent in stage.type.shape if extent > 1]
        return {extent: f"n{k}" for k, extent in enumerate(dict.fromkeys(extents))}

    @functools.cached_property
    def digest(self) -> str:
        """Equal for groups that compute the same thing on the same shapes."""
        lines = [f"{stage.type} {printing.exact(stage.expr)}" for stage in self.stages]
        return _sha256([*lines, str(self.results), str(self.reusable)])

    @functools.cached_property
    def structure(self) -> str:
        """Equal for groups that differ only in their extents and constants."""
        lines = [f"{s.type.dtype} {len(s.type.shape)} {printing.outline(s.expr)}" for s in self.stages]
        return _sha256([*lines, str(self.results)])

    def __str__(self) -> str:
        bindings = ", ".join(f"{symbol} = {extent}" for extent, symbol in self.symbols.items())
        lines = [f"group {self.name}" + (f" where {bindings}" if bindings else "")]
        for k, stage in enumerate(self.stages):
            names = printing.Names(self.symbols)
            places = ", ".join(names.declare(index) for index in stage.at)
            value = names.formula(stage.expr) if stage.expr else "input"
            lines.append(f"  v{k}[{places}]: {stage.type.dtype} = {value}")
        return "\n".join([*lines, "  return " + ", ".join(f"v{k}" for k in self.results)])


def _sha256(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
