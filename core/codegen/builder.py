"""Writing LLVM IR as text, with typed values that take Python's operators.

Text, because building `llvmlite.ir` objects and printing them would take longer than compiling the result.
A value of one lane is a scalar. Operators spread scalars and Python numbers over the other side's lanes.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from autotune.core.codegen.target import Target
from autotune.core.ir.types import DType

_FLOATS = {DType.F16: "half", DType.F32: "float", DType.F64: "double"}
_ELEMENTS = {dtype: _FLOATS.get(dtype, f"i{dtype.bits}") for dtype in DType}


def type_name(dtype: DType, lanes: int = 1) -> str:
    return _ELEMENTS[dtype] if lanes == 1 else f"<{lanes} x {_ELEMENTS[dtype]}>"


def literal(dtype: DType, number: float) -> str:
    if dtype.is_float:
        with np.errstate(over="ignore"):
            rounded = float(dtype.numpy.type(number))
        return "0x" + struct.pack(">d", rounded).hex()
    half = 1 << (dtype.bits - 1)
    return str((int(number) + half) % (2 * half) - half)


def _operator(floats: str, signed: str, unsigned: str = "", swap: bool = False) -> Callable[..., Value]:
    codes = {"f": floats, "i": signed, "u": unsigned or signed, "b": unsigned or signed}

    def method(self: Value, other: Value | float) -> Value:
        a, b = self.builder.unify(other, self) if swap else self.builder.unify(self, other)
        code = codes[a.dtype.kind]
        return a.builder.emit(DType.BOOL if "cmp" in code else a.dtype, a.lanes, f"{code} {a}, {b.ref}")

    return method


class Value:
    """A scalar or a vector in the function being built. It prints as a typed LLVM operand."""

    __slots__ = ("bound", "builder", "dtype", "lanes", "ref")

    def __init__(self, builder: Builder, dtype: DType, lanes: int, ref: str) -> None:
        self.builder, self.dtype, self.lanes, self.ref = builder, dtype, lanes, ref
        self.bound = math.inf

    def within(self, bound: float) -> Value:
        """Note that no lane is larger in size than `bound`, which lets maths functions skip steps."""
        self.bound = bound
        return self

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __rsub__ = _operator("fsub", "sub", swap=True)
    __truediv__ = _operator("fdiv", "sdiv", "udiv")
    __rtruediv__ = _operator("fdiv", "sdiv", "udiv", swap=True)
    __mod__ = _operator("frem", "srem", "urem")
    __and__ = __rand__ = _operator("", "and")
    __or__ = __ror__ = _operator("", "or")
    __xor__ = __rxor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    eq = _operator("fcmp oeq", "icmp eq")
    ne = _operator("fcmp une", "icmp ne")

    def __neg__(self) -> Value:
        return self.builder.emit(self.dtype, self.lanes, f"fneg {self}") if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.dtype.is_float else (self < 0).select(-self, self)

    @property
    def number(self) -> int | None:
        """The integer in every lane, if this is such a constant."""
        text = self.ref.removesuffix(")").rpartition(" ")[2]
        return int(text) if self.ref[0] != "<" and text.lstrip("-").isdigit() else None

    def like(self, number: float) -> Value:
        """A constant of this value's type."""
        return self.builder.const(self.dtype, number, self.lanes)

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """Call `llvm.<name>`, whose operands and result all have one type."""
        args = self.builder.unify(self, *others)
        return self.builder.call(f"llvm.{name}.{args[0].suffix}", args[0].dtype, args[0].lanes, *args)

    @property
    def suffix(self) -> str:
        """This type as it is spelled in the name of an overloaded intrinsic."""
        return f"v{self.lanes}" * (self.lanes > 1) + f"{'f' if self.dtype.is_float else 'i'}{self.dtype.bits}"

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        """`self * factor + addend`, rounded once on every target that `has_fma`."""
        return self.intrinsic("fmuladd", factor, addend)

    def select(self, chosen: Value | float, otherwise: Value | float) -> Value:
        a, b = self.builder.unify(chosen, otherwise, lanes=self.lanes)
        return self.builder.emit(a.dtype, a.lanes, f"select {self.spread(a.lanes)}, {a}, {b}")

    def any(self) -> Value:
        """Whether any lane of a boolean value is set."""
        if self.lanes == 1:
            return self
        return self.builder.call(f"llvm.vector.reduce.or.{self.suffix}", DType.BOOL, 1, self)

    def bitcast(self, dtype: DType) -> Value:
        if _ELEMENTS[dtype] == _ELEMENTS[self.dtype]:
            return Value(self.builder, dtype, self.lanes, self.ref)
        return self._cast("bitcast", dtype)

    def to(self, dtype: DType) -> Value:
        """Convert as C does; a float that is out of an integer type's range gives poison."""
        source = self.dtype
        if source.is_float != dtype.is_float:
            sign = "s" if "i" in (source.kind, dtype.kind) else "u"
            return self._cast(f"fpto{sign}i" if source.is_float else f"{sign}itofp", dtype)
        if source.bits == dtype.bits:
            return self.bitcast(dtype)
        if source.bits > dtype.bits:
            return self._cast("fptrunc" if source.is_float else "trunc", dtype)
        return self._cast({"f": "fpext", "i": "sext"}.get(source.kind, "zext"), dtype)

    def _cast(self, code: str, dtype: DType) -> Value:
        return self.builder.emit(dtype, self.lanes, f"{code} {self} to {type_name(dtype, self.lanes)}")

    def spread(self, lanes: int) -> Value:
        """This scalar in every one of `lanes` lanes; a vector is left as it is."""
        if self.lanes == lanes:
            return self
        if not self.ref.startswith("%"):
            return Value(self.builder, self.dtype, lanes, f"splat ({self})")
        return self.builder.undefined(self.dtype, lanes).insert(0, self).shuffle([0] * lanes)

    def insert(self, lane: int, scalar: Value) -> Value:
        return self.builder.emit(self.dtype, self.lanes, f"insertelement {self}, {scalar}, i32 {lane}")

    def lane(self, lane: int) -> Value:
        if self.lanes == 1:
            return self
        return self.builder.emit(self.dtype, 1, f"extractelement {self}, i32 {lane}")

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Lanes picked from this vector followed by `other`; -1 picks one that does not matter."""
        if len(picks) == 1:
            return self.lane(picks[0])
        if other is None and list(picks) == list(range(self.lanes)):
            return self
        mask = ", ".join(f"i32 {pick}" if pick >= 0 else "i32 undef" for pick in picks)
        second = other or f"{self.type} undef"
        text = f"shufflevector {self}, {second}, <{len(picks)} x i32> <{mask}>"
        return self.builder.emit(self.dtype, len(picks), text)

    def split(self, lanes: int) -> list[Value]:
        """Consecutive pieces of at most `lanes` lanes."""
        step = min(lanes, self.lanes)
        return [self.shuffle(range(start, start + step)) for start in range(0, self.lanes, step)]


def join(parts: Sequence[Value]) -> Value:
    """Concatenate equally wide values, a power of two of them."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].lanes == 1:
        whole = parts[0].builder.undefined(parts[0].dtype, len(parts))
        for lane, part in enumerate(parts):
            whole = whole.insert(lane, part)
        return whole
    left, right = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return left.shuffle(range(2 * left.lanes), right)


