"""Operations whose StableHLO meaning differs from the nearest LLVM instruction's.

A 16-bit float lives in an f32 register, holding a value that the narrow type can represent.
"""

from __future__ import annotations

import math

from autotune.core.codegen.builder import Value, type_name
from autotune.core.ir.types import DType

F32, U16, U32 = DType.F32, DType.U16, DType.U32


def _divisor(a: Value, b: Value) -> Value:
    """`b`, or 1 where the division would trap."""
    traps = b.eq(0) | (a.eq(a.dtype.limits[0]) & b.eq(-1)) if a.dtype.kind == "i" else b.eq(0)
    return traps.select(1, b)


def _quotient(a: Value, b: Value) -> Value:
    """Integer division. Vectors have no instruction for it, but f64 divides up to 32 bits exactly."""
    if b.number not in (None, 0, -1):
        return a / b
    if a.dtype.bits == 64 or a.lanes == 1:
        return b.eq(0).select(-1, a / _divisor(a, b))
    return b.eq(0).select(-1, (a.to(DType.F64) / _divisor(a, b).to(DType.F64)).to(a.dtype))


def divide(a: Value, b: Value) -> Value:
    return a / b if a.dtype.is_float else _quotient(a, b)


def remainder(a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        return a % b if b.number not in (None, 0, -1) else a - _quotient(a, b) * b
    if not a.builder.target.has_fma:
        return a % b
    # While the quotient is a small whole number, at most one too large, a fused step is exact.
    size, unit = abs(a), abs(b)
    whole = floor(size / unit)
    left = (-whole).fma(unit, size)
    usual = (left < 0).select(left + unit, left).intrinsic("copysign", a)
    plain = (whole < 2.0**22) & (unit < math.inf) & (unit > 2.0**-60)
    exact = _long_remainder if a.builder.target.is_cuda else Value.__mod__
    return a.builder.rarely(~plain, lambda: a.builder.outlined("remainder", exact, a, b), usual)


def _long_remainder(a: Value, b: Value) -> Value:
    """Binary long division. On a GPU there is no C library, and LLVM's `frem` rounds the quotient."""
    builder, size, unit = a.builder, abs(a), abs(b)
    steps = builder.const(DType.I32, 0), builder.const(DType.I32, 280 if a.dtype is F32 else 2100)

    def double(_: Value, held: list[Value]) -> list[Value]:
        return [(held[0] * 2 <= size).select(held[0] * 2, held[0])]

    def subtract(_: Value, held: list[Value]) -> list[Value]:
        left, part = held
        return [(left >= part).select(left - part, left), (part > unit).select(part * 0.5, part)]

    left, _ = builder.loop(*steps, subtract, [size, *builder.loop(*steps, double, [unit])])
    return ((size < math.inf) & (unit > 0)).select(left.intrinsic("copysign", a), math.nan)


def sign(x: Value) -> Value:
    return (x > 0).select(x.like(1), (x < 0).select(-1, x))


def maximum(a: Value, b: Value) -> Value:
    return a.intrinsic({"f": "maximum", "i": "smax"}.get(a.dtype.kind, "umax"), b)


def minimum(a: Value, b: Value) -> Value:
    return a.intrinsic({"f": "minimum", "i": "smin"}.get(a.dtype.kind, "umin"), b)


def _in_range(count: Value) -> Value:
    return count.bitcast(count.dtype.unsigned) < count.dtype.bits


def shift_left(a: Value, count: Value) -> Value:
    return _in_range(count).select(a << count, 0)


def shift_right_logical(a: Value, count: Value) -> Value:
    return _in_range(count).select(a.bitcast(a.dtype.unsigned) >> count, 0).bitcast(a.dtype)


def shift_right_arithmetic(a: Value, count: Value) -> Value:
    return (a.bitcast(a.dtype.signed) >> _in_range(count).select(count, a.dtype.bits - 1)).bitcast(a.dtype)


def leading_zeros(x: Value) -> Value:
    return x.builder.call(f"llvm.ctlz.{x.suffix}", x.dtype, x.lanes, x, "i1 false")


def _rounds(x: Value) -> bool:
    return x.builder.target.has("sse4.1") or not x.builder.target.is_x86


def round_even(x: Value) -> Value:
    if _rounds(x):
        return x.intrinsic("roundeven")
    whole = 2.0 ** (23 if x.dtype is F32 else 52)
    return (abs(x) < whole).select((abs(x) + whole - whole).intrinsic("copysign", x), x)


def floor(x: Value) -> Value:
    if _rounds(x):
        return x.intrinsic("floor")
    nearest = round_even(x)
    return (nearest > x).select(nearest - 1, nearest)


def round_away(x: Value) -> Value:
    below = floor(abs(x))
    return (abs(x) - below >= 0.5).select(below + 1, below).intrinsic("copysign", x)


def _has_half(x: Value) -> bool:
    return x.builder.target.has("f16c") or not x.builder.target.is_x86


def _sign_bit(x: Value) -> Value:
    return x.bitcast(U32) & 0x80000000


def round_half(x: Value, dtype: DType, payloads: bool = True) -> Value:
    """Round f32 to what a 16-bit float holds. Without `payloads`, no NaN has bits in its low half."""
    if dtype is DType.BF16 and x.builder.target.has(
        "avx512bf16"
    ):  # It flushes subnormals, as XLA's threads do.
        narrow = "bfloat" if x.lanes == 1 else f"<{x.lanes} x bfloat>"
        name = x.builder.assign(f"fptrunc {x} to {narrow}")
        return from_bits(
            x.builder.emit(U16, x.lanes, f"bitcast {narrow} {name} to {type_name(U16, x.lanes)}"), dtype
        )
    if dtype is DType.BF16:
        bits = x.bitcast(U32)
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        return ((x.ne(x).select(bits | 0x400000, rounded) if payloads else rounded) & 0xFFFF0000).bitcast(F32)
    if _has_half(x):
        return x.to(DType.F16).to(F32)
    power = (x.bitcast(U32) & 0x7F800000).bitcast(F32)
    anchor = (power > 2.0**-14).select(power, 2.0**-14) * 2.0**13  # Its last place is the half's.
    size = (abs(x) >= 65520).select(math.inf, abs(x) + anchor - anchor)
    return size.intrinsic("copysign", x)


def from_bits(bits: Value, dtype: DType) -> Value:
    """The register form of a 16-bit float's stored bits."""
    if dtype is DType.BF16:
        return (bits.bitcast(U16).to(U32) << 16).bitcast(F32)
    if _has_half(bits):
        return bits.bitcast(DType.F16).to(F32)
    wide = bits.bitcast(U16).to(U32)
    size = wide & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).select(wide.like(224 << 23), 112 << 23)
    small = (size.bitcast(DType.I32).to(F32) * 2.0**-24).bitcast(U32)
    return ((size < 0x400).select(small, normal) | ((wide & 0x8000) << 16)).bitcast(F32)


