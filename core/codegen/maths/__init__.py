"""Inline vector maths on f32 and f64 values of any power-of-two lane count. See docs/maths.md."""

from autotune.core.codegen.maths.exponential import exp, expm1
from autotune.core.codegen.maths.logarithm import log, log1p
from autotune.core.codegen.maths.power import pow
from autotune.core.codegen.maths.roots import cbrt, rsqrt, sqrt
from autotune.core.codegen.maths.sigmoid import erf, logistic, tanh
from autotune.core.codegen.maths.trigonometric import atan2, cos, sin, tan

# The greatest error on any target, in f32 or f64, in units in the last place.
ULP_BOUNDS: dict[str, float] = {
    "exp": 2,
    "expm1": 2.5,
    "log": 2,
    "log1p": 2.5,
    "tanh": 3,
    "logistic": 3.5,
    "erf": 3,
    "sin": 2.5,
    "cos": 2.5,
    "tan": 3.5,
    "atan2": 3,
    "pow": 1.5,
    "sqrt": 0.5,
    "rsqrt": 1.5,
    "cbrt": 1.5,
}

# The time of one f32 vector on AVX-512, in simple vector instructions.
COSTS: dict[str, int] = {
    "exp": 11,
    "expm1": 18,
    "log": 10,
    "log1p": 16,
    "tanh": 16,
    "logistic": 17,
    "erf": 14,
    "sin": 17,
    "cos": 19,
    "tan": 20,
    "atan2": 27,
    "pow": 49,
    "sqrt": 12,
    "rsqrt": 6,
    "cbrt": 39,
}

__all__ = [
    "COSTS",
    "ULP_BOUNDS",
    "atan2",
    "cbrt",
    "cos",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "logistic",
    "pow",
    "rsqrt",
    "sin",
    "sqrt",
    "tan",
    "tanh",
]