class Module:
    """The functions, declarations and constants of one object file."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.definitions: dict[str, str] = {}

    def table(self, name: str, dtype: DType, numbers: Sequence[float]) -> str:
        """Define a constant array, and return a pointer to it."""
        items = ", ".join(f"{_ELEMENTS[dtype]} {literal(dtype, number)}" for number in numbers)
        array = f"[{len(numbers)} x {_ELEMENTS[dtype]}]"
        self.definitions[name] = f"@{name} = private unnamed_addr constant {array} [{items}], align 64"
        return f"@{name}"

    def __str__(self) -> str:
        bits = self.target.vector_bytes * 8
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        return "\n".join([*self.definitions.values(), f"attributes #0 = {{ nounwind {widths} }}", ""])


class Builder:
    """Appends instructions to one function. Pointers are plain operand names such as `%p` or `@table`."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.target = module.target
        self.lines = ["entry:"]
        self.block = "entry"
        self._count = 0

    def name(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def assign(self, instruction: str) -> str:
        ref = self.name()
        self.lines.append(f"  {ref} = {instruction}")
        return ref

    def emit(self, dtype: DType, lanes: int, instruction: str) -> Value:
        return Value(self, dtype, lanes, self.assign(instruction))

    def define(self, name: str, parameters: str, result: str = "void", options: str = "") -> None:
        """Add what was built to the module as the function `name`."""
        body = "\n".join(self.lines)
        self.module.definitions[name] = f"define {result} @{name}({parameters}) {options}#0 {{\n{body}\n}}"

    def const(self, dtype: DType, number: float, lanes: int = 1) -> Value:
        return Value(self, dtype, 1, literal(dtype, number)).spread(lanes)

    def vector(self, dtype: DType, numbers: Sequence[float]) -> Value:
        if len(numbers) == 1:
            return self.const(dtype, numbers[0])
        items = ", ".join(f"{_ELEMENTS[dtype]} {literal(dtype, number)}" for number in numbers)
        return Value(self, dtype, len(numbers), f"<{items}>")

    def undefined(self, dtype: DType, lanes: int) -> Value:
        return Value(self, dtype, lanes, "undef")

    def unify(self, *operands: Value | float, lanes: int = 1) -> list[Value]:
        """The operands with one type: that of the first value among them, as wide as the widest."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        lanes = max(lanes, *(value.lanes for value in values))
        dtype = values[0].dtype
        return [x.spread(lanes) if isinstance(x, Value) else self.const(dtype, x, lanes) for x in operands]

    def call_text(self, name: str, result: str, *args: Value | str) -> str:
        """Declare an intrinsic or external function and spell a call. A string is a typed operand."""
        types = ", ".join(arg.type if isinstance(arg, Value) else arg.split(" ")[0] for arg in args)
        self.module.definitions.setdefault(name, f"declare {result} @{name}({types})")
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def call(self, name: str, dtype: DType, lanes: int, *args: Value | str) -> Value:
        return self.emit(dtype, lanes, self.call_text(name, type_name(dtype, lanes), *args))

    def outlined(self, name: str, body: Callable[..., Value], *args: Value) -> Value:
        """`body(*args)` as a call to a function defined once, whose result is like its first argument."""
        first = args[0]
        name = f"{name}.{first.suffix}"
        if name not in self.module.definitions:
            inner = Builder(self.module)
            parameters = [Value(inner, arg.dtype, arg.lanes, f"%a{k}") for k, arg in enumerate(args)]
            inner.do(f"ret {body(*parameters)}")
            inner.define(name, ", ".join(map(str, parameters)), f"internal fastcc {first.type}", "noinline ")
        text = f"call fastcc {first.type} @{name}({', '.join(map(str, args))})"
        return self.emit(first.dtype, first.lanes, text)

    def offset(self, pointer: str, dtype: DType, index: Value | int) -> str:
        """The address of element `index`, which need not lie inside the array."""
        place = f"i64 {index}" if isinstance(index, int) else index
        return self.assign(f"getelementptr {_ELEMENTS[dtype]}, ptr {pointer}, {place}")

    def load(self, pointer: str, dtype: DType, lanes: int = 1) -> Value:
        return self.emit(dtype, lanes, f"load {type_name(dtype, lanes)}, ptr {pointer}, align {dtype.size}")

    def store(self, pointer: str, value: Value) -> None:
        self.do(f"store {value}, ptr {pointer}, align {value.dtype.size}")

    def enter(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    @contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        """Run the enclosed instructions only if the scalar `condition` holds."""
        then, after = self.name("then"), self.name("after")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
        self.do(f"br {condition}, label %{then}, label %{after}{weights}")
        self.enter(then)
        yield
        self.do(f"br label %{after}")
        self.enter(after)

    def rarely(self, condition: Value, instead: Callable[[], Value], usual: Value) -> Value:
        """`usual`, or what `instead` builds if any lane of `condition` is set."""
        taken, before = condition.any(), self.block
        with self.when(taken, rare=True):
            other, end = instead(), self.block
        return self.phi((usual, before), (other, end))

    def phi(self, *arrivals: tuple[Value, str]) -> Value:
        first = arrivals[0][0]
        pairs = ", ".join(f"[{value.ref}, %{block}]" for value, block in arrivals)
        return self.emit(first.dtype, first.lanes, f"phi {first.type} {pairs}")

    def loop(
        self,
        start: Value,
        stop: Value,
        body: Callable[[Value, list[Value]], Sequence[Value] | None],
        carried: Sequence[Value] = (),
        step: int = 1,
    ) -> list[Value]:
        """Run `carried = body(index, carried)` over range(start, stop, step); give the last values."""
        head, after = self.name("loop"), self.name("after")
        enters, before = start < stop, self.block
        self.do(f"br {enters}, label %{head}, label %{after}")
        self.enter(head)
        initial = [start, *carried]
        current = [Value(self, value.dtype, value.lanes, self.name()) for value in initial]
        position = len(self.lines)
        results = list(body(current[0], current[1:]) or ())
        following = self.emit(start.dtype, 1, f"add nsw {current[0]}, {step}")
        self.do(f"br {following < stop}, label %{head}, label %{after}")
        end = self.block
        self.lines[position:position] = [
            f"  {now.ref} = phi {now.type} [{first.ref}, %{before}], [{later.ref}, %{end}]"
            for now, first, later in zip(current, initial, [following, *results], strict=True)
        ]
        self.enter(after)
        return [self.phi((first, before), (last, end)) for first, last in zip(carried, results, strict=True)]
