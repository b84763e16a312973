"""sin, cos, tan and atan2."""

from __future__ import annotations

import math
from collections.abc import Callable

from autotune.core.codegen.builder import Value
from autotune.core.codegen.maths.coefficients import ATAN, COT, PI, PI_SHORT, SIN
from autotune.core.codegen.maths.huge_angles import reduce_huge, replace_huge
from autotune.core.codegen.maths.primitives import (
    clamp,
    is_negative,
    nearest,
    negative_like,
    odd_polynomial,
    polynomial,
    subtract_multiple,
)
from autotune.core.ir.types import DType

_UNREDUCED = 1.5  # Neither the reduction nor the clamp changes the sine of anything smaller.


def sin(x: Value) -> Value:
    if x.bound <= _UNREDUCED:
        return odd_polynomial(x, SIN).within(1)
    n, count = nearest(x, 1 / math.pi)
    r = _negate_if_odd(_remainder(x, n), count)
    return _sin_reduced(_mend("sin.huge", x, r, lambda x: _negate_if_odd(*reduce_huge(x))))


def cos(x: Value) -> Value:
    size = abs(x).within(x.bound)
    n, count = nearest(size.fma(1 / math.pi, 0.5))
    r = _negate_if_odd(_remainder(size, n - 0.5), count)
    r = _mend("cos.huge", size, r, lambda x: _negate_if_odd(*reduce_huge(x, add_half=True)))
    return _sin_reduced(r)


def _sin_reduced(r: Value) -> Value:
    return clamp(odd_polynomial(r, SIN), 1)  # Rounding can overshoot the peak, and break sqrt(1 - cos^2).


def tan(x: Value) -> Value:
    n, count = nearest(x, 1 / math.pi, step=0.5)
    usual = _tan_reduced(_remainder(x, n), count)
    return _mend("tan.huge", x, usual, lambda x: _tan_reduced(*reduce_huge(x, halvings=1)))


def _tan_reduced(r: Value, count: Value) -> Value:
    """`tan(r + count pi/2)`."""
    square = r * r
    r_cot_r = square.fma(polynomial(square, COT), 1)
    odd = (count << r.dtype.bits - 1).bitcast(r.dtype.signed) < 0
    return odd.select(-r_cot_r, r) / odd.select(r, r_cot_r)


def _remainder(x: Value, n: Value) -> Value:
    """`x - n pi`."""
    if x.builder.target.has_fma:
        return subtract_multiple(x, n, PI[x.dtype.bits])
    return subtract_multiple(x.to(DType.F64), n.to(DType.F64), PI_SHORT).to(x.dtype)


def _negate_if_odd(r: Value, count: Value) -> Value:
    return (r.bitcast(count.dtype) ^ count << r.dtype.bits - 1).bitcast(r.dtype)


def _mend(name: str, x: Value, usual: Value, scalar: Callable[[Value], Value]) -> Value:
    """`usual`, with `scalar(x)` in the lanes where `x` is too large for `_remainder`."""
    limit = 2.0**40 if x.dtype.bits == 64 and x.builder.target.has_fma else 2.0**20
    return usual if x.bound <= limit else replace_huge(name, x, limit, usual, scalar)


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    # Two comparisons, so that each selection becomes a minimum or a maximum. A NaN reaches the quotient.
    slope = (run < rise).select(run, rise) / steep.select(rise, run)
    slope = rise.eq(run).select(run.eq(0).select(x.like(0), 1), slope)  # 0/0 and inf/inf
    square = slope * slope
    angle = (slope * square).fma(polynomial(square, ATAN), slope)
    angle = steep.select(math.pi / 2 - angle, angle)
    return negative_like(is_negative(x).select(math.pi - angle, angle), y).within(4)
