"""Numbers held as the sum of a float and a much smaller one, and the logarithm in that form."""

from __future__ import annotations

from autotune.core.codegen.builder import Value
from autotune.core.codegen.maths import avx512
from autotune.core.codegen.maths.coefficients import LN2, LOG_PAIRS, LOG_PAIRS_TAIL, LOG_TAIL, TWO_THIRDS
from autotune.core.codegen.maths.primitives import (
    FRACTION_BITS,
    bits_of,
    horner,
    polynomial,
    split_any,
    split_normal,
)

Pair = tuple[Value, Value]


def precise_log(x: Value, normal: bool) -> Pair:
    """log x with about as many extra bits as the exponent has, for a positive and finite `x`."""
    if avx512.available(x) and x.dtype.bits == 32:
        return _log_by_table(x)
    return _log_by_series(*(split_normal(x) if normal else split_any(x)))


def _log_by_table(x: Value) -> Pair:
    m, e, ln2 = avx512.mantissa(x), avx512.exponent(x), LN2[32]
    index = avx512.slice_index(m, LOG_PAIRS[0])
    inverse, entry, entry_low = (avx512.lookup(x, row, index) for row in LOG_PAIRS)
    r = m.fma(inverse, -1)  # Exact, as the inverse has few bits.
    high, sum_low = _exact_sum(e.fma(ln2[0], entry), r)
    high, square_low = _add_product(high, r, r * -0.5)
    low = e.fma(ln2[1], entry_low) + sum_low + square_low
    return high, (r * r * r).fma(horner(r, LOG_PAIRS_TAIL), low)


def _log_by_series(m: Value, e: Value) -> Pair:
    # log m = 2 atanh s = 2 s + 2/3 s^3 + ...
    ln2, two_thirds = LN2[m.dtype.bits], TWO_THIRDS[m.dtype.bits]
    f = m - 1
    s = f / (m + 1)
    twice = s + s
    low = _product_less(s, -f, twice - f) / (s + 1)  # What the rounding of s took from the logarithm.
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    high, sum_low = _exact_sum(e * ln2[0], twice)
    high, term_low = _add_product(high, cube, m.like(two_thirds[0]))
    low = square_low.fma(s, cube_low).fma(two_thirds[0], low) + e.fma(ln2[1], sum_low + term_low)
    return high, cube.fma(square.fma(polynomial(square, LOG_TAIL), two_thirds[1]), low)


def exact_product(a: Value, b: Value) -> Pair:
    product = a * b
    return product, _product_less(a, b, product)


def _exact_sum(large: Value, small: Value) -> Pair:
    total = large + small
    return total, large - total + small


def _add_product(large: Value, a: Value, b: Value) -> Pair:
    total = a.fma(b, large)
    return total, _product_less(a, b, total - large)


def _product_less(a: Value, b: Value, near: Value) -> Value:
    """`a * b - near` without rounding the product, for `near` close to it."""
    if a.builder.target.has_fma:
        return a.fma(b, -near)
    upper_half = -1 << FRACTION_BITS[a.dtype.bits] // 2 + 1
    a_high, b_high = ((bits_of(factor) & upper_half).bitcast(a.dtype) for factor in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return a_high * b_high - near + a_high * b_low + a_low * b_high + a_low * b_low
