"""A group under a tiling, as loaded PTX and the call that runs it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np

from autotune.core.codegen.emit import SYMBOL
from autotune.core.codegen.target import Target, host
from autotune.core.fusion.phase import Phase
from autotune.core.gpu import driver, launcher
from autotune.core.gpu.emit import emit
from autotune.core.gpu.lower import layout
from autotune.core.gpu.space import Space
from autotune.core.runtime import devices, launch
from autotune.core.runtime.kernels import Source, results, spec
from autotune.core.runtime.rewrite import Call
from autotune.core.tiling.tiling import Grid, Tiling

__all__ = ["Space", "load", "objects", "sources", "trial"]

TARGET = "autotune_launch_cuda"


@functools.lru_cache(maxsize=64)
def _source(phase: Phase, grid: Grid, inputs: int, outputs: int, in_place: bool, target: Target) -> Source:
    made = layout(phase, grid)
    return Source(made.kernel, emit(made, inputs, outputs, in_place, target))


def sources(space: Space, tiling: Tiling) -> list[Source]:
    """The code of each phase."""
    counts = len(space.group.inputs), len(space.group.outputs)
    return [_source(s.phase, grid, *counts, s.in_place, space.target) for s, grid in space.options(tiling)]


def objects(space: Space, tiling: Tiling) -> dict[str, bytes]:
    """A tiling's PTX by name, for which no GPU is needed."""
    return {launch.object_name(s.llvm): space.target.object_code(s.llvm) for s in sources(space, tiling)}


@functools.cache
def load_launcher() -> None:
    code = host().object_code(launcher.launcher(host()), optimise=False)
    launch.register(TARGET, code, "CUDA", {name: driver.address(name) for name in launcher.DRIVER_CALLS})


def load(
    space: Space, tiling: Tiling, stored: Mapping[str, bytes], fresh: bool = False
) -> tuple[Call, dict[str, bytes]]:
    """As for a CPU, where alone `fresh` matters."""
    load_launcher()
    loaded, words = {}, [len(tiling.grids), 0]
    for (phase, grid), source in zip(space.options(tiling), sources(space, tiling), strict=True):
        name, loaded[name] = launch.load_kernel(source.llvm, stored, space.target, _link)
        words += [launch.identifier(name), phase.layout(grid).blocks, grid.block]
    plan = space.planner.plan(tiling.fusion)
    return Call(TARGET, np.array(words, np.int64), plan.workspace, plan.in_place), loaded


def _link(ptx: bytes) -> int:
    return driver.load(ptx, SYMBOL, devices.current().local_hardware_id)


def trial(space: Space, tiling: Tiling) -> Callable[..., tuple[jax.Array, ...]]:
    """The kernel alone. `poison` is a byte to fill the outputs and the workspace with first."""
    call, _ = load(space, tiling, {})
    target = jax.ffi.ffi_call(TARGET, results(space.group.outputs, max(call.workspace, 1)))

    @functools.cache
    def compiled(poison: int | None) -> Callable[..., tuple[jax.Array, ...]]:
        record = call.record.copy()
        record[launcher.HEADER - 1] = 0 if poison is None else poison + 1
        function = jax.jit(lambda *inputs: tuple(target(*inputs, record=record)[:-1]))
        return function.lower(*map(spec, space.group.inputs)).compile()

    compiled(None)  # Now, and not within the time limit of a run.
    return lambda *inputs, poison=None: compiled(poison)(*inputs)
