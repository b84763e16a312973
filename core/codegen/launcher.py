"""The one FFI handler, which runs any group's kernels on XLA's thread pool.

Its first operand is the launch record, 64-bit words that hold no address:

    cores, phases, scratch offset, scratch bytes for each core, least bytes for huge pages,
    fill byte + 1 (or 0),
    then for each phase: kernel id, tiles, and MAX_TILED tile sizes.

Kernels are found by id in a table that `runtime.launch` fills. The last result is the workspace. Each
thread starts on a range of tiles of its own and then helps with the others', so the caller can finish
alone and waits only for tiles that are being worked on. Helpers may start after the call has returned,
which is why their shared state is on the heap, with a reference count.
"""

from __future__ import annotations

from collections.abc import Callable

from autotune.core.codegen.builder import Builder, Module, Value
from autotune.core.codegen.target import Target
from autotune.core.ir.types import DType

I64, I32 = DType.I64, DType.I32
SYMBOL, TABLE = "launch", "autotune_kernels"
MAX_TILED = 6
HEADER, PHASE = 6, 2 + MAX_TILED
SLOTS = 4096  # The table is a count of launches and then this many (id, address) pairs.
FFI_VERSION = (0, 3)

# Byte offsets in the structs of xla/ffi/api/c_api.h.
LAYOUT = {
    "XLA_FFI_CallFrame": {
        "extension_start": 8, "api": 16, "ctx": 24, "stage": 32,
        "args.size": 56, "args.args": 72, "rets.size": 96, "rets.rets": 112,
    },
    "XLA_FFI_Buffer": {"dtype": 16, "data": 24, "rank": 32, "dims": 40},
    "XLA_FFI_Api": {
        "XLA_FFI_Error_Create": 48, "XLA_FFI_Error_Destroy": 64, "XLA_FFI_ThreadPool_Schedule": 136,
    },
    "XLA_FFI_Metadata_Extension": {"extension_base.type": 8, "metadata": 24},
    "XLA_FFI_Metadata": {"api_version.major_version": 24, "api_version.minor_version": 28, "traits": 32},
}  # fmt: skip
_FRAME, _BUFFER, _API, _EXTENSION, _METADATA = LAYOUT.values()
_EXECUTE, _METADATA_EXTENSION, _NOT_FOUND, _EXHAUSTED = 3, 1, 5, 8
_HUGE_PAGE, _MADV_HUGEPAGE = 1 << 21, 14
_LINE = 8  # Words in a cache line; counters that threads contend for get one each.
_SPINS = 2000

# The shared state, in words: these, the record, the buffers' addresses, then for each phase a line for
# the count of finished tiles and a line for each thread's counter.
_REFERENCES, _ARRIVALS, _BUFFERS, _COUNTERS, _RECORD = 0, 1, 2, 3, _LINE


class _Code(Builder):
    """Addresses are plain integers here."""

    def word(self, number: int) -> Value:
        return self.const(I64, number)

    def pointer(self, address: Value) -> str:
        return self.assign(f"inttoptr {address} to ptr")

    def at(self, address: Value, dtype: DType = I64) -> Value:
        return self.load(self.pointer(address), dtype)

    def put(self, address: Value, value: Value) -> None:
        self.store(self.pointer(address), value)

    def bump(self, address: Value, amount: Value | int = 1) -> Value:
        """Add atomically, and give the value before."""
        change = amount if isinstance(amount, Value) else self.word(amount)
        return self.emit(I64, 1, f"atomicrmw add ptr {self.pointer(address)}, {change} acq_rel")

    def invoke(self, function: Value, *args: Value) -> Value:
        return self.emit(I64, 1, f"call i64 {self.pointer(function)}({', '.join(map(str, args))})")

    def repeat(self, again: Callable[[Value], Value]) -> None:
        """Run `again(turn)` until it gives false."""
        head, after, before = self.name("repeat"), self.name("after"), self.block
        self.do(f"br label %{head}")
        self.enter(head)
        turn, position = Value(self, I64, 1, self.name()), len(self.lines)
        more, following = again(turn), turn + 1
        self.do(f"br {more}, label %{head}, label %{after}")
        self.lines.insert(
            position, f"  {turn.ref} = phi i64 [0, %{before}], [{following.ref}, %{self.block}]"
        )
        self.enter(after)

    def record(self, *words: Value | int) -> Value:
        """An argument struct on the stack: its size, no extension, then these words."""
        address = self.name("%record")
        self.lines[0] += f"\n  {address} = alloca i64, i64 {len(words) + 2}"
        start = self.emit(I64, 1, f"ptrtoint ptr {address} to i64")
        for k, word in enumerate((8 * len(words) + 16, 0, *words)):
            self.put(start + 8 * k, word if isinstance(word, Value) else self.word(word))
        return start

    def leave(self, condition: Value, result: Callable[[], Value]) -> None:
        with self.when(condition, rare=True):
            self.do(f"ret {result()}")
            self.enter(self.name("unreached"))


def launcher(target: Target) -> str:
    module = Module(target)
    module.definitions[TABLE] = f"@{TABLE} = external global i64"
    _work(_Code(module))
    _help(_Code(module))
    _handler(_Code(module))
    return str(module)


def _work(b: _Code) -> None:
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


def _help(b: _Code) -> None:
    state = Value(b, I64, 1, "%state")
    b.do(f"call void @work({state}, {b.bump(state + 8 * _ARRIVALS) + 1})")
    b.do("ret void")
    b.define("help", "i64 %state", "internal void")


