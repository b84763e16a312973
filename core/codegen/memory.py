"""Loads and stores of vectors whose lanes lie at any offsets.

No instruction touches memory outside its buffer: a load that a guard may have put out of range is masked
or redirected, and so are the idle lanes of a tail.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from autotune.core.codegen import arithmetic, shuffles
from autotune.core.codegen.builder import Builder, Value, join
from autotune.core.codegen.indices import materialise, narrowest, separate
from autotune.core.codegen.loops import Load, Store, lane_of, width
from autotune.core.ir import index as ix
from autotune.core.ir.expr import Buffer, Expr
from autotune.core.ir.types import DType


def stored_type(dtype: DType) -> DType:
    return DType.U8 if dtype is DType.BOOL else DType.U16 if dtype.is_half else dtype


def _decode(raw: Value, dtype: DType) -> Value:
    return raw.ne(0) if dtype is DType.BOOL else arithmetic.from_bits(raw, dtype) if dtype.is_half else raw


def _encode(value: Value, dtype: DType) -> Value:
    if dtype is DType.BOOL:
        return value.to(DType.U8)
    return arithmetic.to_bits(value, dtype) if dtype.is_half else value


class Row(NamedTuple):
    """A buffer, from a scalar index on."""

    buffer: Buffer
    start: Expr

    def holds(self, first: int, last: int) -> bool:
        return self.start.lo + first >= 0 and self.start.hi + last < self.buffer.size


def _stride(offsets: Sequence[int]) -> int | None:
    step = offsets[1] - offsets[0] if len(offsets) > 1 else 1
    return step if all(offset == offsets[0] + k * step for k, offset in enumerate(offsets)) else None


class Memory:
    """The memory operations of one block. `loads` lists its loads, so that neighbours can share work."""

    def __init__(
        self, builder: Builder, values: dict[Expr, Value], pointers: dict[Buffer, str], loads: Sequence[Load]
    ) -> None:
        self.builder, self.values, self.pointers = builder, values, pointers
        self._addresses: dict[Row, str] = {}
        self._windows: dict[tuple[Row, int, int], Value] = {}
        self._turned: dict[tuple[Row, int, int], Value] = {}
        self._columns: dict[tuple[Row, int | None], set[int]] = defaultdict(set)
        for load in loads:
            start, offsets, rest = separate(load.offset)
            if not rest.free:
                self._columns[Row(load.buffer, start), _stride(offsets)].add(offsets[0])

    def read(self, buffer: Buffer, index: Expr) -> Value:
        start, offsets, rest = separate(index)
        row, lanes = Row(buffer, start), width(lane_of(index))
        if rest.free:
            raw = self._gather(buffer, index)
        elif lanes == 1:
            raw = self._element(row, offsets[0])
        elif _stride(offsets) == 1:
            raw = self._window(row, offsets[0], lanes, range(len(offsets)))
        else:
            raw = self._spread_out(row, offsets, lanes)
        return _decode(raw, buffer.dtype)

    def _native(self, buffer: Buffer, lanes: int) -> int:
        return min(lanes, self.builder.target.vector_bytes // max(2, buffer.dtype.size))

    def _start(self, row: Row) -> Value:
        return materialise(self.builder, self.values, row.start, DType.I64)

    def _address(self, row: Row, offset: int) -> str:
        dtype = stored_type(row.buffer.dtype)
        if row not in self._addresses:
            self._addresses[row] = self.builder.offset(self.pointers[row.buffer], dtype, self._start(row))
        return self.builder.offset(self._addresses[row], dtype, offset) if offset else self._addresses[row]

    def _element(self, row: Row, offset: int) -> Value:
        dtype = stored_type(row.buffer.dtype)
        if row.holds(offset, offset):
            return self.builder.load(self._address(row, offset), dtype)
        place = (self._start(row) + offset).intrinsic("umin", row.buffer.size - 1)
        return self.builder.load(self.builder.offset(self.pointers[row.buffer], dtype, place), dtype)

    def _window(self, row: Row, first: int, lanes: int, needed: Sequence[int]) -> Value:
        """Consecutive elements, of which those at the positions `needed` matter."""
        builder, dtype, key = self.builder, stored_type(row.buffer.dtype), (row, first, lanes)
        if row.holds(first, first + lanes - 1) and (len(needed) == lanes or row.buffer.space == "in"):
            if key not in self._windows:
                self._windows[key] = builder.load(self._address(row, first), dtype, lanes)
            return self._windows[key]
        terms, offset = ix.parts(row.start)
        if len(needed) == lanes and math.gcd(offset + first, row.buffer.size, *terms.values()) % lanes == 0:
            # Then all the lanes are inside the buffer, or none is.
            place = (self._start(row) + first).intrinsic("umin", row.buffer.size - lanes)
            return builder.load(builder.offset(self.pointers[row.buffer], dtype, place), dtype, lanes)
        mask = builder.vector(DType.BOOL, [k in needed for k in range(lanes)])
        if not row.holds(first + min(needed), first + max(needed)):
            wide = (
                DType.U32 if row.buffer.size + row.start.hi - row.start.lo + abs(first) < 2**30 else DType.U64
            )
            places = self._start(row).to(wide) + builder.vector(wide, range(first, first + lanes))
            mask = mask & (places < row.buffer.size)
        idle = builder.const(dtype, 1, lanes)  # Not 0, which takes the slow way through some maths.
        where = f"ptr align {dtype.size} {self._address(row, first)}"
        return builder.call(f"llvm.masked.load.{idle.suffix}.p0", dtype, lanes, where, mask, idle)

    def _spread_out(self, row: Row, offsets: list[int], lanes: int) -> Value:
        native, step = self._native(row.buffer, lanes), _stride(offsets)
        chunks = [offsets[k : k + native] for k in range(0, lanes, native)]
        if step is not None and step > 5 and (turned := self._turn(row, offsets, lanes, step)):
            return turned
        idle = self.builder.undefined(stored_type(row.buffer.dtype), native)
        return join([self._pick(row, chunk, native) if chunk else idle for chunk in chunks])

    def _pick(self, row: Row, offsets: list[int], lanes: int) -> Value:
        """One native vector, shuffled out of the few windows that hold it, or else put together by lanes."""
        needed: dict[int, list[int]] = defaultdict(list)
        for offset in offsets:
            needed[offset // lanes].append(offset % lanes)
        if len(needed) > max(2, len(offsets) * 5 // 8) or lanes == 1:
            elements = [self._element(row, offset) for offset in offsets]
            return join(elements + elements[-1:] * (lanes - len(offsets)))
        windows = {k: self._window(row, k * lanes, lanes, some) for k, some in needed.items()}
        return shuffles.pick(windows, offsets, lanes)

    def _turn(self, row: Row, offsets: list[int], lanes: int, step: int) -> Value | None:
        """A column of a block whose neighbouring columns are loaded too: the block is transposed once."""
        first, native, columns = offsets[0], self._native(row.buffer, lanes), self._columns[row, step]
        if (row, first, step) not in self._turned:
            left = first
            while left - 1 in columns:
                left -= 1
            size = native
            while size > 1:  # Runs of columns are cut into blocks of falling powers of two.
                whole = columns.issuperset(range(left, left + size))
                if whole and first < left + size:
                    break
                left, size = (left + size, size) if whole else (left, size // 2)
            if size == 1:
                return None
            starts = [offset - first + left for offset in offsets]
            rows = [self._window(row, start, size, range(size)) for start in starts]
            rows += rows[-1:] * (lanes - len(rows))
            blocks = [shuffles.transpose(rows[k : k + native]) for k in range(0, lanes, native)]
            for k, column in enumerate(zip(*blocks, strict=True)):
                self._turned[row, left + k, step] = join(column)
        return self._turned[row, first, step]

    def _gather(self, buffer: Buffer, index: Expr) -> Value:
        builder, dtype, lane = self.builder, stored_type(buffer.dtype), lane_of(index)
        places = materialise(builder, self.values, index, narrowest(index))
        assert lane
        if index.lo < 0 or index.hi >= buffer.size or lane.extent < places.lanes:
            places = places.intrinsic("smax", 0).intrinsic("smin", min(buffer.size - 1, max(index.hi, 0)))
        addresses = [builder.offset(self.pointers[buffer], dtype, places.lane(k)) for k in range(lane.extent)]
        elements = [builder.load(address, dtype) for address in addresses]
        return join(elements + elements[-1:] * (places.lanes - lane.extent))

    def write(self, stores: Sequence[Store], stream: bool = False) -> None:
        """Stores that between them fill a stretch of memory are interleaved and written whole."""
        families: dict[tuple[Row, int, int], dict[int, Value]] = defaultdict(dict)
        for buffer, index, value in stores:
            start, offsets, _ = separate(index)
            raw = _encode(self.values[value], buffer.dtype).spread(width(lane_of(index)))
            families[Row(buffer, start), _stride(offsets) or 0, len(offsets)][offsets[0]] = raw
        for (row, step, count), columns in families.items():
            past = stream and row.buffer.space == "out"
            while columns:
                first = min(columns)
                if step > 0 and all(first + k in columns for k in range(step)):
                    self._write_run(row, first, [columns.pop(first + k) for k in range(step)], count, past)
                    continue
                column = columns.pop(first)
                for k in range(count):
                    self.builder.store(self._address(row, first + k * step), column.lane(k))
        self._windows.clear()

    def _write_run(self, row: Row, first: int, columns: list[Value], count: int, stream: bool) -> None:
        builder, left = self.builder, count * len(columns)
        native = self._native(row.buffer, columns[0].lanes)
        for vector in columns if len(columns) == 1 else shuffles.interleave(columns, native):
            address = self._address(row, first)
            if left >= vector.lanes:
                self._write_vector(address, vector, stream)
            elif left > 0:
                mask = builder.vector(DType.BOOL, [k < left for k in range(vector.lanes)])
                where = f"ptr align {vector.dtype.size} {address}"
                builder.do(
                    builder.call_text(f"llvm.masked.store.{vector.suffix}.p0", "void", vector, where, mask)
                )
            first, left = first + vector.lanes, left - vector.lanes

    def _write_vector(self, address: str, vector: Value, stream: bool) -> None:
        builder, unit = self.builder, self.builder.target.vector_bytes
        if not stream or vector.lanes * vector.dtype.size < unit:
            return builder.store(address, vector)
        straddles = (builder.emit(DType.I64, 1, f"ptrtoint ptr {address} to i64") & (unit - 1)).ne(0)
        with builder.when(~straddles):
            builder.do(f"store {vector}, ptr {address}, align {unit}, !nontemporal !{{i32 1}}")
        with builder.when(straddles, rare=True):
            builder.store(address, vector)
