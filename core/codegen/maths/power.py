"""pow, as exp(y log x). The exponential magnifies errors, so its argument is kept as a sum of two floats."""

from __future__ import annotations

import math

from autotune.core.codegen.builder import Value
from autotune.core.codegen.maths.coefficients import EXPM1, LN2
from autotune.core.codegen.maths.exponential import LOG2_E, OVERFLOW, UNDERFLOW
from autotune.core.codegen.maths.pairs import Pair, exact_product, precise_log
from autotune.core.codegen.maths.primitives import (
    FRACTION_BITS,
    at_least,
    at_most,
    is_negative,
    is_unusual,
    nearest,
    nearest_power,
    polynomial,
)

_NORMAL_RESULT = {32: 86.0, 64: 707.0}  # exp of anything smaller in size is a normal number.


def pow(x: Value, y: Value) -> Value:
    high, low = _times(y, *precise_log(x, normal=True))
    n, power = nearest_power(high + low, LOG2_E)
    special = is_unusual(x) | ~(abs(high) < _NORMAL_RESULT[x.dtype.bits])
    usual = _exp_of_rest(high, low, n) * power
    return x.builder.rarely(special, lambda: x.builder.outlined("pow.any", _pow_any, x, y), usual)


def _pow_any(x: Value, y: Value) -> Value:
    """The same steps, with zeros, infinities, negative bases, overflow and underflow seen to."""
    least, most = UNDERFLOW[x.dtype.bits], OVERFLOW[x.dtype.bits]
    base = abs(x)
    high, low = _times(y, *precise_log(base, normal=False))
    high = ((base > 0) & (base < math.inf)).select(high, y * base.eq(0).select(-math.inf, base))
    low = (abs(high) < -least).select(low, 0)
    high = at_least(at_most(high, most), least)
    n, _ = nearest(high + low, LOG2_E)
    half, first_power = nearest_power(n, 0.5)
    _, second_power = nearest_power(n - half)
    size = _exp_of_rest(high, low, n) * first_power * second_power
    size = (y.eq(0) | base.eq(1)).select(1, size)
    whole = _is_whole(y)
    signed = (is_negative(x) & whole & ~_is_whole(y * 0.5)).select(-size, size)
    return ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, signed)


def _is_whole(y: Value) -> Value:
    size, large = abs(y), 2.0 ** FRACTION_BITS[y.dtype.bits]
    return (size >= large) | (size + large - large).eq(size)


def _times(y: Value, high: Value, low: Value) -> Pair:
    product, product_low = exact_product(y, high)
    return product, y.fma(low, product_low)


def _exp_of_rest(high: Value, low: Value, n: Value) -> Value:
    """`exp(high + low) / 2^n`, within half an ulp before its last rounding: exact powers stay exact."""
    ln2 = LN2[high.dtype.bits]
    high, low = n.fma(-ln2[0], high), n.fma(-ln2[1], low)
    r = high + low
    return (r * r).fma(polynomial(r, EXPM1), low) + high + 1
