"""Running the maths functions on arrays and measuring their errors, for the tests and check_maths.py."""

from __future__ import annotations

import ctypes
import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
import scipy.special

from autotune.core.codegen import maths
from autotune.core.codegen.builder import Builder, Module, Value
from autotune.core.codegen.target import BASELINES, Target, host
from autotune.core.ir.types import DType
from autotune.core.runtime.link import link

RUNNABLE = {name: target for name, target in BASELINES.items() if target.features <= host().features}
BLOCK = 128  # Array lengths are multiples of this, the greatest lane count.
_FLUSH_TO_ZERO = 0x8040  # FTZ and DAZ in x86's MXCSR, as XLA's threads set them.

# In float64, which also supplies the special cases, and in arbitrary precision.
REFERENCES: dict[str, tuple[Callable, Callable]] = {
    "exp": (np.exp, mp.exp),
    "expm1": (np.expm1, mp.expm1),
    "log": (np.log, mp.log),
    "log1p": (np.log1p, mp.log1p),
    "tanh": (np.tanh, mp.tanh),
    "logistic": (lambda x: np.exp(-np.logaddexp(0, -x)), mp.sigmoid),
    "erf": (scipy.special.erf, mp.erf),
    "sin": (np.sin, mp.sin),
    "cos": (np.cos, mp.cos),
    "tan": (np.tan, mp.tan),
    "atan2": (np.arctan2, mp.atan2),
    "pow": (np.power, mp.power),
    "sqrt": (np.sqrt, mp.sqrt),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: 1 / mp.sqrt(x)),
    "cbrt": (np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x))),
}


def arity(name: str) -> int:
    return len(inspect.signature(getattr(maths, name)).parameters)


def loop_module(
    function: Callable[..., Value], dtypes: tuple[DType, ...], lanes: int, target: Target, flush: bool = False
) -> str:
    """IR for `run(count, out, *inputs)`, which applies `function` to arrays."""
    builder = Builder(Module(target))
    inputs = {f"%in{k}": dtype for k, dtype in enumerate(dtypes)}

    def step(index: Value, _: list[Value]) -> None:
        result = function(*(builder.load(builder.offset(p, t, index), t, lanes) for p, t in inputs.items()))
        builder.store(builder.offset("%out", result.dtype, index), result)

    if flush:
        saved, changed = builder.assign("alloca i32"), builder.assign("alloca i32")
        builder.do(builder.call_text("llvm.x86.sse.stmxcsr", "void", f"ptr {saved}"))
        builder.store(changed, builder.load(saved, DType.I32) | _FLUSH_TO_ZERO)
        builder.do(builder.call_text("llvm.x86.sse.ldmxcsr", "void", f"ptr {changed}"))
    builder.loop(builder.const(DType.I64, 0), Value(builder, DType.I64, 1, "%count"), step, step=lanes)
    if flush:
        builder.do(builder.call_text("llvm.x86.sse.ldmxcsr", "void", f"ptr {saved}"))
    builder.do("ret void")
    builder.define("run", ", ".join(["i64 %count", "ptr %out", *(f"ptr {p}" for p in inputs)]))
    return str(builder.module)


@functools.cache
def kernel(
    function: Callable[..., Value], dtypes: tuple[DType, ...], lanes: int, target: Target, flush: bool = False
) -> Callable[..., np.ndarray]:
    """`function` compiled for arrays. Pass `out` if its result has another type."""
    address = link(target.object_code(loop_module(function, dtypes, lanes, target, flush)), "run")
    run = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (len(dtypes) + 1))(address)

    def call(*inputs: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty_like(inputs[0]) if out is None else out
        assert [(x.dtype, len(x)) for x in inputs] == [(t.numpy, len(out)) for t in dtypes]
        assert len(out) % lanes == 0
        run(len(out), out.ctypes.data, *(x.ctypes.data for x in inputs))
        return out

    return call


def evaluate(
    name: str, target: Target, *inputs: np.ndarray, lanes: int = 0, flush: bool = False
) -> np.ndarray:
    """A maths function of arrays of any length, by default one register at a time."""
    dtype, count = DType[f"F{inputs[0].itemsize * 8}"], len(inputs[0])
    lanes = lanes or target.vector_bytes // dtype.size
    run = kernel(getattr(maths, name), (dtype,) * len(inputs), lanes, target, flush)
    return run(*(np.resize(x, count + -count % BLOCK) for x in inputs))[:count]


def special_values(dtype: DType) -> np.ndarray:
    info = np.finfo(dtype.numpy)
    whole = 2.0**info.nmant
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 2.5, 3]
    sizes += [whole - 0.5, whole + 1, 2 * whole - 1, 2 * whole + 2, info.max, np.inf, np.nan]
    return np.array([sign * size for size in sizes for sign in (1.0, -1.0)], dtype.numpy)


