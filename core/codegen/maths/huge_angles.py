"""Reducing angles of any size, by Payne and Hanek's method: out of line, and one lane at a time."""

from __future__ import annotations

from collections.abc import Callable

from autotune.core.codegen.builder import Value
from autotune.core.codegen.maths.coefficients import PI_FIXED, TURNS
from autotune.core.ir.types import DType

_WINDOW_BYTE = 121  # Where the 192 bits of 1/(2 pi) just after the binary point start in TURNS.


def replace_huge(name: str, x: Value, limit: float, usual: Value, scalar: Callable[[Value], Value]) -> Value:
    """`usual`, with `scalar(x)` in the lanes where the size of `x` is above `limit`."""

    def lane_by_lane(x: Value, usual: Value) -> Value:
        builder = x.builder
        angles, results = builder.assign(f"alloca {x.type}"), builder.assign(f"alloca {x.type}")
        builder.store(angles, x)
        builder.store(results, usual)

        def visit(lane: Value, _: list[Value]) -> None:
            angle = builder.load(builder.offset(angles, x.dtype, lane), x.dtype)
            with builder.when(abs(angle) > limit):
                builder.store(builder.offset(results, x.dtype, lane), builder.outlined(name, scalar, angle))

        builder.loop(builder.const(DType.I64, 0), builder.const(DType.I64, x.lanes), visit)
        return builder.load(results, x.dtype, x.lanes)

    builder = x.builder
    return builder.rarely(
        abs(x) > limit, lambda: builder.outlined(f"{name}.lanes", lane_by_lane, x, usual), usual
    )


def reduce_huge(x: Value, halvings: int = 0, add_half: bool = False) -> tuple[Value, Value]:
    """r and the last bit of n in `x = n unit + r`, for a scalar above 2^15 and `unit = pi / 2^halvings`.

    `add_half` adds half a unit to `x` first. With x an integer times 2^e, the bits of 1/(2 pi) that 2^e moves
    left of the binary point give whole turns, so a window of the next 192 is all that matters.
    """
    builder = x.builder

    def wide(code: str, a: str, b: str | int) -> str:
        return builder.assign(f"{code} i192 {a}, {b}")

    def word(number: str, shift: int) -> Value:
        return builder.emit(DType.I64, 1, f"trunc i192 {wide('ashr', number, shift)} to i64")

    bits = x.to(DType.F64).bitcast(DType.I64)
    e = (bits >> 52 & 2047) - (1075 - halvings)
    integer = (bits & 2**52 - 1 | 2**52) << (e & 7)
    integer = (bits < 0).select(-integer, integer)
    table = builder.module.table("turns", DType.U64, TURNS)
    window = builder.assign(
        f"load i192, ptr {builder.offset(table, DType.U8, _WINDOW_BYTE - (e >> 3))}, align 1"
    )
    phase = wide("mul", window, builder.assign(f"sext {integer} to i192"))  # x / (2 units), times 2^192
    if add_half:
        phase = wide("add", phase, 2**190)
    count = (word(phase, 128) + 2**62).bitcast(DType.U64) >> 63
    fraction = wide("ashr", wide("shl", phase, 1), 64)  # r / unit, times 2^128
    product = wide("mul", fraction, PI_FIXED)
    r = word(product, 140).to(DType.F64)
    for shift in (88, 36):
        r = (word(product, shift) & 2**52 - 1).to(DType.F64).fma(2.0 ** (shift - 140), r)
    r = (r * 2.0 ** (140 - 128 - 61 - halvings)).to(x.dtype)
    return r + (x - x), count.to(x.dtype.unsigned)  # Infinity gives NaN.
