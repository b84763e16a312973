"""The elementwise operations, under their StableHLO names: cost, float64 meaning and generated code."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autotune.core.codegen import arithmetic, maths


class Operation(NamedTuple):
    """`cost` is in vector instructions. `evaluate` takes NumPy arrays and `emit` takes builder values;
    with `typed`, both take the result's type and the operand's first."""

    cost: float
    evaluate: Callable[..., Any]
    emit: Callable[..., Any]
    typed: bool = False


def _bits(x: np.ndarray) -> int:
    return 8 * x.dtype.itemsize


def _viewed(x: np.ndarray, kind: str) -> np.ndarray:
    return x.astype(f"{kind}{x.dtype.itemsize}")


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, ~np.zeros_like(b), (a - _remainder(a, b)) // np.where(b == 0, 1, b))


def _remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return np.fmod(a, b)
    return np.where(b == 0, a, np.fmod(a, np.where((b == 0) | (b == -1), 1, b)))


def _maximum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where((a == b) & np.signbit(a), b, np.where(a == b, a, np.maximum(a, b)))


def _minimum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where((a == b) & np.signbit(a), a, np.where(a == b, b, np.minimum(a, b)))


def _leading_zeros(x: np.ndarray) -> np.ndarray:
    bits = _viewed(x, "u")
    return sum(((bits >> k) == 0).astype(x.dtype) for k in range(_bits(x)))  # type: ignore[return-value]


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf  # Slow to import, and only the interpreter needs it.

    return erf(x)


def _convert(to: Any, _: Any, x: np.ndarray) -> np.ndarray:
    if to.kind in "iu" and x.dtype.kind == "f":  # Saturating, with NaN as 0.
        least, greatest = to.limits
        inside = np.where((x > least) & (x < greatest), x, 0).astype(to.numpy)
        return np.where(x >= greatest, to.numpy.type(greatest), np.where(x <= least, least, inside))
    return x.astype(to.numpy)


def _plain(cost: float, function: Callable[..., Any]) -> Operation:
    return Operation(cost, function, function)


def _intrinsic(cost: float, evaluate: Callable[..., Any], name: str) -> Operation:
    return Operation(cost, evaluate, lambda x: x.intrinsic(name))


def _maths(name: str, evaluate: Callable[..., Any]) -> Operation:
    return Operation(maths.COSTS[name], evaluate, getattr(maths, name))


OPERATIONS: dict[str, Operation] = {
    "add": Operation(1, operator.add, lambda a, b: a | b if a.dtype.kind == "b" else a + b),
    "subtract": _plain(1, operator.sub),
    "multiply": _plain(1, operator.mul),
    "product": _plain(1, operator.mul),
    "fma": Operation(1, lambda a, b, c: a * b + c, lambda a, b, c: a.fma(b, c)),
    "divide": Operation(10, _divide, arithmetic.divide),
    "remainder": Operation(16, _remainder, arithmetic.remainder),
    "negate": _plain(0.5, operator.neg),
    "abs": _plain(1, abs),
    "sign": Operation(4, lambda x: np.where(x == 0, x, np.sign(x)), arithmetic.sign),
    "maximum": Operation(3, _maximum, arithmetic.maximum),
    "minimum": Operation(3, _minimum, arithmetic.minimum),
    "and": _plain(1, operator.and_),
    "or": _plain(1, operator.or_),
    "xor": _plain(1, operator.xor),
    "not": _plain(1, operator.invert),
    "shift_left": Operation(1, lambda a, b: _viewed(a, "u") << _viewed(b, "u"), arithmetic.shift_left),
    "shift_right_logical": Operation(
        1, lambda a, b: _viewed(a, "u") >> _viewed(b, "u"), arithmetic.shift_right_logical
    ),
    "shift_right_arithmetic": Operation(
        1, lambda a, b: _viewed(a, "i") >> _viewed(b, "i"), arithmetic.shift_right_arithmetic
    ),
    "popcnt": _intrinsic(4, lambda x: np.bitwise_count(_viewed(x, "u")), "ctpop"),
    "count_leading_zeros": Operation(4, _leading_zeros, arithmetic.leading_zeros),
    "EQ": Operation(1, operator.eq, lambda a, b: a.eq(b)),
    "NE": Operation(1, operator.ne, lambda a, b: a.ne(b)),
    "LT": _plain(1, operator.lt),
    "LE": _plain(1, operator.le),
    "GT": _plain(1, operator.gt),
    "GE": _plain(1, operator.ge),
    "select": Operation(1, np.where, lambda condition, a, b: condition.select(a, b)),
    "is_finite": Operation(2, np.isfinite, lambda x: abs(x) < np.inf),
    "convert": Operation(2, _convert, arithmetic.convert, typed=True),
    "bitcast_convert": Operation(
        0, lambda to, source, x: x.astype(source.numpy).view(to.numpy), arithmetic.bitcast, typed=True
    ),
    "floor": Operation(1, np.floor, arithmetic.floor),
    "ceil": Operation(1, np.ceil, lambda x: -arithmetic.floor(-x)),
    "round_nearest_even": Operation(1, np.rint, arithmetic.round_even),
    "round_nearest_afz": Operation(
        5, lambda x: np.where(abs(x - np.trunc(x)) == 0.5, x + np.copysign(0.5, x), np.rint(x)),
        arithmetic.round_away,
    ),
    "sqrt": _maths("sqrt", np.sqrt),
    "rsqrt": _maths("rsqrt", lambda x: 1 / np.sqrt(x)),
    "cbrt": _maths("cbrt", np.cbrt),
    "exponential": _maths("exp", np.exp),
    "exponential_minus_one": _maths("expm1", np.expm1),
    "log": _maths("log", np.log),
    "log_plus_one": _maths("log1p", np.log1p),
    "logistic": _maths("logistic", lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))),
    "tanh": _maths("tanh", np.tanh),
    "erf": _maths("erf", _erf),
    "sine": _maths("sin", np.sin),
    "cosine": _maths("cos", np.cos),
    "tan": _maths("tan", np.tan),
    "atan2": _maths("atan2", np.arctan2),
    "power": _maths("pow", np.power),
}  # fmt: skip
