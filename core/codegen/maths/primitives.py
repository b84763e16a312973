"""The small steps that the maths functions share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from autotune.core.codegen.builder import Value

# By the width of the type.
FRACTION_BITS = {32: 23, 64: 52}
BIAS = {32: 127, 64: 1023}


def horner(x: Value, coefficients: Sequence[Value | float]) -> Value:
    """The polynomial with these coefficients, lowest first."""
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.fma(x, coefficient)
    return total


def polynomial(x: Value, fitted: Mapping[int, Sequence[float]]) -> Value:
    """A polynomial from `coefficients`, as fitted for the type of `x`."""
    return horner(x, fitted[x.dtype.bits])


def odd_polynomial(r: Value, fitted: Mapping[int, Sequence[float]]) -> Value:
    """`r + r^3 P(r^2)`, where P(0) is negative."""
    square = r * r
    cube = r.fma(square, 0.0)  # Adding zero makes the cube of -0 positive, and so the result -0.
    return cube.fma(polynomial(square, fitted), r)


def bits_of(x: Value) -> Value:
    return x.bitcast(x.dtype.unsigned)


def sign_bit(x: Value) -> Value:
    return bits_of(x) & (1 << x.dtype.bits - 1)


def is_negative(x: Value) -> Value:
    """Whether the sign bit is set, as it is in -0."""
    return x.bitcast(x.dtype.signed) < 0


def negative_like(x: Value, model: Value) -> Value:
    """`x` with its sign bit set wherever that of `model` is."""
    return (bits_of(x) | sign_bit(model)).bitcast(x.dtype)


def at_most(x: Value, limit: float) -> Value:
    """The lesser of the two in one instruction; NaN stays NaN."""
    return (x > limit).select(x.like(limit), x) if x.builder.target.is_x86 else x.intrinsic("minimum", limit)


def at_least(x: Value, limit: float) -> Value:
    """The greater of the two in one instruction; NaN stays NaN."""
    return (x < limit).select(x.like(limit), x) if x.builder.target.is_x86 else x.intrinsic("maximum", limit)


def clamp(x: Value, limit: float) -> Value:
    return at_least(at_most(x, limit), -limit).within(limit)


def without_nan(correction: Value) -> Value:
    """A correction that is below 1, with 1 for the NaN that a zero or infinite argument leaves in it."""
    return (correction < 1).select(correction, 1)


def nearest(x: Value, factor: float = 1, step: float = 1, offset: int = 0) -> tuple[Value, Value]:
    """`x * factor` rounded to a multiple of `step`, and an integer that ends in `offset` plus that multiple.

    The sum with a large constant has no bits left below `step`, so the addition does the rounding.
    """
    large = (1.5 * 2 ** FRACTION_BITS[x.dtype.bits] + offset) * step
    total = x + large if factor == 1 else x.fma(factor, large)
    return total - large, bits_of(total)


def nearest_power(x: Value, factor: float = 1, offset: int = 0) -> tuple[Value, Value]:
    """The integer n nearest to `x * factor`, and `2^(n + offset)`, which must be a normal number."""
    n, biased = nearest(x, factor, offset=BIAS[x.dtype.bits] + offset)
    return n, (biased << FRACTION_BITS[x.dtype.bits]).bitcast(x.dtype)


def subtract_multiple(x: Value, n: Value, pieces: Sequence[float], factor: float = 1) -> Value:
    """`x - n * factor * sum(pieces)`, a piece at a time so that cancellation loses nothing."""
    for piece in pieces:
        x = n.fma(-factor * piece, x)
    return x


def is_unusual(x: Value) -> Value:
    """Whether `x` is anything but a positive normal number."""
    least = 1 << FRACTION_BITS[x.dtype.bits]
    # One more in the exponent makes infinity and NaN negative, so one comparison finds them too.
    return x.bitcast(x.dtype.signed) + least < 2 * least


def split_normal(x: Value) -> tuple[Value, Value]:
    """m within a factor sqrt 2 of 1, and the integer e, such that a positive normal `x` is `m * 2^e`."""
    width, bias = FRACTION_BITS[x.dtype.bits], BIAS[x.dtype.bits]
    start = (bias - 1 << width) + round((math.sqrt(2) - 1) * 2**width)  # The bits of sqrt 1/2.
    moved = bits_of(x) + ((bias << width) - start)
    m = ((moved & (1 << width) - 1) + start).bitcast(x.dtype)
    e = (moved >> width | (bias + width << width)).bitcast(x.dtype) - (2**width + bias)
    return m, e


def split_any(x: Value) -> tuple[Value, Value]:
    """`split_normal` for any `x`. Where log x is infinite or NaN, so is e."""
    width = FRACTION_BITS[x.dtype.bits]
    subnormal = x < 2.0 ** (1 - BIAS[x.dtype.bits])
    m, e = split_normal(subnormal.select(x * 2.0**width, x))
    e = subnormal.select(e - width, e)
    otherwise = x.eq(0).select(x.like(-math.inf), math.nan)
    return m, (x > 0).select((x < math.inf).select(e, x), otherwise)
