"""Expressions as text, for people and for hashing."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from autotune.core.ir.expr import BINDERS, INDICES, Expr, postorder

_LETTERS = "ijklmpqrstuw"


@functools.lru_cache(maxsize=1024)
def exact(root: Expr | None) -> str:
    """Text that is equal just for equal expressions."""
    nodes = postorder([root]) if root else []
    numbers = {expr: k for k, expr in enumerate(nodes)}
    return ";".join(f"{e.op} {e.dtype} {e.attr!r} {[numbers[arg] for arg in e.args]}" for e in nodes)


@functools.lru_cache(maxsize=1024)
def outline(root: Expr | None) -> str:
    """The operations alone, without indices or constants."""
    nodes = [expr for expr in postorder([root]) if expr.op not in INDICES] if root else []
    return " ".join(f"{e.op}{e.attr if e.op == 'ref' else e.fold if e.op in BINDERS else ''}" for e in nodes)


class Names:
    """Spells expressions, with short names for axes and for the values that have been given one."""

    def __init__(self, symbols: Mapping[int, str] | None = None) -> None:
        self.symbols = symbols or {}
        self.known: dict[Expr, str] = {}
        self._axes = 0

    def declare(self, index: Expr) -> str:
        name = self.formula(index)
        return f"{name} < {self.symbols.get(index.extent, index.extent)}" if index.op == "axis" else name

    def formula(self, expr: Expr, again: bool = False) -> str:
        if expr in self.known and not again:
            return self.known[expr]
        if expr.op == "axis":
            turn, letter = divmod(self._axes, len(_LETTERS))
            self._axes += 1
            return self.known.setdefault(expr, _LETTERS[letter] + str(turn or ""))
        over = ", ".join(map(self.declare, expr.axes)) if expr.op in BINDERS else ""
        args = [self.formula(arg) for arg in expr.args]
        match expr.op:
            case "const":
                return f"{expr.attr:.9g}" if expr.dtype.is_float else str(expr.attr)
            case "affine":
                terms = [arg if c == 1 else f"{c}*{arg}" for arg, c in zip(args, expr.attr[0], strict=True)]
                return " + ".join(terms + [str(expr.attr[1])] * bool(expr.attr[1] or not terms)).replace(
                    "+ -", "- "
                )
            case "div" | "mod":
                return f"(({args[0]}) {expr.op} {expr.attr})"
            case "clamp":
                return f"clamp({args[0]}, {expr.attr[0]}, {expr.attr[1]})"
            case "nonneg":
                return f"{args[0]} >= 0"
            case "ref":
                return f"v{expr.attr}[{', '.join(args)}]"
            case "load":
                return f"{expr.attr}[{args[0]}]"
            case "lookup":
                return f"{args[0]}[{args[1]}]"
            case "reduce" | "table":
                kind = "scan" if expr.op == "table" and expr.fold else expr.op
                return f"{kind}({expr.fold or 'keep'} over {over}: {args[0]})"
            case "convert":
                return f"{expr.dtype}({args[0]})"
        return f"{expr.op}({', '.join(args)})"
