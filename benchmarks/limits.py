"""The machine's limits, measured on all cores, and the least time that they allow a program."""

import ctypes
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from autotune.core.codegen.builder import Builder, Module, Value
from autotune.core.codegen.target import host
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.expr import BINDERS
from autotune.core.ir.types import DType
from autotune.core.runtime.link import link

CORES = len(os.sched_getaffinity(0))


def on_all_cores(task):
    """The best of a few times for every core to run `task(core)` once."""
    times = []
    with ThreadPoolExecutor(CORES) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(task, range(CORES)))
            times.append(time.perf_counter() - start)
    return min(times)


def native(name, build):
    """A function of (pointer, count) whose body `build` writes."""
    module = Module(host())
    builder = Builder(module)
    build(builder, Value(builder, DType.I64, 1, "%count"), host().vector_bytes // 4)
    builder.do("ret void")
    builder.define(name, "ptr %data, i64 %count")
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(
        link(host().object_code(str(module)), name)
    )


@functools.cache
def instructions_per_second():
    """Full-width vector instructions: independent chains of multiply-adds and of adds."""
    chains, turns = host().registers - 4, 2_000_000

    def build(builder, count, lanes):
        def step(_, held):
            return [x.fma(one, one) if k % 2 else x + one for k, x in enumerate(held)]

        one = builder.load("%data", DType.F32, lanes)
        ends = builder.loop(count.like(0), count, step, [one * k for k in range(chains)])
        builder.store("%data", sum(ends))

    spin = native("spin", build)
    cells = [np.zeros(64, np.float32) for _ in range(CORES)]
    return CORES * chains * turns / on_all_cores(lambda core: spin(cells[core].ctypes.data, turns))


@functools.cache
def copy_seconds(moved):
    """The time to read half of so many bytes and write them to the other half, again and again."""
    floats = max(1, moved // (8 * CORES * 64)) * 64
    turns = max(2, 50_000_000 // floats)

    def build(builder, count, lanes):
        def vector(k, _):
            value = builder.load(builder.offset("%data", DType.F32, k), DType.F32, lanes)
            builder.store(builder.offset("%data", DType.F32, k + floats + 512), value)

        zero = count.like(0)
        builder.loop(zero, count, lambda *_: builder.loop(zero, zero + floats, vector, step=lanes))

    copy = native("copy", build)
    arrays = [np.ones(2 * floats + 1024, np.float32) for _ in range(CORES)]
    return on_all_cores(lambda core: copy(arrays[core].ctypes.data + 63 & -64, turns)) / turns


def instructions(stage):
    """Per lane. A division or a square root is one instruction, and a product rides on its addition."""
    cheap = {"divide": 1, "sqrt": 1, "product": 0, "convert": 0, "maximum": 1, "minimum": 1}
    each = sum(cheap.get(e.op, OPERATIONS[e.op].cost) for e in stage.nodes if e.op in OPERATIONS)
    return (each + any(e.op in BINDERS for e in stage.nodes)) * stage.fan_in * stage.type.size


def least_seconds(compiler):
    """(seconds, which limit), or None if part of the program is XLA's."""
    if any(leftover.operation != "while" for leftover in compiler.leftovers):
        return None
    copying = arithmetic = 0
    for group in compiler.groups:
        copying += group.repeats * copy_seconds(sum(a.nbytes for a in (*group.inputs, *group.outputs)))
        work = sum(instructions(stage) * max(4, stage.type.dtype.size) for stage in group.stages)
        arithmetic += group.repeats * work / host().vector_bytes / instructions_per_second()
    return max((copying, "copy"), (arithmetic, "arithmetic"))
