"""exp and expm1: a power of two times a polynomial in what is left of the argument."""

from __future__ import annotations

import math

from autotune.core.codegen.builder import Value
from autotune.core.codegen.maths import avx512
from autotune.core.codegen.maths.coefficients import EXP, EXP_FINE, EXP_TABLE, EXPM1, LN2
from autotune.core.codegen.maths.primitives import (
    at_least,
    at_most,
    nearest,
    nearest_power,
    polynomial,
    subtract_multiple,
)

LOG2_E = 1 / math.log(2)
# Arguments whose exponential rounds to zero and to infinity, by the width of the type.
UNDERFLOW = {32: -105.0, 64: -746.0}
OVERFLOW = {32: 89.0, 64: 710.0}


def exp(x: Value) -> Value:
    return exp_below_overflow(x if avx512.available(x) else at_most(x, OVERFLOW[x.dtype.bits]))


def exp_below_overflow(x: Value) -> Value:
    """exp for arguments of at most `OVERFLOW`."""
    if avx512.available(x):
        return _exp_by_table(x)
    x = at_least(x, UNDERFLOW[x.dtype.bits])
    # 2^n may be out of range, but its root is not: take n even and multiply by the root twice.
    half_n, root = nearest_power(x, LOG2_E / 2)
    r = subtract_multiple(x, half_n, LN2[x.dtype.bits], 2)
    return r.fma(polynomial(r, EXP), 1) * root * root


def _exp_by_table(x: Value) -> Value:
    table = EXP_TABLE[x.dtype.bits]
    n, index = nearest(x, LOG2_E, step=1 / len(table))
    # Far out of range r is meaningless. Any positive factor will do there, since scaling saturates.
    r = avx512.limit_magnitude(subtract_multiple(x, n, LN2[x.dtype.bits]), 0.5)
    entry = avx512.lookup(x, table, index)
    return avx512.scale((entry * r).fma(polynomial(r, EXP_FINE), entry), n)


def expm1(x: Value) -> Value:
    clamped = at_least(at_most(x, OVERFLOW[x.dtype.bits]), -40)
    n, half_power = nearest_power(clamped, LOG2_E, offset=-1)  # The whole power may overflow.
    rest = expm1_reduced(subtract_multiple(clamped, n, LN2[x.dtype.bits]))
    half = rest.fma(half_power, half_power - 0.5)
    return (abs(x) < 2.0**-60).select(x, half + half)


def expm1_reduced(r: Value) -> Value:
    """expm1 for arguments no larger in size than ln 2 / 2."""
    return (r * r).fma(polynomial(r, EXPM1), r)
