"""Indices as machine integers."""

from __future__ import annotations

from autotune.core.codegen.builder import Builder, Value
from autotune.core.codegen.loops import lane_of, width
from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.expr import Expr, postorder
from autotune.core.ir.interpret import evaluate_constant
from autotune.core.ir.types import DType


def narrowest(index: Expr) -> DType:
    """Scalars are 64-bit; vectors are 32-bit where the index's range allows."""
    return DType.I32 if lane_of(index) and max(-index.lo, index.hi) < 2**31 else DType.I64


def separate(index: Expr) -> tuple[Expr, list[int], Expr]:
    """An index as the sum of a scalar part, a known number for each active lane, and the vector rest."""
    lane, (terms, offset) = lane_of(index), ix.parts(index)
    scalar = ix.affine((term, c) for term, c in terms.items() if lane not in term.free)
    numbers = [offset + terms.get(lane, 0) * k for k in range(lane.extent)] if lane else [offset]
    rest = []
    for term, coefficient in terms.items():
        if lane is None or term is lane or lane not in term.free:
            continue
        if len(term.free) == 1 and all(expr.op != "clamp" for expr in postorder([term])):
            (plain,) = forms.substitute([term], {lane: forms.positions([lane.extent])[0]})
            known = evaluate_constant(plain, [lane.extent]).tolist()
            numbers = [number + coefficient * k for number, k in zip(numbers, known, strict=True)]
        else:
            rest.append((term, coefficient))
    return scalar, numbers, ix.affine(rest)


def materialise(builder: Builder, values: dict[Expr, Value], index: Expr, dtype: DType) -> Value:
    """An index's value in an integer type, given `values` for its terms."""

    def total(part: Expr) -> Value | None:
        result = None
        for term, coefficient in ix.parts(part)[0].items():
            value = values[term].to(dtype)
            value = value if coefficient == 1 else value * coefficient
            result = value if result is None else result + value
        return result

    scalar, numbers, rest = separate(index)
    result = builder.vector(dtype, numbers + numbers[-1:] * (width(lane_of(index)) - len(numbers)))
    for part in (total(scalar), total(rest)):
        if part is not None:
            result = part if result.ref == "0" else part + result
    return result
