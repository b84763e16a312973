"""AVX-512 instructions that LLVM does not select by itself, for values of any lane count."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from autotune.core.codegen.builder import Value, join
from autotune.core.codegen.maths.primitives import FRACTION_BITS, bits_of

_CURRENT_ROUNDING = "i32 4"


def available(x: Value) -> bool:
    return x.builder.target.has_avx512


def scale(x: Value, exponent: Value) -> Value:
    """`x * 2^floor(exponent)`, with overflow and gradual underflow."""
    return _masked("mask.scalef", x, exponent)


def exponent(x: Value) -> Value:
    """`floor(log2 |x|)`, infinite for zero and infinity."""
    return _masked("mask.getexp", x)


def mantissa(x: Value) -> Value:
    """`x` scaled into [1, 2): 1 for zeros and infinity, NaN below zero."""
    return _masked("mask.getmant", x, control=0b1100)


def limit_magnitude(x: Value, limit: float) -> Value:
    """`x` clamped to `[-limit, limit]`; NaN becomes one of the ends."""
    return _masked("mask.range", x, x.like(limit), control=0b0010)


def rough_rsqrt(x: Value) -> Value:
    """`1 / sqrt(x)` to 14 bits."""
    return _masked("rsqrt14", x, rounds=False)


def lookup(like: Value, table: Sequence[float], index: Value) -> Value:
    """The entries that the low bits of `index` pick from a table that fills two registers."""
    builder, dtype, lanes = like.builder, like.dtype, len(table) // 2
    low, high = builder.vector(dtype, table[:lanes]), builder.vector(dtype, table[lanes:])
    name = f"llvm.x86.avx512.vpermi2var.{_kind(like)}.512"
    return _by_register(lambda part: builder.call(name, dtype, lanes, low, part, high), lanes, index)


def slice_index(m: Value, table: Sequence[float]) -> Value:
    """The index for a table with an entry for each of the equal slices of [1, 2)."""
    return bits_of(m) >> FRACTION_BITS[m.dtype.bits] - int(math.log2(len(table)))


def _kind(x: Value) -> str:
    return "ps" if x.dtype.bits == 32 else "pd"


def _masked(name: str, *operands: Value, control: int | None = None, rounds: bool = True) -> Value:
    x = operands[0]
    width = min(max(x.lanes * x.dtype.bits, 128), 512)
    lanes = width // x.dtype.bits
    rest: list[Value | str] = [] if control is None else [f"i32 {control}"]
    rest += [x.builder.undefined(x.dtype, lanes), f"i{max(lanes, 8)} -1"]
    if rounds and width == 512:
        rest.append(_CURRENT_ROUNDING)
    name = f"llvm.x86.avx512.{name}.{_kind(x)}.{width}"
    return _by_register(lambda *parts: x.builder.call(name, x.dtype, lanes, *parts, *rest), lanes, *operands)


def _by_register(instruction: Callable[..., Value], lanes: int, *operands: Value) -> Value:
    """Apply an instruction of exactly `lanes` lanes to operands with more or fewer."""
    count = operands[0].lanes
    if count < lanes:
        picks = [*range(count), *[-1] * (lanes - count)]
        padded = [x.spread(lanes) if count == 1 else x.shuffle(picks) for x in operands]
        return instruction(*padded).shuffle(range(count))
    return join([instruction(*parts) for parts in zip(*(x.split(lanes) for x in operands), strict=True)])
