"""The machine's arithmetic rate and copy bandwidth, and how much of each a group needs."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from autotune.core.codegen.builder import Builder, Module, Value
from autotune.core.codegen.target import host
from autotune.core.fusion.group import Group, Stage
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.expr import BINDERS
from autotune.core.ir.types import DType
from autotune.core.runtime.link import link
from autotune.manifests import roofline
from autotune.manifests.schema import GroupInfo

_TRIES = 4
_FEWEST_BYTES, _MOST_BYTES = 16 << 10, 64 << 20
_GAP = 512  # Floats between a copy's source and its target, so that they do not alias in the cache.
# A division or a square root is one instruction, and a product rides on its addition.
_INSTRUCTIONS = {"divide": 1, "sqrt": 1, "product": 0, "convert": 0, "maximum": 1, "minimum": 1}


def demands(group: Group) -> GroupInfo:
    """What one run of a group must at least compute and move."""
    return GroupInfo(
        name=group.name,
        repeats=group.repeats,
        flops=sum(_instructions(stage) * max(1, stage.type.dtype.size / 4) for stage in group.stages),
        bytes_moved=_moved(group),
    )


def measure_limits(groups: Sequence[Group], cores: int, seconds: float = 0.08) -> dict[str, float]:
    """The limits of so many cores, as `roofline` reads them.

    Copying is timed on the sizes of the groups that move most, for as many as fit in about `seconds`.
    """
    if not groups:
        return {}
    deadline, turn_seconds = time.monotonic() + seconds, seconds / 40
    with ThreadPoolExecutor(cores) as pool:

        def on_all_cores(loop: Callable[..., None], floats: int, turns: int, count: int = 0) -> float:
            """Turns a second, summed over the cores, in the best of a few tries."""
            arrays = list(pool.map(lambda _: np.ones(floats + 16, np.float32), range(cores)))
            times: list[float] = []
            while len(times) < (_TRIES if time.monotonic() < deadline else 1):
                start = time.perf_counter()
                list(pool.map(lambda array: loop(array.ctypes.data + 63 & -64, turns, count), arrays))
                times.append(time.perf_counter() - start)
            return cores * turns / min(times)

        turns = round(turn_seconds * 1e10 / _chains())
        machine = {roofline.ARITHMETIC: on_all_cores(_native(_spin), 64, turns) * _chains() * _lanes() / 1e9}
        timed: list[int] = []
        for group in sorted(groups, key=lambda group: -group.repeats * _moved(group)):
            size = min(max(_moved(group), _FEWEST_BYTES), _MOST_BYTES)
            if timed and (
                time.monotonic() > deadline or any(2 / 3 < size / other < 3 / 2 for other in timed)
            ):
                continue
            timed.append(size)
            floats = max(1, size // (8 * cores * 64)) * 64
            turns = max(1, round(turn_seconds * 1e10 / floats))
            rate = on_all_cores(_native(_copy), 2 * floats + _GAP, turns, floats)
            machine[f"{roofline.COPY}{size}"] = rate * 8 * floats / 1e9
    return machine


def _moved(group: Group) -> int:
    return sum(array.nbytes for array in (*group.inputs, *group.outputs))


def _instructions(stage: Stage) -> float:
    each = sum(_INSTRUCTIONS.get(e.op, OPERATIONS[e.op].cost) for e in stage.nodes if e.op in OPERATIONS)
    return (each + any(e.op in BINDERS for e in stage.nodes)) * stage.fan_in * stage.type.size


def _lanes() -> int:
    return host().vector_bytes // 4


def _chains() -> int:
    return host().registers - 4


def _spin(builder: Builder, turns: Value, _: Value) -> None:
    """Independent chains of multiply-adds and of adds, which some processors run on separate units."""
    one = builder.load("%data", DType.F32, _lanes())

    def step(_: Value, held: Sequence[Value]) -> list[Value]:
        return [x.fma(one, one) if k % 2 and host().has_fma else x + one for k, x in enumerate(held)]

    first, *others = builder.loop(turns.like(0), turns, step, [one * k for k in range(_chains())])
    builder.store(builder.offset("%data", DType.F32, _lanes()), sum(others, first))


def _copy(builder: Builder, turns: Value, floats: Value) -> None:
    """Read the first half of the data and write the second, again and again."""
    zero, target = turns.like(0), builder.offset("%data", DType.F32, floats + _GAP)

    def vectors(k: Value, _: Sequence[Value]) -> None:
        for place in (k + n * _lanes() for n in range(4)):
            value = builder.load(builder.offset("%data", DType.F32, place), DType.F32, _lanes())
            builder.store(builder.offset(target, DType.F32, place), value)

    builder.loop(zero, turns, lambda *_: builder.loop(zero, floats, vectors, step=4 * _lanes()))


@functools.cache
def _native(body: Callable[[Builder, Value, Value], None]) -> Callable[..., None]:
    """A function of (pointer, turns, count), which releases the GIL while it runs."""
    module = Module(host())
    builder = Builder(module)
    body(builder, Value(builder, DType.I64, 1, "%turns"), Value(builder, DType.I64, 1, "%count"))
    builder.do("ret void")
    builder.define(body.__name__, "ptr %data, i64 %turns, i64 %count")
    address = link(host().object_code(str(module)), body.__name__)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(address)
