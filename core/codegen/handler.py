"""What the FFI handlers for CPUs and GPUs share: XLA's structs, and the table of loaded kernels.

A call's last result is its workspace. Kernels are found by id in a table that `runtime.launch` fills.
"""

from __future__ import annotations

from collections.abc import Callable

from autotune.core.codegen.builder import Builder, Module, Value
from autotune.core.ir.types import DType

I64, I32 = DType.I64, DType.I32
SYMBOL, TABLE = "launch", "autotune_kernels"
SLOTS = 4096  # The table is a count of launches and then this many (id, address) pairs.
FFI_VERSION = (0, 3)

# Byte offsets in the structs of xla/ffi/api/c_api.h.
LAYOUT = {
    "XLA_FFI_CallFrame": {
        "extension_start": 8, "api": 16, "ctx": 24, "stage": 32,
        "args.size": 56, "args.args": 72, "rets.size": 96, "rets.rets": 112, "attrs.attrs": 160,
    },
    "XLA_FFI_Buffer": {"dtype": 16, "data": 24, "rank": 32, "dims": 40},
    "XLA_FFI_Api": {
        "XLA_FFI_Error_Create": 48, "XLA_FFI_Error_Destroy": 64, "XLA_FFI_Stream_Get": 80,
        "XLA_FFI_ThreadPool_Schedule": 136,
    },
    "XLA_FFI_Metadata_Extension": {"extension_base.type": 8, "metadata": 24},
    "XLA_FFI_Metadata": {"api_version.major_version": 24, "api_version.minor_version": 28, "traits": 32},
    "XLA_FFI_Array": {"data": 16},
    "XLA_FFI_Stream_Get_Args": {"ctx": 16, "stream": 24},
}  # fmt: skip
FRAME, BUFFER, API, _EXTENSION, _METADATA, ARRAY, STREAM = LAYOUT.values()
_EXECUTE, _METADATA_EXTENSION, _NOT_FOUND = 3, 1, 5

# XLA_FFI_DataType numbers, by the size of an element.
_SIZES = {1: (1, 2, 6), 2: (3, 7, 10, 16), 4: (4, 8, 11), 8: (5, 9, 12)}


class Code(Builder):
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

    def address(self, pointer: str) -> Value:
        return self.emit(I64, 1, f"ptrtoint ptr {pointer} to i64")

    def stack(self, words: int) -> Value:
        name = self.name("%stack")
        self.lines[0] += f"\n  {name} = alloca i64, i64 {words}"
        return self.address(name)

    def string(self, text: str) -> Value:
        return self.address(self.module.table(self.name("string"), DType.U8, [*text.encode(), 0]))

    def text(self, message: str) -> Value:
        return self.string(f"autotune: {message}")

    def record(self, *words: Value | int) -> Value:
        """An argument struct on the stack: its size, no extension, then these words."""
        start = self.stack(len(words) + 2)
        for k, word in enumerate((8 * len(words) + 16, 0, *words)):
            self.put(start + 8 * k, word if isinstance(word, Value) else self.word(word))
        return start

    def leave(self, condition: Value, result: Callable[[], Value]) -> None:
        with self.when(condition, rare=True):
            self.do(f"ret {result()}")
            self.enter(self.name("unreached"))


class Handler(Code):
    """A handler's function, from the point where it is known to be called to execute."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        module.definitions[TABLE] = f"@{TABLE} = external global i64"
        self.frame = frame = Value(self, I64, 1, "%frame")
        extension, self.api = self.at(frame + FRAME["extension_start"]), self.at(frame + FRAME["api"])

        def describe() -> Value:
            metadata = self.at(extension + _EXTENSION["metadata"])
            for field, number in zip(_METADATA.values(), (*FFI_VERSION, 0), strict=True):
                self.put(metadata + field, self.const(I32, number))
            return self.word(0)

        with self.when(extension.ne(0)):
            self.leave(
                self.at(extension + _EXTENSION["extension_base.type"], I32).eq(_METADATA_EXTENSION), describe
            )
        self.leave(self.at(frame + FRAME["stage"], I32).ne(_EXECUTE), lambda: self.word(0))
        self.operands, self.args = self.at(frame + FRAME["args.size"]), self.at(frame + FRAME["args.args"])
        self.results, self.rets = self.at(frame + FRAME["rets.size"]), self.at(frame + FRAME["rets.rets"])
        self.table = self.address(f"@{TABLE}")

    def error(self, code: int, message: Value) -> Value:
        return self.invoke(self.at(self.api + API["XLA_FFI_Error_Create"]), self.record(message, code))

    def missing(self) -> Value:
        return self.error(_NOT_FOUND, self.text("this program's kernels are not loaded in this process"))

    def find(self, wanted: Value, missing: Callable[[], Value]) -> Value:
        """The kernel with this id. If there is none, the handler returns what `missing` gives."""
        kernel = self.stack(1)

        def probe(turn: Value) -> Value:
            slot = self.table + 8 + ((wanted + turn) & (SLOTS - 1)) * 16
            found = self.emit(I64, 1, f"load atomic i64, ptr {self.pointer(slot)} acquire, align 8")
            self.leave(found.eq(0), missing)
            self.put(kernel, self.at(slot + 8))
            return found.ne(wanted)

        self.repeat(probe)
        return self.at(kernel)

    def size(self, buffer: Value) -> Value:
        """A buffer's bytes."""
        sizes = {number: size for size, numbers in _SIZES.items() for number in numbers}
        table = self.module.table("sizes", I64, [sizes.get(number, 0) for number in range(max(sizes) + 1)])
        each = self.load(self.offset(table, I64, self.at(buffer + BUFFER["dtype"], I32)), I64)
        rank, dims = self.at(buffer + BUFFER["rank"]), self.at(buffer + BUFFER["dims"])
        return self.loop(self.word(0), rank, lambda k, held: [held[0] * self.at(dims + k * 8)], [each])[0]

    def finish(self) -> None:
        self.do("ret i64 0")
        self.define(SYMBOL, "i64 %frame", "i64")
