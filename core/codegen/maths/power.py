"""pow, as exp(y log x). The exponential magnifies errors, so its argument is kept as a sum of two floats."""

from __future__ import annotations

import math

from autotune.core.codegen.builder import Value
from autotune.core.codegen.maths.coefficients import EXPM1, LN2, LOG_TAIL, TWO_THIRDS
from autotune.core.codegen.maths.exponential import LOG2_E, OVERFLOW, UNDERFLOW
from autotune.core.codegen.maths.primitives import (
    FRACTION_BITS,
    at_least,
    at_most,
    bits_of,
    is_negative,
    is_unusual,
    nearest,
    nearest_power,
    polynomial,
    split_any,
    split_normal,
)

_NORMAL_RESULT = {32: 86.0, 64: 707.0}  # exp of anything smaller in size is a normal number.


def pow(x: Value, y: Value) -> Value:
    high, low = _times_log(y, *split_normal(x))
    n, power = nearest_power(high, LOG2_E)
    special = is_unusual(x) | ~(abs(high) < _NORMAL_RESULT[x.dtype.bits])
    usual = _exp_of_rest(high, low, n) * power
    return x.builder.rarely(special, lambda: x.builder.outlined("pow.any", _pow_any, x, y), usual)


def _pow_any(x: Value, y: Value) -> Value:
    """The same steps, with zeros, infinities, negative bases, overflow and underflow seen to."""
    least, most = UNDERFLOW[x.dtype.bits], OVERFLOW[x.dtype.bits]
    m, e = split_any(abs(x))
    high, low = _times_log(y, m, e)
    high = (abs(e) < math.inf).select(high, y * e)
    low = (abs(high) < -least).select(low, 0)
    high = at_least(at_most(high, most), least)
    n, _ = nearest(high, LOG2_E)
    half, first_power = nearest_power(n, 0.5)
    _, second_power = nearest_power(n - half)
    size = _exp_of_rest(high, low, n) * first_power * second_power
    size = (y.eq(0) | abs(x).eq(1)).select(1, size)
    whole = _is_whole(y)
    signed = (is_negative(x) & whole & ~_is_whole(y * 0.5)).select(-size, size)
    return ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, signed)


def _is_whole(y: Value) -> Value:
    size, large = abs(y), 2.0 ** FRACTION_BITS[y.dtype.bits]
    return (size >= large) | (size + large - large).eq(size)


def _times_log(y: Value, m: Value, e: Value) -> tuple[Value, Value]:
    """`y log(m 2^e)`, from log m = 2 atanh s = 2 s + 2/3 s^3 + ..."""
    ln2, two_thirds = LN2[m.dtype.bits], TWO_THIRDS[m.dtype.bits]
    f = m - 1
    s = f / (m + 1)
    twice = s + s
    low = _product_less(s, -f, twice - f) / (s + 1)  # What the rounding of s took from the logarithm.
    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    term, term_low = _exact_product(cube, m.like(two_thirds[0]))
    low = square_low.fma(s, cube_low).fma(two_thirds[0], low + term_low)
    high, sum_low = _exact_sum(e * ln2[0], twice)
    high, next_low = _exact_sum(high, term)
    low = e.fma(ln2[1], low + sum_low + next_low)
    high, low = _exact_sum(high, cube.fma(square.fma(polynomial(square, LOG_TAIL), two_thirds[1]), low))
    product, product_low = _exact_product(y, high)
    return product, y.fma(low, product_low)


def _exp_of_rest(high: Value, low: Value, n: Value) -> Value:
    """`exp(high + low) / 2^n`, within half an ulp before its last rounding: exact powers stay exact."""
    ln2 = LN2[high.dtype.bits]
    high, low = n.fma(-ln2[0], high), n.fma(-ln2[1], low)
    r = high + low
    return (r * r).fma(polynomial(r, EXPM1), low) + high + 1


def _exact_sum(large: Value, small: Value) -> tuple[Value, Value]:
    total = large + small
    return total, large - total + small


def _exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    product = a * b
    return product, _product_less(a, b, product)


def _product_less(a: Value, b: Value, near: Value) -> Value:
    """`a * b - near` without rounding the product, for `near` close to it."""
    if a.builder.target.has_fma:
        return a.fma(b, -near)
    upper_half = -1 << FRACTION_BITS[a.dtype.bits] // 2 + 1
    a_high, b_high = ((bits_of(factor) & upper_half).bitcast(a.dtype) for factor in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return a_high * b_high - near + a_high * b_low + a_low * b_high + a_low * b_low
