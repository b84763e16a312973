"""The FFI handler for CPUs, which runs any group's kernels on XLA's thread pool.

Its first operand is the launch record, 64-bit words that hold no address:

    cores, phases, scratch offset, scratch bytes for each core, least bytes for huge pages,
    fill byte + 1 (or 0),
    then for each phase: kernel id, tiles, and MAX_TILED tile sizes.

Each thread starts on a range of tiles of its own and then helps with the others', so the caller can finish
alone and waits only for tiles that are being worked on. Helpers may start after the call has returned,
which is why their shared state is on the heap, with a reference count.
"""

from __future__ import annotations

from autotune.core.codegen.builder import Module, Value
from autotune.core.codegen.handler import API, BUFFER, FRAME, Code, Handler
from autotune.core.codegen.target import Target
from autotune.core.ir.types import DType

I64, I32 = DType.I64, DType.I32
MAX_TILED = 6
HEADER, PHASE = 6, 2 + MAX_TILED
_EXHAUSTED = 8
_HUGE_PAGE, _MADV_HUGEPAGE = 1 << 21, 14
_LINE = 8  # Words in a cache line; counters that threads contend for get one each.
_SPINS = 2000

# The shared state, in words: these, the record, the buffers' addresses, then for each phase a line for
# the count of finished tiles and a line for each thread's counter.
_REFERENCES, _ARRIVALS, _BUFFERS, _COUNTERS, _RECORD = 0, 1, 2, 3, _LINE


def launcher(target: Target) -> str:
    module = Module(target)
    _work(Code(module))
    _help(Code(module))
    _handler(Handler(module))
    return str(module)


def _work(b: Code) -> None:
    """Go through the phases as thread `me`, and drop a reference."""
    state, me = Value(b, I64, 1, "%state"), Value(b, I64, 1, "%me")
    record, buffers, counters = state + 8 * _RECORD, b.at(state + 8 * _BUFFERS), b.at(state + 8 * _COUNTERS)
    cores, phases = b.at(record), b.at(record + 8)
    scratch = b.at(buffers) + b.at(record + 16) + me * b.at(record + 24)

    def phase(number: Value, _: list[Value]) -> None:
        entry = record + 8 * HEADER + number * (8 * PHASE)
        kernel, tiles, finished = b.at(entry), b.at(entry + 8), counters + number * (cores + 1) * (8 * _LINE)

        def drain(turn: Value, _: list[Value]) -> None:
            owner = (me + turn) % cores
            first, stop = ((tiles * k + cores - 1) / cores for k in (owner, owner + 1))

            def take(_: Value) -> Value:
                tile = first + b.bump(finished + (owner + 1) * (8 * _LINE))
                with b.when(tile < stop):
                    b.invoke(kernel, buffers, scratch, tile, entry + 16)
                    b.bump(finished)
                return tile + 1 < stop

            b.repeat(take)

        def wait(turn: Value) -> Value:
            with b.when(turn > _SPINS):
                b.call("sched_yield", I32, 1)
            pause = ("llvm.x86.sse2.pause",) if b.target.is_x86 else ("llvm.aarch64.hint", "i32 1")
            b.do(b.call_text(pause[0], "void", *pause[1:]))
            return b.emit(I64, 1, f"load atomic i64, ptr {b.pointer(finished)} acquire, align 8") < tiles

        b.loop(b.word(0), cores, drain)
        with b.when(me.eq(0) | (number + 1 < phases)):
            b.repeat(wait)

    b.loop(b.word(0), phases, phase)
    with b.when(b.bump(state + 8 * _REFERENCES, -1).eq(1)):
        b.do(b.call_text("free", "void", f"ptr {b.pointer(state)}"))
    b.do("ret void")
    b.define("work", "i64 %state, i64 %me", "internal void", "noinline ")


def _help(b: Code) -> None:
    state = Value(b, I64, 1, "%state")
    b.do(f"call void @work({state}, {b.bump(state + 8 * _ARRIVALS) + 1})")
    b.do("ret void")
    b.define("help", "i64 %state", "internal void")


def _handler(b: Handler) -> None:
    operands, args, results, rets = b.operands, b.args, b.results, b.rets
    given = b.at(b.at(args) + BUFFER["data"])
    cores, phases, huge, fill = (b.at(given + 8 * word) for word in (0, 1, 4, 5))
    words = HEADER + phases * PHASE
    total = _RECORD + words + operands + results + (phases * (cores + 1) + 1) * _LINE
    state = b.address(b.assign(b.call_text("calloc", "ptr", total, b.word(8))))
    b.leave(state.eq(0), lambda: b.error(_EXHAUSTED, b.text("out of memory")))
    record = state + 8 * _RECORD
    buffers = record + words * 8
    b.put(state + 8 * _REFERENCES, cores)
    b.put(state + 8 * _BUFFERS, buffers)
    b.put(state + 8 * _COUNTERS, (buffers + (operands + results) * 8 + 63) & -64)
    b.loop(b.word(0), words, lambda k, _: b.put(record + k * 8, b.at(given + k * 8)))
    b.loop(
        b.word(1), operands, lambda k, _: b.put(buffers + k * 8, b.at(b.at(args + k * 8) + BUFFER["data"]))
    )

    def result(k: Value, _: list[Value]) -> None:
        buffer = b.at(rets + k * 8)
        data, size = b.at(buffer + BUFFER["data"]), b.size(buffer)
        b.put(buffers + (k + 1).eq(results).select(0, operands + k) * 8, data)
        if "linux" in b.target.triple:  # Fresh memory faults in far faster as huge pages.
            with b.when(size >= huge):
                first, stop = data & -_HUGE_PAGE, (data + size + (_HUGE_PAGE - 1)) & -_HUGE_PAGE
                b.call("madvise", I32, 1, first, stop - first, b.const(I32, _MADV_HUGEPAGE))
        with b.when(fill.ne(0), rare=True):
            b.assign(b.call_text("memset", "ptr", f"ptr {b.pointer(data)}", (fill - 1).to(I32), size))

    b.loop(b.word(0), results, result)

    def resolve(number: Value, _: list[Value]) -> None:
        entry = record + 8 * HEADER + number * (8 * PHASE)
        b.put(entry, b.find(b.at(entry), missing))

    def missing() -> Value:
        b.do(b.call_text("free", "void", f"ptr {b.pointer(state)}"))
        return b.missing()

    b.loop(b.word(0), phases, resolve)
    b.bump(b.table)

    def summon(_: Value, __: list[Value]) -> None:
        task = b.record(b.at(b.frame + FRAME["ctx"]), b.address("@help"), state)
        refusal = b.invoke(b.at(b.api + API["XLA_FFI_ThreadPool_Schedule"]), task)
        with b.when(refusal.ne(0), rare=True):  # There is no pool, and the caller does the work.
            b.invoke(b.at(b.api + API["XLA_FFI_Error_Destroy"]), b.record(refusal))
            b.bump(state + 8 * _REFERENCES, -1)

    b.loop(b.word(1), cores, summon)
    b.do(f"call void @work({state}, i64 0)")
    b.finish()
