"""A group under a tiling, as loaded code and the call that runs it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from autotune.core.codegen.emit import SYMBOL, emit
from autotune.core.codegen.loops import Kernel
from autotune.core.codegen.lower import lower
from autotune.core.codegen.target import Target, host
from autotune.core.fusion.phase import Phase
from autotune.core.ir.types import ArrayType
from autotune.core.runtime import launch
from autotune.core.runtime.link import link
from autotune.core.runtime.rewrite import Call
from autotune.core.tiling.space import Space
from autotune.core.tiling.tiling import Nest, Tiling

__all__ = ["Space", "load", "objects", "sources", "trial"]


class Source(NamedTuple):
    loops: Kernel
    llvm: str


@functools.lru_cache(maxsize=64)
def _source(phase: Phase, nest: Nest, native: int, inputs: int, target: Target) -> Source:
    loops = lower(phase, nest, native)
    return Source(loops, emit(loops, inputs, target))


def sources(space: Space, tiling: Tiling) -> list[Source]:
    """The code of each phase."""
    inputs = len(space.group.inputs)
    return [
        _source(s.phase, option.nest, s.native, inputs, space.target) for s, option in space.options(tiling)
    ]


def load(
    space: Space, tiling: Tiling, stored: Mapping[str, bytes], fresh: bool = False
) -> tuple[Call, dict[str, bytes]]:
    """Load a tiling's code. Gives how to call it, and its object code by name.

    If the program's memory is `fresh` at every call, smaller results ask for huge pages too.
    """
    loaded, steps, scratch = {launch.LAUNCHER: launch.load_launcher(stored)}, [], 0
    for (phase, option), source in zip(space.options(tiling), sources(space, tiling), strict=True):
        name, loaded[name] = launch.load_kernel(source.llvm, stored, host(), _link)
        steps.append(launch.Step(name, math.prod(option.parts), phase.tile_sizes(option)))
        scratch = max(scratch, source.loops.scratch)
    plan = space.planner.plan(tiling.fusion)
    record = launch.record(steps, tiling.cores, plan.workspace, scratch, 1 << (17 if fresh else 22))
    return Call(launch.TARGET, record, plan.workspace + tiling.cores * scratch, plan.in_place), loaded


def _link(code: bytes) -> int:
    return link(code, SYMBOL)


def objects(space: Space, tiling: Tiling) -> dict[str, bytes]:
    """A tiling's object code by name."""
    return load(space, tiling, {})[1]


def results(outputs: tuple[ArrayType, ...], workspace: int) -> list[jax.ShapeDtypeStruct]:
    return [*map(spec, outputs), jax.ShapeDtypeStruct((workspace,), np.uint8)]


def spec(array: ArrayType) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype.numpy)


@functools.lru_cache(maxsize=64)
def _caller(outputs: tuple[ArrayType, ...], workspace: int) -> Callable[..., Any]:
    call = jax.ffi.ffi_call(launch.TARGET, results(outputs, workspace))
    return jax.jit(lambda *operands: tuple(call(*operands)[:-1]))


def trial(space: Space, tiling: Tiling) -> Callable[..., tuple[jax.Array, ...]]:
    """The kernel alone. The launch record is an argument, so tilings share XLA's executable.

    `poison` is a byte to fill the outputs and the workspace with first.
    """
    call, _ = load(space, tiling, {})
    caller = _caller(space.group.outputs, 1 << (2 * -(-max(call.workspace, 1 << 16).bit_length() // 2)))
    records = functools.cache(lambda poison: jax.device_put(launch.filled(call.record, poison)))
    return lambda *inputs, poison=None: caller(records(poison), *inputs)
