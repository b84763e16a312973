"""The legal tilings of a group on a CPU, within the limits on cores and workspace."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autotune.core.codegen.target import Target
from autotune.core.fusion.cuts import Fusion
from autotune.core.fusion.group import Group
from autotune.core.tiling import cost
from autotune.core.tiling.default_cost import default_us
from autotune.core.tiling.nests import Option, PhaseSpace
from autotune.core.tiling.pool import Limits, Pool
from autotune.core.tiling.tiling import Tiling

_SMALL_WORKSPACE, _LEAN_MARGIN = 1 << 20, 1.5


class Space(Pool[PhaseSpace, Option]):
    def __init__(self, group: Group, limits: Limits, target: Target) -> None:
        super().__init__(group, limits, target)
        most = limits.max_cores
        self.default_us = default_us(group, most, target.vector_bytes // 4)
        self.slices = [4 * most, max(2, most), 16 * most]
        self.core_counts = sorted({most, *(1 << k for k in range(most.bit_length()))}, reverse=True)
        self._phases: dict[object, PhaseSpace] = {}

    def phases(self, fusion: Fusion, cores: int) -> list[PhaseSpace]:
        plan = self.planner.plan(fusion)
        scratch = min(1 << 22, (self.limits.max_workspace - plan.workspace) // cores)
        for phase in plan.phases:
            if (phase, scratch) not in self._phases:
                self._phases[phase, scratch] = PhaseSpace(phase, self.target, scratch)
        return [self._phases[phase, scratch] for phase in plan.phases]

    def _options(self, tiling: Tiling) -> list[Option]:
        return list(map(Option, tiling.nests, tiling.parts))

    def _tiling(self, fusion: Fusion, options: Sequence[Option], cores: int) -> Tiling:
        nests, parts = zip(*options, strict=True)
        return Tiling(fusion, nests, parts, min(cores, max(map(math.prod, parts))))

    def _fixed_us(self, tiling: Tiling) -> float:
        return cost.launch_us(tiling.cores) + cost.workspace_us(self.planner.plan(tiling.fusion).workspace)

    def _bases(self, slices: Sequence[int], margin: float) -> list[Tiling]:
        """A large workspace is tried only if the model puts it ahead of every plan without one. Timed alone
        it stays mapped and in the cache, which flatters it, and it is memory that the user pays for."""
        found = super()._bases(slices, margin)
        small = max(_SMALL_WORKSPACE, sum(array.nbytes for array in self.group.inputs) // 10)
        lean = [self.planner.plan(base.fusion).workspace <= small for base in found]
        if found and not any(lean) and margin < _LEAN_MARGIN:  # The quick look may have stopped short of one.
            return self._bases(slices, _LEAN_MARGIN)
        return [base for k, base in enumerate(found) if lean[k] or not any(lean[:k])]

    def _on_other_cores(self, tiling: Tiling) -> list[Tiling]:
        found = []
        for cores in (cores for cores in self.core_counts if cores != tiling.cores):
            spaces = self.phases(tiling.fusion, cores)
            options = [space.retiled(nest, cores) for space, nest in zip(spaces, tiling.nests, strict=True)]
            if all(options):
                found.append(self._tiling(tiling.fusion, [option for option in options if option], cores))
        return found

    def words(self, tiling: Tiling) -> str:
        return f"{tiling.cores} core{'s' * (tiling.cores > 1)}: {super().words(tiling)}"
