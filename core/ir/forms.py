"""Building and rewriting value expressions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autotune.core.ir import index as ix
from autotune.core.ir.expr import BINDERS, INDICES, Buffer, Expr, canonical_axes, node, postorder
from autotune.core.ir.types import DType

ORDERED_FOLDS = frozenset({"argmax", "argmin"})  # They fold (value, position) and give the position.


def const(dtype: DType, number: float) -> Expr:
    return node("const", dtype, (), float(number) if dtype.is_float else int(number))


TRUE, FALSE = const(DType.BOOL, 1), const(DType.BOOL, 0)


def identity(fold: str, dtype: DType) -> float:
    """The number that a fold starts from."""
    least, greatest = dtype.limits
    ones = -1 if dtype.kind == "i" else greatest
    return {"multiply": 1, "and": ones, "maximum": least, "argmax": least, "minimum": greatest,
            "argmin": greatest}.get(fold, 0)  # fmt: skip


def apply(op: str, dtype: DType, *args: Expr) -> Expr:
    """An elementwise operation. A `product` is a multiplication that may be fused into its one addition."""
    first, last = args[0], args[-1]
    if op == "select" and (first.op == "const" or args[1] is last):
        return args[1] if first.op == "const" and first.attr else last
    if op == "and" and dtype is DType.BOOL and "const" in (first.op, last.op):
        return FALSE if FALSE in args else last if first is TRUE else first
    if op == "convert":
        if first.op == "affine" and not first.args:
            first = const(DType.I64, first.lo)
        if first.dtype is dtype and first.op not in INDICES:
            return first
        whole = first.op == "const" and not first.dtype.is_float and not dtype.is_float
        if whole and dtype.limits[0] <= first.attr <= dtype.limits[1]:
            return const(dtype, first.attr)
        return node(op, dtype, (first,))
    if op in ("add", "subtract") and last.op == "product":
        factor = last.args[0] if op == "add" else node("negate", dtype, last.args[:1])
        return node("fma", dtype, (factor, last.args[1], first))
    if op in ("add", "subtract") and first.op == "product":
        return node("fma", dtype, (*first.args, last if op == "add" else node("negate", dtype, (last,))))
    return node(op, dtype, args)


def nonneg(index: Expr) -> Expr:
    return TRUE if index.lo >= 0 else FALSE if index.hi < 0 else node("nonneg", DType.BOOL, (index,))


def within(index: Expr, extent: int) -> list[Expr]:
    """The conditions for `index` to lie in range(extent)."""
    return [nonneg(index), nonneg(ix.shift(index, extent - 1, -1))]


def guard(conditions: Sequence[Expr], value: Expr, otherwise: Expr) -> Expr:
    holds = functools.reduce(lambda a, b: apply("and", DType.BOOL, a, b), conditions, TRUE)
    return apply("select", value.dtype, holds, value, otherwise)


def load(buffer: Buffer, position: Expr) -> Expr:
    if buffer.space == "literal" and not position.free and position.op == "affine" and not position.args:
        return const(buffer.dtype, buffer.place[position.lo % buffer.size])
    return node("load", buffer.dtype, (position,), buffer)


def bind(op: str, dtype: DType, fold: str | None, axes: Sequence[Expr], *values: Expr) -> Expr:
    """A `reduce` or a `table`, with its axes under their canonical names."""
    axes = [a for a in axes if a.op == "axis"]  # An extent of 1 is the constant 0.
    if op == "reduce" and not axes:
        return apply("convert", dtype, values[-1])
    outer = frozenset().union(*(value.free for value in values)).difference(axes)
    renamed = canonical_axes([a.extent for a in axes], outer)
    return node(op, dtype, tuple(substitute(values, dict(zip(axes, renamed, strict=True)))), (fold, renamed))


def lookup(table: Expr, position: Expr) -> Expr:
    return node("lookup", table.dtype, (table, position)) if table.axes else table.args[0]


def positions(shape: Sequence[int], taken: Sequence[Expr] = ()) -> tuple[Expr, ...]:
    """An index for each dimension: a canonical axis, or 0 where the extent is 1."""
    return tuple(a if a.extent != 1 else ix.constant(0) for a in canonical_axes(shape, taken))


def volume(axes: Sequence[Expr] | frozenset[Expr]) -> int:
    return math.prod(a.extent for a in axes)


def rebuild(old: Expr, args: Sequence[Expr]) -> Expr:
    """`old` over other arguments, simplified."""
    match old.op:
        case "affine":
            return ix.affine(zip(args, old.attr[0], strict=True), old.attr[1])
        case "div":
            return ix.div(args[0], old.attr)
        case "mod":
            return ix.mod(args[0], old.attr)
        case "clamp":
            return ix.clamp(args[0], *old.attr)
        case "nonneg":
            return nonneg(args[0])
        case "load":
            return load(old.attr, args[0])
    if old.attr is None and old.op != "lookup":
        return apply(old.op, old.dtype, *args)
    return node(old.op, old.dtype, tuple(args), old.attr)


def substitute(
    roots: Sequence[Expr], mapping: Mapping[Expr, Expr], binders: dict[Any, Expr] | None = None
) -> list[Expr]:
    """Put indices in place of free axes. `binders` remembers reductions that nested bodies share."""
    done = {old: new for old, new in mapping.items() if old is not new}
    changed = frozenset(done)
    if not changed:
        return list(roots)
    binders = {} if binders is None else binders
    for old in postorder(roots, lambda e: e.op == "axis" or changed.isdisjoint(e.free), enter_binders=False):
        if old.op not in BINDERS:
            done[old] = rebuild(old, [done.get(arg, arg) for arg in old.args])
            continue
        outer = {a: done.get(a, a) for a in old.free}
        key = (old, frozenset(outer.items()))
        if key not in binders:
            taken = frozenset().union(*(index.free for index in outer.values()))
            axes = canonical_axes([a.extent for a in old.axes], taken)
            values = substitute(old.args, outer | dict(zip(old.axes, axes, strict=True)), binders)
            binders[key] = node(old.op, old.dtype, tuple(values), (old.fold, axes))
        done[old] = binders[key]
    return [done.get(root, root) for root in roots]


def rewrite(roots: Sequence[Expr], rule: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Replace nodes, arguments first, by what `rule` gives. It must bring in no new free axis."""
    done: dict[Expr, Expr] = {}
    for old in postorder(roots):
        args = tuple(done[arg] for arg in old.args)
        new = old if args == old.args else rebuild(old, args)
        done[old] = rule(new) or new
    return [done[root] for root in roots]
