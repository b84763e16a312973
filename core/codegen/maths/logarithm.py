"""log and log1p: the exponent times ln 2, plus the logarithm of the mantissa."""

from __future__ import annotations

import math

from autotune.core.codegen.builder import Value
from autotune.core.codegen.maths import avx512
from autotune.core.codegen.maths.coefficients import LOG, LOG_FINE, LOG_INVERSES, LOG_TABLE
from autotune.core.codegen.maths.primitives import (
    is_unusual,
    negative_like,
    polynomial,
    split_any,
    split_normal,
    without_nan,
)


def log(x: Value) -> Value:
    if avx512.available(x):
        return _log_by_table(x)
    return x.builder.rarely(
        is_unusual(x),
        lambda: x.builder.outlined("log.any", lambda x: _log_by_series(*split_any(x)), x),
        _log_by_series(*split_normal(x)),
    )


def _log_by_series(m: Value, e: Value) -> Value:
    # log m = 2 atanh s. Writing 2 s as f - s f leaves the rounding error of s in a small term.
    f = m - 1
    s = f / (m + 1)
    square = s * s
    return e.fma(math.log(2), s.fma(square.fma(polynomial(square, LOG), -f), f))


def _log_by_table(x: Value) -> Value:
    inverses, logs = LOG_INVERSES[x.dtype.bits], LOG_TABLE[x.dtype.bits]
    m = avx512.mantissa(x)
    index = avx512.slice_index(m, logs)
    r = m.fma(avx512.lookup(x, inverses, index), -1)
    coarse = avx512.exponent(x).fma(math.log(2), avx512.lookup(x, logs, index))
    return r.fma(r.fma(polynomial(r, LOG_FINE), 1), coarse)


def log1p(x: Value) -> Value:
    total = x + 1
    lost = x - (total - 1)
    return negative_like(log(total) + without_nan(lost / total), x)