def samples(name: str, dtype: DType, count: int, seed: int = 0) -> list[np.ndarray]:
    """Arguments: the special values, then `count` from each of several kinds of range."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype.numpy)

    def any_bits() -> np.ndarray:
        return np.frombuffer(rng.bytes(count * dtype.size), dtype.numpy)

    def scaled(least: float, most: float) -> np.ndarray:
        return rng.choice([-1, 1], count) * 2 ** rng.uniform(least, most, count)

    def mixture() -> list[np.ndarray]:
        quarter_turns = np.round(scaled(0, info.nmant)) * (np.pi / 2)
        near_one = 1 + scaled(-info.nmant, 0)
        exponents = rng.uniform(-1.1, 1.1, count) * np.log(info.max)
        subnormal = scaled(info.minexp - info.nmant, info.minexp + 2)
        return [any_bits(), scaled(-30, 45), scaled(-3, 3), quarter_turns, near_one, exponents, subnormal]

    special = special_values(dtype)
    with np.errstate(all="ignore"):
        if arity(name) == 1:
            columns = [[special, *mixture()]]
        else:
            first = [np.repeat(special, len(special)), *mixture(), scaled(-3, 3), scaled(-3, 3)]
            second = [np.tile(special, len(special)), *mixture(), scaled(-3, 3), np.round(scaled(0, 6))]
            for base in (abs(any_bits()), abs(scaled(-1, 1)), 1 + scaled(-info.nmant, -1)):
                first.append(base)  # With exponents that take the power over its whole range.
                second.append(rng.uniform(-1.2, 1.1, count) * info.maxexp / np.log2(base))
            columns = [first, second]
        return [np.concatenate(column).astype(dtype.numpy) for column in columns]


class Truth(NamedTuple):
    """True values, as the nearest float64 and what that leaves out, relative to it."""

    value: np.ndarray
    rest: np.ndarray


def truth(name: str, *inputs: np.ndarray) -> Truth:
    rough, exact = REFERENCES[name]
    with np.errstate(all="ignore"):
        value = rough(*(x.astype(np.float64) for x in inputs))
    rest = np.zeros_like(value)
    if inputs[0].dtype == np.float64:
        ordinary = np.all([np.isfinite(x) & (x != 0) for x in (value, *inputs)], axis=0)
        with mp.workprec(100):
            for k in np.flatnonzero(ordinary):
                result = exact(*(mp.mpf(x[k]) for x in inputs))
                value[k] = float(result) or value[k]  # mpmath rounds subnormals twice.
                rest[k] = result / value[k] - 1
    return Truth(value, rest)


def ulp_errors(got: np.ndarray, true: Truth) -> np.ndarray:
    """The error of each result. A wrong NaN or sign counts as infinite, and infinity as the next float up."""
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        expected = np.clip(true.value, -info.max, info.max, dtype=np.float64)
        exponent = np.frexp(np.maximum(abs(expected), info.tiny))[1] - 1 - info.nmant
        units = np.ldexp(expected, -exponent)
        found = np.ldexp(np.clip(got, -info.max, info.max).astype(np.float64), -exponent)
        errors = abs(found - units - units * true.rest)
        rounded = true.value.astype(got.dtype)
        errors += np.isinf(got) != np.isinf(rounded)
    must_match = (true.value == 0) | np.isinf(true.value)
    errors[np.isnan(got) | (np.signbit(got) != np.signbit(rounded)) | must_match & (got != rounded)] = np.inf
    return np.where(np.isnan(rounded), np.where(np.isnan(got), 0, np.inf), errors)


def flushed(x: np.ndarray, dtype: DType) -> np.ndarray:
    """`x` with zeros for the numbers that are subnormal in `dtype`."""
    with np.errstate(all="ignore"):
        return np.where(abs(x) < np.finfo(dtype.numpy).tiny, x * 0, x)


def sampled_errors(name: str, dtype: DType, count: int, flush: bool) -> dict[str, tuple[float, list[float]]]:
    """By target, the worst error on `samples` and the arguments that gave it."""

    def seen(x: np.ndarray) -> np.ndarray:
        return flushed(x, dtype) if flush else x

    inputs = samples(name, dtype, count)
    value, rest = truth(name, *map(seen, inputs))
    worst = {}
    for label, target in RUNNABLE.items():
        errors = ulp_errors(seen(evaluate(name, target, *inputs, flush=flush)), Truth(seen(value), rest))
        worst[label] = float(errors.max()), [float(x[errors.argmax()]) for x in inputs]
    return worst
