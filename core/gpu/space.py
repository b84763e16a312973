"""The legal tilings of a group on a GPU, within the limit on workspace."""

from __future__ import annotations

from collections.abc import Sequence

from autotune.core.codegen.target import Target
from autotune.core.fusion.cuts import Fusion
from autotune.core.fusion.group import Group
from autotune.core.gpu.cost import default_us
from autotune.core.gpu.grids import GridSpace
from autotune.core.gpu.launcher import MAX_BUFFERS
from autotune.core.gpu.slices import unsliced
from autotune.core.tiling.pool import Limits, Pool
from autotune.core.tiling.tiling import Grid, Tiling


class Space(Pool[GridSpace, Grid]):
    slices, likely, core_counts = (512, 64, 2048), 2, (1,)

    def __init__(self, group: Group, limits: Limits, target: Target) -> None:
        super().__init__(group, limits, target)
        self.default_us = default_us(group, target)
        self._phases: dict[object, GridSpace] = {}

    def phases(self, fusion: Fusion, cores: int = 1) -> list[GridSpace]:
        plan = self.planner.plan(fusion)
        keys = [(unsliced(phase), bool(plan.in_place)) for phase in plan.phases]
        for phase, in_place in set(keys) - self._phases.keys():
            self._phases[phase, in_place] = GridSpace(phase, self.target, in_place)
        return [self._phases[key] for key in keys]

    def _fits(self, fusion: Fusion) -> bool:
        return super()._fits(fusion) and len(self.group.inputs) + len(self.group.outputs) < MAX_BUFFERS

    def _options(self, tiling: Tiling) -> tuple[Grid, ...]:
        return tiling.grids

    def _tiling(self, fusion: Fusion, options: Sequence[Grid], cores: int) -> Tiling:
        return Tiling(fusion, grids=tuple(options))
