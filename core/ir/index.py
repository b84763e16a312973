"""Index arithmetic, simplified as it is built from the ranges of the axes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from autotune.core.ir.expr import Expr, node
from autotune.core.ir.types import DType

Terms = dict[Expr, int]


def parts(index: Expr) -> tuple[Terms, int]:
    """An index as a coefficient for each term, and an offset."""
    if index.op == "affine":
        return dict(zip(index.args, index.attr[0], strict=True)), index.attr[1]
    return {index: 1}, 0


def constant(number: int) -> Expr:
    return node("affine", DType.I64, (), ((), number), number, number)


def affine(pairs: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The sum of `offset` and each index times its coefficient."""
    terms: Terms = {}
    for index, factor in pairs:
        if index.lo == index.hi:
            offset += factor * index.lo
        elif index.op == "affine":
            offset += factor * index.attr[1]
            for term, coefficient in zip(index.args, index.attr[0], strict=True):
                terms[term] = terms.get(term, 0) + factor * coefficient
        else:
            terms[index] = terms.get(index, 0) + factor
    terms = {term: coefficient for term, coefficient in terms.items() if coefficient}
    for term, coefficient in terms.items():
        if term.op == "mod" and len(terms) > 1:  # k * (x div k) + x mod k is x.
            quotient = div(term.args[0], term.attr)
            if all(terms.get(t) == c * coefficient * term.attr for t, c in parts(quotient)[0].items()):
                undone = [(term, -coefficient), (quotient, -coefficient * term.attr)]
                return affine([*terms.items(), *undone, (term.args[0], coefficient)], offset)
    if not offset and list(terms.values()) == [1]:
        return next(iter(terms))
    ordered = sorted(terms, key=lambda term: (-abs(terms[term]), term.rank))
    lo = offset + sum(c * (t.lo if c > 0 else t.hi) for t, c in terms.items())
    hi = offset + sum(c * (t.hi if c > 0 else t.lo) for t, c in terms.items())
    return node("affine", DType.I64, tuple(ordered), (tuple(terms[t] for t in ordered), offset), lo, hi)


def shift(index: Expr, offset: int, factor: int = 1) -> Expr:
    """`index * factor + offset`."""
    return affine([(index, factor)], offset)


def _divide(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    """The floor quotient and the remainder."""
    terms, offset = parts(index)
    whole = [(term, c // divisor) for term, c in terms.items() if c % divisor == 0]
    terms = {term: c for term, c in terms.items() if c % divisor}
    rest = affine(terms.items(), offset)
    carried = rest.lo // divisor
    rest = shift(rest, -carried * divisor)
    if rest.hi < divisor:
        return affine(whole, carried), rest
    terms, offset = parts(rest)
    for unit in sorted({math.gcd(c, divisor) for c in terms.values()} - {1}, reverse=True):
        low = affine([(t, c) for t, c in terms.items() if c % unit], offset % unit)
        if low.lo >= 0 and low.hi < unit:  # What lies below `unit` never carries.
            high = affine([(t, c // unit) for t, c in terms.items() if c % unit == 0], offset // unit)
            quotient, remainder = _divide(high, divisor // unit)
            return affine([*whole, (quotient, 1)], carried), affine([(remainder, unit), (low, 1)])
    inner, total = (rest.args[0], rest.attr * divisor) if rest.op == "div" else (rest, divisor)
    quotient = node("div", DType.I64, (inner,), total, inner.lo // total, inner.hi // total)
    return affine([*whole, (quotient, 1)], carried), node("mod", DType.I64, (rest,), divisor, 0, divisor - 1)


def div(index: Expr, divisor: int) -> Expr:
    return _divide(index, divisor)[0]


def mod(index: Expr, divisor: int) -> Expr:
    terms, offset = parts(index)
    unwrapped = [(t.args[0] if t.op == "mod" and t.attr == divisor else t, c) for t, c in terms.items()]
    return _divide(affine(unwrapped, offset), divisor)[1]


def clamp(value: Expr, least: int, greatest: int) -> Expr:
    """An integer of any type as an index within these bounds."""
    if value.op == "const" or least == greatest:
        return constant(min(max(int(value.attr if value.op == "const" else 0), least), greatest))
    return node("clamp", DType.I64, (value,), (least, greatest), least, greatest)


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def flatten(indices: Sequence[Expr], shape: Sequence[int] | None = None) -> Expr:
    """The row-major position of `indices` in `shape`, or of axes in their own extents."""
    extents = [index.extent for index in indices] if shape is None else shape
    return affine(zip(indices, strides(extents), strict=True))


def unflatten(position: Expr, shape: Sequence[int]) -> list[Expr]:
    return [mod(div(position, stride), extent) for stride, extent in zip(strides(shape), shape, strict=True)]


def stride(index: Expr, along: Expr) -> int | None:
    """How far `index` moves for one step of an axis, or None if that varies."""
    terms, _ = parts(index)
    if any(along in term.free and term is not along for term in terms):
        return None
    return terms.get(along, 0)