def _handler(b: _Code) -> None:
    frame = Value(b, I64, 1, "%frame")
    extension, api = b.at(frame + _FRAME["extension_start"]), b.at(frame + _FRAME["api"])

    def describe() -> Value:
        metadata = b.at(extension + _EXTENSION["metadata"])
        for field, number in zip(_METADATA.values(), (*FFI_VERSION, 0), strict=True):
            b.put(metadata + field, b.const(I32, number))
        return b.word(0)

    def error(code: int, message: str) -> Value:
        text = b.module.table(b.name("message"), DType.U8, [*f"autotune: {message}".encode(), 0])
        return b.invoke(b.at(api + _API["XLA_FFI_Error_Create"]), b.record(_address(b, text), code))

    with b.when(extension.ne(0)):
        b.leave(b.at(extension + _EXTENSION["extension_base.type"], I32).eq(_METADATA_EXTENSION), describe)
    b.leave(b.at(frame + _FRAME["stage"], I32).ne(_EXECUTE), lambda: b.word(0))

    operands, args = b.at(frame + _FRAME["args.size"]), b.at(frame + _FRAME["args.args"])
    results, rets = b.at(frame + _FRAME["rets.size"]), b.at(frame + _FRAME["rets.rets"])
    given = b.at(b.at(args) + _BUFFER["data"])
    cores, phases, huge, fill = (b.at(given + 8 * word) for word in (0, 1, 4, 5))
    words = HEADER + phases * PHASE
    total = _RECORD + words + operands + results + (phases * (cores + 1) + 1) * _LINE
    state = _address(b, b.assign(b.call_text("calloc", "ptr", total, b.word(8))))
    b.leave(state.eq(0), lambda: error(_EXHAUSTED, "out of memory"))
    record = state + 8 * _RECORD
    buffers = record + words * 8
    b.put(state + 8 * _REFERENCES, cores)
    b.put(state + 8 * _BUFFERS, buffers)
    b.put(state + 8 * _COUNTERS, (buffers + (operands + results) * 8 + 63) & -64)
    b.loop(b.word(0), words, lambda k, _: b.put(record + k * 8, b.at(given + k * 8)))
    b.loop(
        b.word(1), operands, lambda k, _: b.put(buffers + k * 8, b.at(b.at(args + k * 8) + _BUFFER["data"]))
    )

    def result(k: Value, _: list[Value]) -> None:
        buffer = b.at(rets + k * 8)
        data, size = b.at(buffer + _BUFFER["data"]), _size(b, buffer)
        b.put(buffers + (k + 1).eq(results).select(0, operands + k) * 8, data)
        if "linux" in b.target.triple:  # Fresh memory faults in far faster as huge pages.
            with b.when(size >= huge):
                first, stop = data & -_HUGE_PAGE, (data + size + (_HUGE_PAGE - 1)) & -_HUGE_PAGE
                b.call("madvise", I32, 1, first, stop - first, b.const(I32, _MADV_HUGEPAGE))
        with b.when(fill.ne(0), rare=True):
            b.assign(b.call_text("memset", "ptr", f"ptr {b.pointer(data)}", (fill - 1).to(I32), size))

    b.loop(b.word(0), results, result)
    table = _address(b, f"@{TABLE}")

    def resolve(number: Value, _: list[Value]) -> None:
        entry = record + 8 * HEADER + number * (8 * PHASE)
        wanted = b.at(entry)

        def probe(turn: Value) -> Value:
            slot = table + 8 + ((wanted + turn) & (SLOTS - 1)) * 16
            found = b.emit(I64, 1, f"load atomic i64, ptr {b.pointer(slot)} acquire, align 8")
            b.leave(found.eq(0), missing)
            b.put(entry, b.at(slot + 8))
            return found.ne(wanted)

        b.repeat(probe)

    def missing() -> Value:
        b.do(b.call_text("free", "void", f"ptr {b.pointer(state)}"))
        return error(_NOT_FOUND, "this program's kernels are not loaded in this process")

    b.loop(b.word(0), phases, resolve)
    b.bump(table)

    def summon(_: Value, __: list[Value]) -> None:
        task = b.record(b.at(frame + _FRAME["ctx"]), _address(b, "@help"), state)
        refusal = b.invoke(b.at(api + _API["XLA_FFI_ThreadPool_Schedule"]), task)
        with b.when(refusal.ne(0), rare=True):  # There is no pool, and the caller does the work.
            b.invoke(b.at(api + _API["XLA_FFI_Error_Destroy"]), b.record(refusal))
            b.bump(state + 8 * _REFERENCES, -1)

    b.loop(b.word(1), cores, summon)
    b.do(f"call void @work({state}, i64 0)")
    b.do("ret i64 0")
    b.define(SYMBOL, "i64 %frame", "i64")


def _address(b: _Code, pointer: str) -> Value:
    return b.emit(I64, 1, f"ptrtoint ptr {pointer} to i64")


# XLA_FFI_DataType numbers, by the size of an element.
_SIZES = {1: (1, 2, 6), 2: (3, 7, 10, 16), 4: (4, 8, 11), 8: (5, 9, 12)}


def _size(b: _Code, buffer: Value) -> Value:
    """A buffer's bytes."""
    sizes = {number: size for size, numbers in _SIZES.items() for number in numbers}
    table = b.module.table("sizes", I64, [sizes.get(number, 0) for number in range(max(sizes) + 1)])
    each = b.load(b.offset(table, I64, b.at(buffer + _BUFFER["dtype"], I32)), I64)
    dims = b.at(buffer + _BUFFER["dims"])
    return b.loop(
        b.word(0), b.at(buffer + _BUFFER["rank"]), lambda k, held: [held[0] * b.at(dims + k * 8)], [each]
    )[0]
