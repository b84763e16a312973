"""The one node type that stages and loops are written in.

Nodes are interned, so equal expressions are the same object and common work is found by identity.

| op | args | attr | value |
| --- | --- | --- | --- |
| axis | | (name, extent) | a position in range(extent) |
| affine | terms | (coefficients, offset) | an index |
| div, mod | index | divisor | an index; the argument is never negative |
| clamp | integer | (least, greatest) | an index, usually one read from data |
| nonneg | index | | the condition of a guard |
| const | | number | |
| ref | indices | stage | an element of another stage |
| load | flat index | Buffer | an element in memory; anything, harmlessly, if out of range |
| reduce | values | (fold, axes) | the values folded over the axes, which it binds |
| table | value | (fold, axes) | an array over the axes; with a fold, of running results (a scan) |
| lookup | table, flat index | | an element of a table, out of range as for `load` |
| others | operands | | a row of `elementwise.OPERATIONS` |
"""

from __future__ import annotations

import functools
import threading
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from autotune.core.ir.types import DType

BINDERS = frozenset({"reduce", "table"})
INDICES = frozenset({"axis", "affine", "div", "mod", "clamp"})


class Buffer(NamedTuple):
    """Memory that a kernel touches.

    `place` is an operand's or result's number for the spaces "in" and "out", a byte offset for "work"
    (shared by the cores), "scratch" (each thread's own) and "shared" (a GPU team's), and the elements
    themselves for "literal".
    """

    space: str
    place: Any
    dtype: DType
    size: int

    def __str__(self) -> str:
        return str(list(self.place)) if self.space == "literal" else f"{self.space}{self.place}"


class Expr:
    """`free` holds the axes that the value depends on; `lo` and `hi` bound an index; `rank` orders nodes
    alike in every process."""

    __slots__ = ("__weakref__", "args", "attr", "dtype", "free", "hi", "lo", "op", "rank")
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    attr: Any
    free: frozenset[Expr]
    lo: int
    hi: int
    rank: int

    @property
    def extent(self) -> int:
        return self.hi + 1

    @property
    def fold(self) -> str:
        return self.attr[0]

    @property
    def axes(self) -> tuple[Expr, ...]:
        return self.attr[1]

    def __repr__(self) -> str:
        return f"{self.attr[0]}:{self.extent}" if self.op == "axis" else f"<{self.op} {self.dtype}>"


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = threading.RLock()
_CLOSED: frozenset[Expr] = frozenset()


@functools.lru_cache(maxsize=4096)
def _checksum(op: str, dtype: DType, attr: Any) -> int:
    return zlib.crc32(repr((op, dtype, attr)).encode())


def node(
    op: str, dtype: DType, args: tuple[Expr, ...] = (), attr: Any = None, lo: int = 0, hi: int = 0
) -> Expr:
    """The node with exactly these parts. The constructors in `index` and `forms` simplify first."""
    # Keys hold no node, since an axis refers to itself and would keep its users' entries alive.
    label = repr(attr) if op == "const" or op in BINDERS else attr
    key = (op, dtype, label, *map(id, args))
    found = _interned.get(key)
    if found is not None:
        return found
    made = Expr()
    made.op, made.dtype, made.args, made.attr, made.lo, made.hi = op, dtype, args, attr, lo, hi
    free = frozenset((made,)) if op == "axis" else _CLOSED
    for arg in args:
        if not arg.free <= free:
            free = free | arg.free if free else arg.free
    made.free = free.difference(attr[1]) if op in BINDERS else free
    made.rank = hash((_checksum(op, dtype, label), *[arg.rank for arg in args]))
    with _interning:
        return _interned.setdefault(key, made)


def axis(name: str, extent: int) -> Expr:
    return node("axis", DType.I64, (), (name, extent), 0, extent - 1)


def canonical_axes(extents: Iterable[int], taken: Collection[Expr] = ()) -> tuple[Expr, ...]:
    """The first axes of these extents that are not `taken`, so that equal loops get equal names."""
    chosen: list[Expr] = []
    for extent in extents:
        number = 0
        while (candidate := axis(f"a{number}", extent)) in taken or candidate in chosen:
            number += 1
        chosen.append(candidate)
    return tuple(chosen)


def postorder(
    roots: Sequence[Expr], skip: Callable[[Expr], bool] | None = None, enter_binders: bool = True
) -> list[Expr]:
    """The nodes under `roots`, each after its arguments, leaving out those skipped and what only they use."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        current, finished = stack.pop()
        if finished:
            order.append(current)
        elif current not in seen:
            seen.add(current)
            if skip is None or not skip(current):
                stack.append((current, True))
                if enter_binders or current.op not in BINDERS:
                    stack.extend([(arg, False) for arg in reversed(current.args) if arg not in seen])
    return order
