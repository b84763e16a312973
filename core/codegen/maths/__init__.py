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
    "expm1": 2,
    "log": 2,
    "log1p": 2.5,
    "tanh": 3,
    "logistic": 4,
    "erf": 4,
    "sin": 3,
    "cos": 3,
    "tan": 4,
    "atan2": 3,
    "pow": 2,
    "sqrt": 0.5,
    "rsqrt": 1.5,
    "cbrt": 1,
}

# The time of one f32 vector, in simple vector instructions.
COSTS: dict[str, int] = {
    "exp": 12,
    "expm1": 20,
    "log": 12,
    "log1p": 20,
    "tanh": 18,
    "logistic": 18,
    "erf": 16,
    "sin": 18,
    "cos": 20,
    "tan": 24,
    "atan2": 26,
    "pow": 64,
    "sqrt": 12,
    "rsqrt": 7,
    "cbrt": 40,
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
