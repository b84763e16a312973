"""sqrt, rsqrt and cbrt."""

from __future__ import annotations

import math

from autotune.core.codegen.builder import Value
from autotune.core.codegen.maths import avx512
from autotune.core.codegen.maths.coefficients import CBRT
from autotune.core.codegen.maths.primitives import (
    horner,
    nearest_power,
    negative_like,
    polynomial,
    split_any,
    without_nan,
)

_RSQRT_SERIES = (1 / 2, 3 / 8, 5 / 16, 35 / 128)  # (1 - d)^(-1/2) = 1 + d P(d)
_UP, _DOWN = 2 ** (1 / 3), 2 ** (-1 / 3)
_CBRT_OF_POWER = (1, (_UP - _DOWN) / 2, (_UP + _DOWN) / 2 - 1)  # 2^(j/3) = P(j) at -1, 0 and 1


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def rsqrt(x: Value) -> Value:
    if not avx512.available(x):
        return 1 / sqrt(x)
    guess = avx512.rough_rsqrt(x)
    defect = without_nan((x * guess).fma(-guess, 1))
    if x.dtype.bits == 32:
        return (guess * _RSQRT_SERIES[0]).fma(defect, guess)
    return (guess * defect).fma(horner(defect, _RSQRT_SERIES), guess)


def cbrt(x: Value) -> Value:
    m, e = split_any(abs(x))
    third, scale = nearest_power(e, 1 / 3)
    left, power = nearest_power(third.fma(-3, e))
    cube = m * power
    root = polynomial(m, CBRT) * horner(left, _CBRT_OF_POWER)
    for _ in range(x.dtype.bits // 32):  # Each Newton step doubles the 14 bits of the guess.
        root = (cube / (root * root) - root).fma(1 / 3, root)
    return negative_like((abs(e) < math.inf).select(root * scale, x * 2), x)