def to_bits(x: Value, dtype: DType) -> Value:
    """The stored bits of a 16-bit float in register form."""
    if dtype is DType.BF16:
        return (x.bitcast(U32) >> 16).to(U16)
    if _has_half(x):
        return x.to(DType.F16).bitcast(U16)
    size = abs(x).bitcast(U32)
    finite = (abs(x) < 2.0**-14).select(
        (abs(x) * 2.0**24).to(DType.I32).bitcast(U32), (size >> 13) - (112 << 10)
    )
    special = x.ne(x).select(size.like(0x7E00), 0x7C00)
    return ((size >= 0x7F800000).select(special, finite) | (_sign_bit(x) >> 16)).to(U16)


def _round_to_odd(x: Value) -> Value:
    """f64 to f32, such that rounding again to a 16-bit float gives what rounding once would."""
    near = x.to(F32)
    back, bits = near.to(DType.F64), near.bitcast(U32)
    truncated = bits - (abs(back) > abs(x)).to(U32)
    return (truncated | back.ne(x).to(U32)).bitcast(F32)


def convert(to: DType, _: DType, x: Value) -> Value:
    if to is DType.BOOL:
        return x.ne(0)
    if to.is_half:
        narrow = x.dtype is F32 or x.dtype.bits <= 16
        return round_half(x.to(F32) if narrow else _round_to_odd(x.to(DType.F64)), to)
    if x.dtype.is_float and not to.is_float:  # Saturating, with NaN as 0.
        least, greatest = to.limits
        inside = (x > least).select(x.to(to), least)
        return x.ne(x).select(0, (x >= greatest + 1).select(greatest, inside))
    return x.to(to)


def bitcast(to: DType, source: DType, x: Value) -> Value:
    bits = to_bits(x, source) if source.is_half else x
    return from_bits(bits, to) if to.is_half else bits.bitcast(to)
