"""The FFI handler for GPUs, which puts any group's kernels on XLA's stream through the CUDA driver.

Operands are on the device, so the launch record is the call's one attribute, of 64-bit words:

    phases, fill byte + 1 (or 0), then for each phase: kernel id, blocks, and threads in a block.
"""

from __future__ import annotations

import functools

from autotune.core.codegen.builder import Module, Value
from autotune.core.codegen.handler import API, ARRAY, BUFFER, FRAME, STREAM, Code, Handler
from autotune.core.codegen.target import Target
from autotune.core.gpu.emit import ALIGNMENT
from autotune.core.ir.types import DType

I64, I32 = DType.I64, DType.I32
HEADER, PHASE = 2, 3
MAX_BUFFERS = 500  # A kernel has 4 KiB of parameters.
DRIVER_CALLS = ("cuGetErrorName", "cuLaunchKernel", "cuMemsetD8Async")

_INVALID_ARGUMENT, _INTERNAL = 3, 13
_MESSAGE_WORDS = 20


def launcher(target: Target) -> str:
    """`target` is the host's processor."""
    b = Handler(Module(target))
    attribute = b.at(b.at(b.frame + FRAME["attrs.attrs"]))
    record = b.at(attribute + ARRAY["data"])
    phases, fill = b.at(record), b.at(record + 8)

    request = b.record(b.at(b.frame + FRAME["ctx"]), 0)
    refusal = b.invoke(b.at(b.api + API["XLA_FFI_Stream_Get"]), request)
    b.leave(refusal.ne(0), lambda: refusal)
    stream, parameters = b.at(request + STREAM["stream"]), b.stack(MAX_BUFFERS)

    def drive(function: str, *args: Value) -> None:
        status = b.call(function, I32, 1, *args)
        b.leave(status.ne(0), lambda: b.error(_INTERNAL, _failure(b, function, status)))

    def give(position: Value, buffer: Value) -> None:
        misaligned = (b.at(buffer + BUFFER["data"]) & ALIGNMENT - 1).ne(0)
        b.leave(misaligned, lambda: b.error(_INVALID_ARGUMENT, b.text("a buffer is not aligned to 16 bytes")))
        b.put(parameters + position * 8, buffer + BUFFER["data"])

    def result(k: Value, _: list[Value]) -> None:
        buffer = b.at(b.rets + k * 8)
        give((k + 1).eq(b.results).select(0, 1 + b.operands + k), buffer)
        with b.when(fill.ne(0), rare=True):
            drive(
                "cuMemsetD8Async", b.at(buffer + BUFFER["data"]), (fill - 1).to(I32), b.size(buffer), stream
            )

    def phase(number: Value, _: list[Value]) -> None:
        entry, small = record + 8 * HEADER + number * (8 * PHASE), functools.partial(b.const, I32)
        kernel = b.find(b.at(entry), b.missing)
        shape = [n for word in (8, 16) for n in (b.at(entry + word).to(I32), small(1), small(1))]
        drive("cuLaunchKernel", kernel, *shape, small(0), stream, parameters, b.word(0))

    b.loop(b.word(0), b.operands, lambda k, _: give(k + 1, b.at(b.args + k * 8)))
    b.loop(b.word(0), b.results, result)
    b.loop(b.word(0), phases, phase)
    b.bump(b.table)
    b.finish()
    return str(b.module)


def _failure(b: Code, function: str, status: Value) -> Value:
    """The address of a message with the driver's name for a status."""
    name, message = b.stack(1), b.stack(_MESSAGE_WORDS)
    known = b.call("cuGetErrorName", I32, 1, status, name).eq(0)
    pattern = b.text(f"{function} failed with %s (%d)")
    words = known.select(b.at(name), b.string("an unknown error"))
    b.module.definitions["snprintf"] = "declare i32 @snprintf(i64, i64, i64, ...)"
    arguments = f"{message}, i64 {8 * _MESSAGE_WORDS}, {pattern}, {words}, {status}"
    b.assign(f"call i32 (i64, i64, i64, ...) @snprintf({arguments})")
    return message
