"""The S-shaped functions: tanh, logistic and erf."""

from __future__ import annotations

import math

from autotune.core.codegen.builder import Value
from autotune.core.codegen.maths import avx512
from autotune.core.codegen.maths.coefficients import ERF, ERF_SLICES, TANH
from autotune.core.codegen.maths.exponential import LOG2_E, exp_below_overflow, expm1_reduced
from autotune.core.codegen.maths.primitives import (
    at_most,
    clamp,
    horner,
    nearest,
    nearest_power,
    negative_like,
    odd_polynomial,
    polynomial,
)

# Arguments at which the functions have reached 1, by the width of the type.
_TANH_END = {32: 10.0, 64: 20.0}
_ERF_END = {32: 4.0, 64: 6.0}
_LAST_ERF_SLICE = 31 / 8


def tanh(x: Value) -> Value:
    x = clamp(x, _TANH_END[x.dtype.bits])
    # The addition formula for x = a + r, where a = n ln 2 / 2 and so tanh a = (2^n - 1) / (2^n + 1).
    n, power = nearest_power(x, 2 * LOG2_E)
    t = odd_polynomial(n.fma(-math.log(2) / 2, x), TANH)
    total, difference = power + 1, -(1 - power)  # The difference is -0 for n = 0, so that tanh -0 is too.
    return (total.fma(t, difference) / difference.fma(t, total)).within(1)


def logistic(x: Value) -> Value:
    small = exp_below_overflow(-abs(x))
    # top / (1 + small), written so that the rounding of the divisor falls on the lesser term.
    top = (x < 0).select(small, 1)
    return (small / (small + 1)).fma(-top, top).within(1)


def erf(x: Value) -> Value:
    if avx512.available(x) and x.dtype.bits == 32:
        size = at_most(abs(x), _LAST_ERF_SLICE)
        middle, index = nearest(size, step=1 / 8)
        coefficients = [avx512.lookup(x, row, index) for row in ERF_SLICES]
        return negative_like(horner(size - middle, coefficients), x).within(1)
    size = at_most(abs(x), _ERF_END[x.dtype.bits])
    excess = polynomial(size, ERF)
    # -log(1 - erf), which is smooth. Unless it is fused, the product must be kept from underflowing.
    decay = size.fma(excess, size) if x.builder.target.has_fma else (size * 8).fma(excess, size * 8) * 0.125
    n, power = nearest_power(decay, -LOG2_E)
    rest = expm1_reduced(n.fma(-math.log(2), -decay))
    return rest.fma(power, power - 1).intrinsic("copysign", x).within(1)
