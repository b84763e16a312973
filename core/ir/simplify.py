"""Tidying a node as it is read: constants are folded, and a roll becomes an index map."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.expr import Buffer, Expr, node, postorder
from autotune.core.ir.interpret import evaluate_constant

if TYPE_CHECKING:
    from autotune.core.ir.graph import Node

_FOLDED_ELEMENTS = 8


def simplify(value: Node) -> None:
    """Rewrite `value.expr`, and leave in `value.operands` just what it reads, once each."""
    assert value.expr and value.type
    if value.name == "concatenate":
        _roll(value)
    refs = [expr for expr in postorder([value.expr]) if expr.op == "ref"]
    used = list(dict.fromkeys(value.operands[ref.attr] for ref in refs))
    if used != value.operands:
        numbers = {ref: used.index(value.operands[ref.attr]) for ref in refs}
        value.expr = renumber(value.expr, {ref.attr: number for ref, number in numbers.items()})
        value.operands = used
    small = value.size <= _FOLDED_ELEMENTS or not value.expr.free
    if small and not used and value.expr.op not in ("const", "load") and value.name != "iota":
        _fold(value)


def renumber(expr: Expr, numbers: dict[int, int] | list[int]) -> Expr:
    """`expr` with each ref pointing to the stage that `numbers` gives for it."""
    return forms.rewrite(
        [expr], lambda e: node("ref", e.dtype, e.args, numbers[e.attr]) if e.op == "ref" else None
    )[0]


def _fold(value: Node) -> None:
    assert value.expr and value.type
    dtype, shape = value.type
    if any(expr.dtype.is_float for expr in postorder([value.expr])):
        return  # The interpreter does not round as a kernel would.
    numbers = evaluate_constant(value.expr, shape if value.expr.free else ()).ravel()
    if np.all(numbers == numbers[0]):
        value.expr = forms.const(dtype, numbers[0])
    elif dtype.kind != "b":
        literal = Buffer("literal", tuple(numbers.tolist()), dtype, numbers.size)
        value.expr = forms.load(literal, ix.flatten(forms.positions(shape), shape))


def _roll(value: Node) -> None:
    """The end of an array joined to its start is that array at an index that wraps."""
    assert value.type
    if len(value.operands) != 2 or any(
        part.name != "slice" or not (part.expr and part.operands) for part in value.operands
    ):
        return
    (end, start), at = value.operands, forms.positions(value.type.shape)
    source = end.operands[0]
    if source is not start.operands[0] or source.type != value.type or not (end.type and start.type):
        return
    assert end.expr and start.expr
    for dim, extent in enumerate(value.type.shape):
        cut, places = start.type.shape[dim], list(forms.positions(end.type.shape))
        places[dim] = ix.shift(places[dim], cut)
        whole = start.expr.args == forms.positions(start.type.shape) and end.expr.args == tuple(places)
        if whole and cut + end.type.shape[dim] == extent and start.size + end.size == value.size:
            wrapped = (*at[:dim], ix.mod(ix.shift(at[dim], cut), extent), *at[dim + 1 :])
            value.name, value.operands = "roll", [source]
            value.expr = node("ref", value.type.dtype, wrapped, 0)
            return
